//! A poller, a cross-thread wakeup and a timer, built on epoll, eventfd and timerfd.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::retry_on_intr;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use rustix::time::{timerfd_create, timerfd_settime};

use crate::os::Event;

/// Reports each change in the readiness of the descriptors that it watches.
pub struct Poller {
    epoll: OwnedFd,
    /// Pending events, in reverse order.
    ready: Vec<epoll::Event>,
}

impl Poller {
    /// Creates a poller with no descriptors.
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, ready: Vec::with_capacity(256) })
    }

    /// Watches `fd`, edge-triggered. Its events carry `token`.
    pub fn watch(&mut self, fd: BorrowedFd<'_>, token: u32) -> io::Result<()> {
        let wanted = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(token.into()), wanted)?)
    }

    /// Stops watching `fd`. An event that has already been fetched for it is still reported.
    pub fn unwatch(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::delete(&self.epoll, fd)?)
    }

    /// Returns the next event. If `blocks` is false, it returns `None` when no event is ready.
    pub fn next(&mut self, blocks: bool) -> io::Result<Option<Event>> {
        if self.ready.is_empty() {
            let timeout = (!blocks).then(Timespec::default);
            retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut self.ready), timeout.as_ref()))?;
            self.ready.reverse();
        }
        Ok(self.ready.pop().map(|epoll::Event { flags, data }| Event {
            token: data.u64() as u32,
            readable: flags.contains(EventFlags::IN),
            writable: flags.contains(EventFlags::OUT),
            hung_up: flags.intersects(EventFlags::HUP | EventFlags::ERR),
        }))
    }
}

/// Wakes a [`Poller`] from another thread. It is an eventfd that nothing reads.
#[derive(Debug)]
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// Creates a doorbell that has not been rung.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Wakes the poller. It never blocks.
    pub fn ring(&self) {
        // The only failure is a full counter, which takes 2^64 rings.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Wakes a [`Poller`] after a time.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// Creates a disarmed timer.
    pub fn new() -> io::Result<Self> {
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?))
    }

    /// Arms the timer to fire once after `wait`, replacing any earlier setting.
    pub fn set(&self, wait: Duration) -> io::Result<()> {
        // A wait of zero would disarm the timer.
        let it_value = wait.max(Duration::from_nanos(1)).try_into().map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        Ok(timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once).map(drop)?)
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
