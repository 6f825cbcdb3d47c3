//! Cancels work from another thread.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use protocol::Features;

use super::init_client::Guest;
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

/// A guest whose commands and agent requests end with a cancellation, and then give that as the cause.
pub struct CancellableGuest {
    pub guest: Arc<dyn Guest>,
    pub cancel: Cancel,
}

impl Guest for CancellableGuest {
    fn open(&self, port: u32) -> Result<UnixStream> {
        self.cancel.check()?;
        self.guest.open(port)
    }

    fn explain(&self, error: &io::Error) -> Error {
        self.cancel.check().err().unwrap_or_else(|| self.guest.explain(error))
    }

    fn features(&self) -> Result<Features> {
        self.guest.features()
    }

    fn watch(&self, connection: &Arc<UnixStream>) -> Result<()> {
        self.cancel.watch(connection)
    }
}
