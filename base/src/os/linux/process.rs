//! Process control and resource usage.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal, set_parent_process_death_signal,
};

use crate::os::Usage;

/// A path to this program, which works even after its file has been replaced.
pub fn own_program() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

/// Whether this process has more than one thread.
pub fn has_threads() -> bool {
    // A folder has two links, and one for each folder in it.
    rustix::fs::stat("/proc/self/task").is_ok_and(|threads| threads.st_nlink > 3)
}

/// Makes the kernel kill this process when its parent exits. It is safe to call between fork and exec.
pub fn die_with_parent() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Closes all descriptors but the standard three.
///
/// # Safety
///
/// Nothing in this process may own a descriptor above 2 yet.
#[expect(unsafe_code, reason = "closes descriptors that nothing owns")]
pub unsafe fn close_inherited_descriptors() {
    // SAFETY: the caller guarantees that nothing owns these descriptors.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// The CPU time of a process, or `None` if it has exited.
pub fn cpu_time(id: u32) -> Option<Duration> {
    let stat = procfs::process::Process::new(id as i32).ok()?.stat().ok()?;
    Some(Duration::from_secs(stat.utime + stat.stime) / procfs::ticks_per_second() as u32)
}

/// The CPU time and memory of a process, or `None` if it has exited.
pub fn usage(id: u32) -> Option<Usage> {
    let process = procfs::process::Process::new(id as i32).ok()?;
    let cpu = cpu_time(id)?;
    let total = process.smaps_rollup().ok().and_then(|rollup| rollup.memory_map_rollup.into_iter().next());
    let field = |name| total.as_ref().and_then(|total| total.extension.map.get(name).copied()).unwrap_or(0);
    Some(Usage { cpu, resident_bytes: field("Rss"), proportional_bytes: field("Pss") })
}

/// Whether a signal or a debugger has stopped a process.
pub fn is_stopped(id: u32) -> bool {
    let stat = procfs::process::Process::new(id as i32).and_then(|process| process.stat());
    stat.is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
}

/// A pidfd, which never refers to a later process that reuses the PID.
#[derive(Debug)]
pub struct Handle(OwnedFd);

impl Handle {
    /// Opens the process that has `id` now.
    pub fn open(id: Pid) -> io::Result<Self> {
        Ok(Self(pidfd_open(id, PidfdFlags::empty())?))
    }

    /// Sends SIGKILL, and waits up to `timeout` for the process to exit.
    pub fn kill(self, timeout: Duration) -> io::Result<()> {
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
        Ok(poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.try_into().ok().as_ref()).map(drop)?)
    }
}
