//! Each command has a cgroup under `/workload`, apart from init. That is how its descendants are
//! found, and how an OOM kill is attributed to it.
//!
//! `/workload` is the root of the guest's cgroup namespace. The cgroups that a container engine makes are therefore
//! inside it too, and are frozen and limited with the commands.
//!
//! Empty cgroups are reused. Creating one is slow, and the kernel keeps a removed one for as long
//! as any page that it read stays cached.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::descendants::Mark;
use crate::mounts::{self, CGROUPS};

/// Where `/workload` is, once [`prepare`] has run.
pub const WORKLOAD: &str = CGROUPS;

/// Cgroups whose commands have ended. Some may still contain background children.
static RELEASED: Mutex<Vec<Cgroup>> = Mutex::new(Vec::new());

/// `cgroup.subtree_control` of the real root, which no path leads to after [`prepare`].
static ROOT_CONTROLLERS: OnceLock<File> = OnceLock::new();

/// This must run before init has a second thread, since only the calling thread changes its namespace.
pub fn prepare() -> Result<()> {
    fs::create_dir(format!("{CGROUPS}/workload"))?;
    fs::write(format!("{CGROUPS}/workload/cgroup.procs"), "0")?;
    #[expect(unsafe_code, reason = "unshare")]
    // SAFETY: only the table of descriptors is unsafe to unshare.
    unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
    fs::write(format!("{CGROUPS}/cgroup.procs"), "0")?;

    let enable = || -> io::Result<File> {
        let mut file = File::options().write(true).open(format!("{CGROUPS}/cgroup.subtree_control"))?;
        file.write_all(b"+memory +pids").map(|()| file)
    };
    let _ = ROOT_CONTROLLERS.set(enable().context("cannot enable cgroups")?);
    mounts::remount_cgroups()?;
    enable().context("cannot enable cgroups")?;

    // A fork bomb must leave init enough PIDs for threads and new commands.
    let limit =
        |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    let tasks = limit("threads-max").min(limit("pid_max")).context("cannot read the limits on tasks")?;
    Ok(fs::write(format!("{WORKLOAD}/pids.max"), (tasks / 2).to_string())?)
}

/// Makes the other controllers that containers use available. They would slow down the start of every command.
pub fn offer_all_controllers() {
    let Some(mut file) = ROOT_CONTROLLERS.get() else { return };
    for controller in ["+cpu", "+cpuset", "+io"] {
        // A custom kernel may lack any of these.
        let _ = file.write_all(controller.as_bytes());
    }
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
    mark: Mark,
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
        cgroup.mark = Mark::next();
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
            mark: Mark::next(),
            path,
        })
    }

    /// Moves the calling process in. It takes no lock and does not allocate.
    pub fn enter(&self) -> io::Result<()> {
        self.mark.apply()?;
        (&self.procs).write_all(b"0")
    }

    /// Kills the command and its descendants, even those that have moved to another cgroup.
    pub fn kill(&self) -> io::Result<()> {
        let killed = fs::write(format!("{}/cgroup.kill", self.path), "1");
        self.mark.kill_all();
        killed
    }

    pub fn had_oom_kill(&self) -> bool {
        self.oom_kills() > self.earlier_oom_kills
    }

    fn oom_kills(&self) -> u64 {
        count(&self.memory_events, "oom_kill ").unwrap_or(0)
    }
}
