//! Process control and resource usage.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::kqueue::{EventFilter, EventFlags, ProcessEvents, kqueue};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process};

use super::events::{change, wait};
use crate::os::Usage;

/// A path to this program.
pub fn own_program() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// Whether this process has threads that its confinement would miss. macOS confines them all.
pub fn has_threads() -> bool {
    false
}

/// Starts a thread that kills this process when its parent exits.
pub fn die_with_parent() -> io::Result<()> {
    let parent = Handle::open(getppid().ok_or(io::ErrorKind::NotFound)?)?;
    let follow = move || parent.has_ended(None).map(|_| kill_process(getpid(), Signal::KILL));
    std::thread::Builder::new().spawn(follow).map(drop)
}

/// Closes all descriptors but the standard three.
///
/// # Safety
///
/// Nothing in this process may own a descriptor above 2 yet.
#[expect(unsafe_code, reason = "closes descriptors that nothing owns")]
pub unsafe fn close_inherited_descriptors() {
    let number = |entry: std::fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    let open: Vec<libc::c_int> =
        std::fs::read_dir("/dev/fd").into_iter().flatten().flatten().filter_map(number).collect();
    for fd in open.into_iter().filter(|fd| *fd > 2) {
        // SAFETY: the caller guarantees that nothing owns these descriptors. The listing's own descriptor is
        // closed already, and only fails here.
        unsafe { libc::close(fd) };
    }
}

/// Whether a signal or a debugger has stopped a process.
#[expect(unsafe_code, reason = "proc_pidinfo")]
pub fn is_stopped(id: u32) -> bool {
    let mut info = MaybeUninit::<libc::proc_bsdinfo>::uninit();
    let len = size_of::<libc::proc_bsdinfo>() as libc::c_int;
    // SAFETY: the pointer and length describe `info`, which is filled when that length is returned.
    unsafe {
        libc::proc_pidinfo(id as i32, libc::PROC_PIDTBSDINFO, 0, info.as_mut_ptr().cast(), len) == len
            && info.assume_init().pbi_status == libc::SSTOP
    }
}

/// The CPU time and memory of a process, or `None` if it has exited.
#[expect(unsafe_code, reason = "proc_pid_rusage")]
pub fn usage(id: u32) -> Option<Usage> {
    let mut info = MaybeUninit::<libc::rusage_info_v2>::uninit();
    // SAFETY: when it succeeds it has filled the version that was asked for.
    let info = unsafe {
        (libc::proc_pid_rusage(id as i32, libc::RUSAGE_INFO_V2, info.as_mut_ptr().cast()) == 0)
            .then(|| info.assume_init())
    }?;
    let rate = u32::try_from(super::host::number(c"hw.tbfrequency")).ok()?;
    let cpu = Duration::from_secs(info.ri_user_time + info.ri_system_time).checked_div(rate)?;
    Some(Usage { cpu, resident_bytes: info.ri_resident_size, proportional_bytes: info.ri_phys_footprint })
}

/// The CPU time of a process, or `None` if it has exited.
pub fn cpu_time(id: u32) -> Option<Duration> {
    usage(id).map(|usage| usage.cpu)
}

/// A handle to a process. It learns of the exit before a later process can reuse the PID.
#[derive(Debug)]
pub struct Handle(OwnedFd, Pid);

impl Handle {
    /// Opens the process that has `id` now.
    pub fn open(id: Pid) -> io::Result<Self> {
        let queue = kqueue()?;
        change(&queue, EventFilter::Proc { pid: id, flags: ProcessEvents::EXIT }, EventFlags::ADD, 0)?;
        Ok(Self(queue, id))
    }

    /// Sends SIGKILL, and waits up to `patience` for the process to exit.
    pub fn kill(self, patience: Duration) -> io::Result<()> {
        if !self.has_ended(Some(Duration::ZERO))? {
            let _ = kill_process(self.1, Signal::KILL);
            self.has_ended(Some(patience))?;
        }
        Ok(())
    }

    /// Waits for the process to exit. The exit is reported only once.
    fn has_ended(&self, patience: Option<Duration>) -> io::Result<bool> {
        let mut events = Vec::with_capacity(1);
        wait(&self.0, &mut events, patience).map(|()| !events.is_empty())
    }
}
