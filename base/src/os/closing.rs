//! Calls on a stream whose peer may have closed it. macOS then refuses what Linux takes and ignores.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

fn unless(harmless: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

/// Bounds each later read. `patience` must not be zero.
pub fn limit_reads(stream: &UnixStream, patience: Option<Duration>) -> io::Result<()> {
    unless(ErrorKind::InvalidInput, stream.set_read_timeout(patience))
}

/// Tells the peer that no more is coming.
pub fn finish(stream: &UnixStream) -> io::Result<()> {
    unless(ErrorKind::NotConnected, stream.shutdown(Shutdown::Write))
}

/// Ends both directions, and so every read and write that is blocked.
pub fn cut(stream: &UnixStream) {
    let _ = stream.shutdown(Shutdown::Both).or_else(|_| stream.shutdown(Shutdown::Write));
}
