//! Each command has a cgroup under `/workload`, apart from init. That is how its descendants are
//! found, and how a kill for want of memory is traced to it.

use std::fs::{self, File};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};

const ROOT: &str = "/sys/fs/cgroup";
const WORKLOAD: &str = "/sys/fs/cgroup/workload";

pub fn prepare() -> Result<()> {
    fs::create_dir(WORKLOAD)?;
    for parent in [ROOT, WORKLOAD] {
        fs::write(format!("{parent}/cgroup.subtree_control"), "+memory +pids")
            .context("cannot enable cgroups")?;
    }
    Ok(())
}

/// One command's cgroup.
pub struct Cgroup(String);

impl Cgroup {
    pub fn new() -> io::Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let path = format!("{WORKLOAD}/{}", NEXT.fetch_add(1, Ordering::Relaxed));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }

    /// A process that writes `0` to this file joins the cgroup.
    pub fn entrance(&self) -> io::Result<File> {
        File::options().write(true).open(format!("{}/cgroup.procs", self.0))
    }

    pub fn kill(&self) -> io::Result<()> {
        fs::write(format!("{}/cgroup.kill", self.0), "1")
    }

    pub fn had_oom_kill(&self) -> bool {
        let events = fs::read_to_string(format!("{}/memory.events", self.0)).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // The kernel refuses while the command's background children live, and then it stays.
        let _ = fs::remove_dir(&self.0);
    }
}
