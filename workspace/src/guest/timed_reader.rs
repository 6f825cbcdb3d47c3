//! Reads from a guest's connection with a time budget.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What each byte adds to the budget, so that a stream of at least about 1 KiB/s never times out.
const TIME_PER_BYTE: Duration = Duration::from_millis(1);

/// Reads fail with `WouldBlock` once the budget is spent. Only time spent waiting for the guest counts, so a
/// slow caller causes no timeout. A guest cannot avoid one by sending a byte now and then.
pub struct TimedReader {
    pub stream: Arc<UnixStream>,
    remaining: Option<Duration>,
    /// The most that arriving bytes can refill the budget to. With `None`, it is never refilled.
    refill_limit: Option<Duration>,
}

impl TimedReader {
    /// Waits for at most `timeout` over all reads, or forever if it is `None`.
    pub fn with_total_timeout(stream: impl Into<Arc<UnixStream>>, timeout: Option<Duration>) -> Self {
        Self { stream: stream.into(), remaining: timeout, refill_limit: None }
    }

    /// Starts with a budget of `timeout`, which arriving data refills.
    pub fn with_idle_timeout(stream: UnixStream, timeout: Duration) -> Self {
        Self { stream: stream.into(), remaining: Some(timeout), refill_limit: Some(timeout) }
    }

    /// Fills the budget of an idle timeout again.
    pub fn renew(&mut self) {
        self.remaining = self.refill_limit.or(self.remaining);
    }
}

impl Read for TimedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(remaining) = &mut self.remaining else { return self.stream.as_ref().read(buffer) };
        if remaining.is_zero() {
            return Err(io::ErrorKind::WouldBlock.into());
        }

        base::os::sockets::set_read_timeout(&self.stream, Some(*remaining))?;
        let started = Instant::now();
        let read = self.stream.as_ref().read(buffer);

        *remaining = remaining.saturating_sub(started.elapsed());
        if let (Some(limit), Ok(len)) = (self.refill_limit, &read) {
            *remaining = limit.min(*remaining + TIME_PER_BYTE * *len as u32);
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
        for limit in [
            |stream, time| TimedReader::with_total_timeout(stream, Some(time)),
            TimedReader::with_idle_timeout,
        ] {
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

    #[test]
    fn a_spent_budget_can_be_renewed() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let mut reader = TimedReader::with_idle_timeout(ours, Duration::from_millis(20));
        while reader.remaining != Some(Duration::ZERO) {
            reader.read_exact(&mut [0]).unwrap_err();
        }
        theirs.write_all(b".").unwrap();
        reader.read_exact(&mut [0]).unwrap_err();
        reader.renew();
        reader.read_exact(&mut [0]).unwrap();
    }
}
