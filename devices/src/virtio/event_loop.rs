//! Calls [`Engine::turn`] whenever one of the engine's file descriptors becomes ready.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use base::os::Event;
use base::os::events::Poller;

use super::{Engine, Watcher};
use crate::{Readiness, Token};

/// One engine's loop, on epoll or kqueue.
pub struct EventLoop {
    engine: Arc<Engine>,
    watched: Watched,
}

struct Watched {
    poller: Poller,
    fds: HashSet<RawFd>,
}

impl EventLoop {
    /// Creates the event loop for `engine`, which must not have another.
    pub fn new(engine: Arc<Engine>) -> io::Result<Self> {
        let mut watched = Watched { poller: Poller::new()?, fds: HashSet::new() };
        engine.attach(&mut watched)?;
        Ok(Self { engine, watched })
    }

    /// Handles one event, and returns whether there was one. With `blocks`, it waits for one.
    pub fn step(&mut self, blocks: bool) -> io::Result<bool> {
        let Some(Event { token, readable, writable, hung_up }) = self.watched.poller.next(blocks)? else {
            return Ok(false);
        };
        self.engine.turn(token, Readiness::new(readable, writable, hung_up), &mut self.watched)?;
        Ok(true)
    }
}

impl Watcher for Watched {
    fn watch(&mut self, fd: BorrowedFd<'_>, token: Token) -> io::Result<()> {
        if self.fds.contains(&fd.as_raw_fd()) {
            return Err(io::Error::other("the device closed a descriptor without unwatching it"));
        }
        self.poller.watch(fd, token)?;
        self.fds.insert(fd.as_raw_fd());
        Ok(())
    }

    fn unwatch(&mut self, fd: BorrowedFd<'_>) {
        if self.fds.remove(&fd.as_raw_fd()) {
            // This fails only for a descriptor that was not being watched.
            let _ = self.poller.unwatch(fd);
        }
    }
}
