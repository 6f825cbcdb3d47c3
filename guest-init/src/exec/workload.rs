//! The workspace's own command, which outlives its connection so that a fork's host can take it over.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use super::launch::Process;
use super::unattended;

/// Locked for as long as a connection has the command. In between, its output waits.
static ORPHAN: Mutex<Option<Process>> = Mutex::new(None);

pub fn claim() -> MutexGuard<'static, Option<Process>> {
    ORPHAN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets it run on with nobody listening.
pub fn abandon() -> io::Result<()> {
    thread::Builder::new().spawn(|| claim().take().map(unattended::leave)).map(drop)
}
