//! A connection to a guest, which is given only so much time.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// A millisecond for each byte: a stream that keeps to about 1 KiB/s is never given up on.
const EARNED: Duration = Duration::from_millis(1);

/// Reads fail with `WouldBlock` once the time is spent. Only time spent waiting for the guest counts,
/// so a slow reader is not held against it, and sending a byte now and then gains it nothing.
pub struct TimedReader {
    pub stream: UnixStream,
    left: Option<Duration>,
    /// The most that arriving bytes can bring the time back up to.
    renews_to: Option<Duration>,
}

impl TimedReader {
    /// Waits this long in all, or without end.
    pub fn in_all(stream: UnixStream, timeout: Option<Duration>) -> Self {
        Self { stream, left: timeout, renews_to: None }
    }

    /// Waits for as long as data keeps coming.
    pub fn while_flowing(stream: UnixStream, timeout: Duration) -> Self {
        Self { stream, left: Some(timeout), renews_to: Some(timeout) }
    }
}

impl Read for TimedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(left) = &mut self.left else { return self.stream.read(buffer) };
        if left.is_zero() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        base::os::sockets::limit_reads(&self.stream, Some(*left))?;
        let started = Instant::now();
        let read = self.stream.read(buffer);
        *left = left.saturating_sub(started.elapsed());
        if let (Some(most), Ok(len)) = (self.renews_to, &read) {
            *left = most.min(*left + EARNED * *len as u32);
        }
        read
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_trickle_does_not_keep_a_connection_alive() {
        for limit in [|stream, time| TimedReader::in_all(stream, Some(time)), TimedReader::while_flowing] {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            std::thread::spawn(move || {
                while theirs.write_all(b".").is_ok() {
                    std::thread::sleep(Duration::from_millis(20));
                }
            });
            let read = limit(ours, Duration::from_millis(100)).read_exact(&mut [0; 1000]);
            assert_eq!(read.unwrap_err().kind(), io::ErrorKind::WouldBlock);
        }
    }
}
