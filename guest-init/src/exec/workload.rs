//! The workspace's own command, which outlives its connection so that a fork's host can take it over.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use super::background;
use super::launch::Process;

/// The command while it has no connection, during which its output is not read. A connection that serves the
/// command holds this lock throughout.
static WORKLOAD: Mutex<Option<Process>> = Mutex::new(None);

pub fn claim() -> MutexGuard<'static, Option<Process>> {
    WORKLOAD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Moves the command to the background, where its output is discarded.
pub fn abandon() -> io::Result<()> {
    thread::Builder::new().spawn(|| claim().take().map(background::detach)).map(drop)
}
