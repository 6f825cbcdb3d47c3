//! The machine as a whole.

use std::io;

use rustix::io::{Errno, read, retry_on_intr};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// All its memory.
pub fn memory_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}

/// It differs after each restart.
pub fn boot_id() -> io::Result<Vec<u8>> {
    std::fs::read("/proc/sys/kernel/random/boot_id")
}

/// Calls `jumped` each time that the wall clock is set or the host wakes from sleep. It returns only on failure.
pub fn watch_clock(mut jumped: impl FnMut()) -> io::Result<()> {
    let never =
        Itimerspec { it_interval: Timespec::default(), it_value: Timespec { tv_sec: 1 << 33, tv_nsec: 0 } };
    let timer = time::timerfd_create(TimerfdClockId::Realtime, TimerfdFlags::CLOEXEC)?;
    time::timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET, &never)?;
    while retry_on_intr(|| read(&timer, &mut [0; 8])) == Err(Errno::CANCELED) {
        jumped();
    }
    Ok(())
}
