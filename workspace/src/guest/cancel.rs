//! Cancels work from another thread.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::{Error, ErrorKind, Result};

/// Ends the commands, setup lines and runs of a host that [has it](crate::Host::with_cancel), as if their handles
/// had been dropped. Each then fails with a transient error. An image pull still finishes, but no guest is
/// started.
/// A workspace that is being supervised is halted.
#[derive(Clone, Default)]
pub struct Cancel(Arc<Mutex<CancelState>>);

#[derive(Default)]
struct CancelState {
    is_cancelled: bool,
    connections: Vec<Weak<UnixStream>>,
}

impl Cancel {
    /// Cancels the work. This does not block, and cannot be undone.
    pub fn cancel(&self) {
        let mut state = self.0.lock();
        state.is_cancelled = true;
        for connection in state.connections.drain(..).filter_map(|connection| connection.upgrade()) {
            base::os::sockets::cut(&connection);
        }
    }

    /// Whether it has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.0.lock().is_cancelled
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.is_cancelled() {
            return Err(Error::new(ErrorKind::Transient, "it was cancelled", "Retry the request."));
        }
        Ok(())
    }

    /// Registers `connection` to be shut down on cancellation. Fails if this is already cancelled.
    pub(crate) fn watch(&self, connection: &Arc<UnixStream>) -> Result<()> {
        let mut state = self.0.lock();
        state.connections.retain(|connection| connection.strong_count() > 0);
        state.connections.push(Arc::downgrade(connection));
        drop(state);
        self.check()
    }
}
