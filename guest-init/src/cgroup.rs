//! Each command has a cgroup under `/workload`, apart from init. That is how its descendants are
//! found, and how an OOM kill is attributed to it.
//!
//! Empty cgroups are reused. Creating one is slow, and the kernel keeps a removed one for as long
//! as any page that it read stays cached.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

const ROOT: &str = "/sys/fs/cgroup";
pub const WORKLOAD: &str = "/sys/fs/cgroup/workload";

/// Cgroups whose commands have ended. Some may still contain background children.
static RELEASED: Mutex<Vec<Cgroup>> = Mutex::new(Vec::new());

pub fn prepare() -> Result<()> {
    fs::create_dir(WORKLOAD)?;
    for parent in [ROOT, WORKLOAD] {
        fs::write(format!("{parent}/cgroup.subtree_control"), "+memory +pids")
            .context("cannot enable cgroups")?;
    }

    // A fork bomb must leave init enough PIDs for threads and new commands.
    let limit =
        |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    let tasks = limit("threads-max").min(limit("pid_max")).context("cannot read the limits on tasks")?;
    Ok(fs::write(format!("{WORKLOAD}/pids.max"), (tasks / 2).to_string())?)
}

/// The number of processes and threads of all commands.
pub fn tasks() -> io::Result<u64> {
    fs::read_to_string(format!("{WORKLOAD}/pids.current"))?.trim().parse().map_err(io::Error::other)
}

/// One command's cgroup.
pub struct Cgroup {
    path: String,
    procs: File,
    events: File,
    memory_events: File,
    earlier_oom_kills: u64,
}

/// The number after `key` in one of a cgroup's files.
pub fn count(file: &File, key: &str) -> Option<u64> {
    let mut text = [0; 256];
    let len = file.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..len]).ok()?.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}

impl Cgroup {
    /// Returns an empty cgroup, reusing a released one if possible.
    pub fn take() -> io::Result<Self> {
        let mut released = RELEASED.lock().unwrap_or_else(PoisonError::into_inner);
        let empty = released.iter().rposition(|cgroup| count(&cgroup.events, "populated ") == Some(0));
        let mut cgroup = empty.map_or_else(Self::create, |index| Ok(released.remove(index)))?;
        cgroup.earlier_oom_kills = cgroup.oom_kills();
        Ok(cgroup)
    }

    pub fn release(self) {
        RELEASED.lock().unwrap_or_else(PoisonError::into_inner).push(self);
    }

    fn create() -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let path = format!("{WORKLOAD}/{}", NEXT.fetch_add(1, Ordering::Relaxed));
        fs::create_dir(&path)?;
        Ok(Self {
            procs: File::options().write(true).open(format!("{path}/cgroup.procs"))?,
            events: File::open(format!("{path}/cgroup.events"))?,
            memory_events: File::open(format!("{path}/memory.events"))?,
            earlier_oom_kills: 0,
            path,
        })
    }

    /// Moves the calling process in. It takes no lock and does not allocate.
    pub fn enter(&self) -> io::Result<()> {
        (&self.procs).write_all(b"0")
    }

    pub fn kill(&self) -> io::Result<()> {
        fs::write(format!("{}/cgroup.kill", self.path), "1")
    }

    pub fn had_oom_kill(&self) -> bool {
        self.oom_kills() > self.earlier_oom_kills
    }

    fn oom_kills(&self) -> u64 {
        count(&self.memory_events, "oom_kill ").unwrap_or(0)
    }
}
