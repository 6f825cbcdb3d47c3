//! Giving up on work from another thread.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::{Error, ErrorKind, Result};

/// Ends the commands, setup lines and runs of a host that [has it](crate::Host::with_cancel), as if their handles
/// had been dropped. Each then fails with a transient error. A pull goes on to its end, and no guest follows.
/// A workspace that is being supervised is halted.
#[derive(Clone, Default)]
pub struct Cancel(Arc<Mutex<Watched>>);

#[derive(Default)]
struct Watched {
    is_cancelled: bool,
    connections: Vec<Weak<UnixStream>>,
}

impl Cancel {
    /// It does not block, and cannot be undone.
    pub fn cancel(&self) {
        let mut watched = self.0.lock();
        watched.is_cancelled = true;
        for connection in watched.connections.drain(..).filter_map(|connection| connection.upgrade()) {
            base::os::sockets::cut(&connection);
        }
    }

    /// Whether it has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.0.lock().is_cancelled
    }

    pub(crate) fn check(&self) -> Result<()> {
        let cancelled =
            || Error::new(ErrorKind::Transient, "it was cancelled", "Ask again, if it is still wanted.");
        (!self.is_cancelled()).then_some(()).ok_or_else(cancelled)
    }

    /// Cuts `connection` if this is cancelled while that is held.
    pub(crate) fn watch(&self, connection: &Arc<UnixStream>) -> Result<()> {
        let mut watched = self.0.lock();
        watched.connections.retain(|connection| connection.strong_count() > 0);
        watched.connections.push(Arc::downgrade(connection));
        drop(watched);
        self.check()
    }
}
