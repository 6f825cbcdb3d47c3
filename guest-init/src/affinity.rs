//! Init keeps to the first vCPU, which also takes the devices' interrupts. Commands have them all.
//!
//! A request then never waits for a second vCPU to wake, or spins on a lock whose holder the host has preempted.

use std::io;
use std::sync::OnceLock;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

static ALL_CPUS: OnceLock<CpuSet> = OnceLock::new();

/// This must run before init has a second thread, since only later threads inherit it.
pub fn keep_to_first_cpu() -> io::Result<()> {
    let _ = ALL_CPUS.set(sched_getaffinity(None)?);
    let mut first = CpuSet::new();
    first.set(0);
    Ok(sched_setaffinity(None, &first)?)
}

/// Lets the calling process use every vCPU. It takes no lock and does not allocate.
pub fn use_all_cpus() -> io::Result<()> {
    Ok(ALL_CPUS.get().map_or(Ok(()), |all| sched_setaffinity(None, all))?)
}
