//! A poller, a cross-thread wakeup and a timer, built on kqueue.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::ptr::without_provenance_mut;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::kqueue::{self, EventFilter, EventFlags, kevent, kqueue};
use rustix::io::{Errno, retry_on_intr};

use crate::os::Event;

/// Changes what `queue` waits for.
#[expect(unsafe_code, reason = "kevent")]
pub(super) fn change(
    queue: &OwnedFd,
    filter: EventFilter,
    flags: EventFlags,
    token: u32,
) -> Result<(), Errno> {
    let change = kqueue::Event::new(filter, flags, without_provenance_mut(token as usize));
    // With no room for output events, a failure is returned as the call's own error.
    // SAFETY: a descriptor's filters end when it closes, and we never use the number in an event as a descriptor.
    unsafe { kevent(queue, &[change], &mut [] as &mut [kqueue::Event], Some(Duration::ZERO)) }.map(drop)
}

/// Waits for events and appends them to `ready`, up to its capacity.
#[expect(unsafe_code, reason = "kevent")]
pub(super) fn wait(
    queue: &OwnedFd,
    ready: &mut Vec<kqueue::Event>,
    patience: Option<Duration>,
) -> io::Result<()> {
    // SAFETY: no descriptor is given.
    Ok(retry_on_intr(|| unsafe { kevent(queue, &[], spare_capacity(ready), patience) }).map(drop)?)
}

/// Reports each change in the readiness of the descriptors that it watches.
pub struct Poller {
    queue: OwnedFd,
    /// Pending events, in reverse order.
    ready: Vec<kqueue::Event>,
    /// The directions that have reached EOF, which kqueue reports separately. The flag is true for reading.
    ended: HashSet<(RawFd, bool)>,
}

impl Poller {
    /// Creates a poller with no descriptors.
    pub fn new() -> io::Result<Self> {
        Ok(Self { queue: kqueue()?, ready: Vec::with_capacity(256), ended: HashSet::new() })
    }

    /// Watches `fd`, edge-triggered. Its events carry `token`.
    pub fn watch(&mut self, fd: BorrowedFd<'_>, token: u32) -> io::Result<()> {
        let (fd, flags) = (fd.as_raw_fd(), EventFlags::ADD | EventFlags::CLEAR);
        self.ended.retain(|(ended, _)| *ended != fd);
        change(&self.queue, EventFilter::Read(fd), flags, token)?;
        match change(&self.queue, EventFilter::Write(fd), flags, token) {
            // It is a timer, or a pipe whose reader has gone.
            Err(Errno::INVAL | Errno::PIPE) => Ok(()),
            changed => Ok(changed?),
        }
    }

    /// Stops watching `fd`, and discards the events that have already been fetched for it.
    pub fn unwatch(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let fd = fd.as_raw_fd();
        self.ready.retain(|event| side_of(event).is_none_or(|(about, _)| about != fd));
        let _ = change(&self.queue, EventFilter::Write(fd), EventFlags::DELETE, 0);
        Ok(change(&self.queue, EventFilter::Read(fd), EventFlags::DELETE, 0)?)
    }

    /// Returns the next event. If `blocks` is false, it returns `None` when no event is ready.
    pub fn next(&mut self, blocks: bool) -> io::Result<Option<Event>> {
        if self.ready.is_empty() {
            wait(&self.queue, &mut self.ready, (!blocks).then_some(Duration::ZERO))?;
            self.ready.reverse();
        }
        let Some(event) = self.ready.pop() else { return Ok(None) };
        let (fd, readable) = side_of(&event).ok_or(io::ErrorKind::InvalidData)?;
        if event.flags().contains(EventFlags::EOF) {
            self.ended.insert((fd, readable));
        }
        let hung_up = [true, false].into_iter().all(|side| self.ended.contains(&(fd, side)));
        Ok(Some(Event { token: event.udata().addr() as u32, readable, writable: !readable, hung_up }))
    }
}

fn side_of(event: &kqueue::Event) -> Option<(RawFd, bool)> {
    match event.filter() {
        EventFilter::Read(fd) => Some((fd, true)),
        EventFilter::Write(fd) => Some((fd, false)),
        _ => None,
    }
}

/// Wakes a [`Poller`] from another thread.
#[derive(Debug)]
pub struct Doorbell {
    watched: UnixStream,
    button: UnixStream,
}

impl Doorbell {
    /// Creates a doorbell that has not been rung.
    pub fn new() -> io::Result<Self> {
        let (watched, button) = UnixStream::pair()?;
        watched.set_nonblocking(true).and_then(|()| button.set_nonblocking(true))?;
        Ok(Self { watched, button })
    }

    /// Wakes the poller. It never blocks.
    pub fn ring(&self) {
        // Drain earlier rings first, so that there is always room for this one.
        let _ = (&self.watched).read(&mut [0; 256]);
        let _ = (&self.button).write(&[0]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watched.as_fd()
    }
}

/// Wakes a [`Poller`] after a time. It is a queue of its own, which is readable while it holds an event.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// Creates a disarmed timer.
    pub fn new() -> io::Result<Self> {
        Ok(Self(kqueue()?))
    }

    /// Arms the timer to fire once after `wait`, replacing any earlier setting.
    pub fn set(&self, wait: Duration) -> io::Result<()> {
        // With no milliseconds, rustix would round it down to whole seconds.
        let wait = wait + Duration::from_millis((wait.subsec_millis() == 0).into());
        let filter = || EventFilter::Timer { ident: 0, timer: Some(wait) };
        let _ = change(&self.0, filter(), EventFlags::DELETE, 0);
        Ok(change(&self.0, filter(), EventFlags::ADD | EventFlags::ONESHOT, 0)?)
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
