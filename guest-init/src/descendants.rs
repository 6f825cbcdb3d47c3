//! Finds a command's descendants that have left its cgroup, as the processes of a container do.
//!
//! Each command is marked by a soft `RLIMIT_LOCKS` of its own. Linux has not enforced that limit since 2.4.25, every
//! child inherits it, and container runtimes leave it alone.

use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};

/// A process can fork while the others are being killed, so the search is repeated up to this many times.
const MAX_SEARCHES: usize = 20;

pub struct Mark(u64);

impl Mark {
    pub fn next() -> Self {
        // Far above any limit that a program would set, and within the range of a 32-bit one.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 30);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// Marks the calling process. It takes no lock and does not allocate.
    pub fn apply(&self) -> io::Result<()> {
        Ok(setrlimit(Resource::Locks, Rlimit { current: Some(self.0), maximum: None })?)
    }

    pub fn kill_all(&self) {
        let mut killed = std::collections::BTreeSet::new();
        for _ in 0..MAX_SEARCHES {
            let before = killed.len();
            for pid in process_ids().filter(|pid| self.is_on(*pid)) {
                let _ = kill_process(pid, Signal::KILL);
                killed.insert(pid.as_raw_pid());
            }
            if killed.len() == before {
                return;
            }
        }
    }

    #[expect(unsafe_code, reason = "no safe wrapper reads another process's limit without setting it")]
    fn is_on(&self, pid: Pid) -> bool {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call writes one `rlimit`, and reads none.
        let result =
            unsafe { libc::prlimit(pid.as_raw_pid(), libc::RLIMIT_LOCKS, std::ptr::null(), &mut limit) };
        result == 0 && limit.rlim_cur == self.0
    }
}

fn process_ids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}
