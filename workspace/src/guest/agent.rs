//! The client for agent requests, which init carries out itself. A request times out if the guest stalls.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use protocol::Feature;
use protocol::agent::{AgentRequest, Answer, Cause, Failure};
use protocol::frame::{self, Frame, Receiver};
use serde::de::DeserializeOwned;

use super::init_client::Guest;
use super::timed_reader::TimedReader;
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

/// The longest that a guest may leave a connection idle.
pub const AGENT_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Agent<'a>(pub &'a dyn Guest);

impl Agent<'_> {
    /// Writes up to `limit` bytes of data to `sink`, and returns the length that init gives after them.
    pub fn receive_file(
        &self,
        frames: &mut Receiver<TimedReader>,
        mut limit: u64,
        mut sink: impl Write,
    ) -> Result<u64> {
        loop {
            match frames.receive::<Answer<u64>>().map_err(|error| self.connection_error(&error))? {
                Some(Frame::Message(answer)) => return answer.map_err(guest_error),
                Some(Frame::Data(_)) if (1..=limit).contains(&(frames.data().len() as u64)) => {
                    limit -= frames.data().len() as u64;
                    sink.write_all(frames.data()).cannot("write the file's contents")?;
                }
                Some(Frame::Data(_)) => {
                    return Err(
                        self.connection_error(&io::Error::new(io::ErrorKind::InvalidData, "it is too long"))
                    );
                }
                None => return Err(self.connection_error(&io::ErrorKind::UnexpectedEof.into())),
            }
        }
    }

    /// Starts a request that streams data. `timeout` limits how long the guest may be idle.
    pub fn begin(&self, request: &AgentRequest, timeout: Duration) -> Result<Receiver<TimedReader>> {
        self.receiver(TimedReader::with_idle_timeout(self.send(request)?, timeout))
    }

    /// Runs a request that has one answer.
    pub fn ask<T: DeserializeOwned>(&self, request: &AgentRequest, timeout: Duration) -> Result<T> {
        self.try_ask(request, timeout)?.map_err(guest_error)
    }

    /// As [`ask`](Self::ask), for a caller that explains init's failures itself.
    pub fn try_ask<T: DeserializeOwned>(
        &self,
        request: &AgentRequest,
        timeout: Duration,
    ) -> Result<Answer<T>> {
        let mut frames =
            self.receiver(TimedReader::with_total_timeout(self.send(request)?, Some(timeout)))?;
        frames.message().map_err(|error| self.connection_error(&error))
    }

    fn receiver(&self, reader: TimedReader) -> Result<Receiver<TimedReader>> {
        self.0.watch(&reader.stream)?;
        Ok(Receiver::new(reader))
    }

    /// Starts a request, and returns its connection, which has no limit on reads.
    pub fn send(&self, request: &AgentRequest) -> Result<UnixStream> {
        request.required_feature().map_or(Ok(()), |feature| self.require(feature))?;

        let socket = self.0.open(protocol::AGENT_PORT)?;
        let sent = socket.set_write_timeout(Some(AGENT_TIMEOUT)).and_then(|()| frame::send(&socket, request));
        match sent {
            Ok(()) => Ok(socket),
            Err(error) => {
                drop(socket);
                Err(self.connection_error(&error))
            }
        }
    }

    pub fn require(&self, feature: Feature) -> Result<()> {
        if self.0.features()?.has(feature) {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("the guest's init is from an earlier release, and cannot {}", feature.describe()),
            "Halt the workspace and start it again, which gives it this release's init.",
        ))
    }

    pub fn answer<T: DeserializeOwned>(&self, frames: &mut Receiver<TimedReader>) -> Result<T> {
        let answer = frames.message::<Answer<T>>().map_err(|error| self.connection_error(&error))?;
        answer.map_err(guest_error)
    }

    /// The next of a series of answers that may last for ever. Each gets the whole timeout, however short it is.
    pub fn next_answer<T: DeserializeOwned>(&self, frames: &mut Receiver<TimedReader>) -> Result<T> {
        frames.source_mut().renew();
        self.answer(frames)
    }

    /// Converts an I/O error on an agent connection.
    pub fn connection_error(&self, error: &io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::WouldBlock => Error::new(
                ErrorKind::Transient,
                "the guest did not answer in time",
                "Try again, or halt it first.",
            ),
            io::ErrorKind::InvalidData => Error::new(
                ErrorKind::PolicyDenied,
                format!("what the guest sent was refused: {error}"),
                "Ask for less of it.",
            ),
            _ => self.0.explain(error),
        }
    }
}

pub fn guest_error(failure: Failure) -> Error {
    convert_failure(failure, "Free some space in it, or grow its disk with `microagent start --size-mib`.")
        .about("in the guest")
}

pub fn host_error(failure: Failure) -> Error {
    convert_failure(failure, "Free some disk space.")
}

fn convert_failure(failure: Failure, disk_full_remedy: &str) -> Error {
    let (kind, remedy) = match failure.cause {
        Cause::NotFound => (ErrorKind::NotFound, "Check the path."),
        Cause::Full => (ErrorKind::ResourceExhausted, disk_full_remedy),
        Cause::Denied => {
            (ErrorKind::PolicyDenied, "Check its permissions, and that it is not on a read-only disk.")
        }
        Cause::Other => (ErrorKind::Permanent, "Check the path, and what is already there."),
    };
    Error::new(kind, failure.text, remedy)
}

#[cfg(test)]
mod tests {
    use protocol::Features;

    use super::*;

    /// Answers every request with success.
    struct FakeGuest(Features);

    impl Guest for FakeGuest {
        fn open(&self, _: u32) -> Result<UnixStream> {
            let (ours, theirs) = UnixStream::pair().unwrap();
            std::thread::spawn(move || {
                Receiver::new(&theirs).message::<AgentRequest>().unwrap();
                frame::send(&theirs, &Answer::Ok(())).unwrap();
            });
            Ok(ours)
        }

        fn explain(&self, error: &io::Error) -> Error {
            panic!("{error}")
        }

        fn features(&self) -> Result<Features> {
            Ok(self.0)
        }
    }

    #[test]
    fn a_request_that_an_older_init_lacks_is_unsupported() {
        let ask = |features, request| Agent(&FakeGuest(features)).ask::<()>(&request, AGENT_TIMEOUT);
        ask(Features::current(), AgentRequest::Sync).unwrap();
        ask(Features::default(), AgentRequest::Thaw { turn: 1 }).unwrap();

        let error = ask(Features::default(), AgentRequest::Sync).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().ends_with("cannot write out its disks on request"), "{error}");
    }
}
