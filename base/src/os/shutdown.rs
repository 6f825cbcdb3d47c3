//! Timeouts and shutdown for a stream whose peer may have closed. macOS then returns errors where Linux
//! succeeds.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

fn ignoring(harmless: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

/// Sets the read timeout, which must not be zero.
pub fn set_read_timeout(stream: &UnixStream, timeout: Option<Duration>) -> io::Result<()> {
    ignoring(ErrorKind::InvalidInput, stream.set_read_timeout(timeout))
}

/// Shuts down the write side, so that the peer reads EOF.
pub fn finish(stream: &UnixStream) -> io::Result<()> {
    ignoring(ErrorKind::NotConnected, stream.shutdown(Shutdown::Write))
}

/// Shuts down both directions, which wakes every blocked read and write.
pub fn cut(stream: &UnixStream) {
    let _ = stream.shutdown(Shutdown::Both).or_else(|_| stream.shutdown(Shutdown::Write));
}
