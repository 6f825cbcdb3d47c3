//! Wakes an event loop after a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use base::os::events::Timer;

/// A timer for a device to [watch](crate::Context::watch).
#[derive(Debug)]
pub struct Alarm {
    timer: Timer,
    set_for: Option<Instant>,
}

impl Alarm {
    /// Creates an alarm that is not set.
    pub fn new() -> io::Result<Self> {
        Ok(Self { timer: Timer::new()?, set_for: None })
    }

    /// Makes the alarm fire at `deadline`, unless it is already set to fire sooner.
    pub fn ring_by(&mut self, deadline: Instant) -> io::Result<()> {
        if self.set_for.is_some_and(|sooner| sooner <= deadline) {
            return Ok(());
        }
        self.set_for = Some(deadline);
        self.timer.set(deadline.saturating_duration_since(Instant::now()))
    }

    /// Returns whether the deadline has passed, and if so clears it.
    pub fn take_due(&mut self, now: Instant) -> bool {
        self.set_for.take_if(|deadline| *deadline <= now).is_some()
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
