//! Wakes an event loop after a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use rustix::time::{timerfd_create, timerfd_settime};

/// A timer for a device to [watch](crate::Context::watch).
#[derive(Debug)]
pub struct Alarm {
    timer: OwnedFd,
    set_for: Option<Instant>,
}

impl Alarm {
    /// One that is not set.
    pub fn new() -> io::Result<Self> {
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        Ok(Self { timer, set_for: None })
    }

    /// Makes it ring at `deadline`, unless it will ring sooner.
    pub fn ring_by(&mut self, deadline: Instant) -> io::Result<()> {
        if self.set_for.is_some_and(|sooner| sooner <= deadline) {
            return Ok(());
        }
        self.set_for = Some(deadline);
        // A wait of zero would switch it off.
        let wait = deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
        let once = Itimerspec {
            it_interval: Default::default(),
            it_value: wait.try_into().map_err(io::Error::other)?,
        };
        Ok(timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).map(drop)?)
    }

    /// Whether its time has come. If so, it is no longer set.
    pub fn take_due(&mut self, now: Instant) -> bool {
        self.set_for.take_if(|deadline| *deadline <= now).is_some()
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
