//! The host's end of the jobs that init does itself. A guest that stalls is given up on.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use protocol::agent::{AgentRequest, Answer, Cause, Failure};
use protocol::frame::{self, Receiver};
use serde::de::DeserializeOwned;

use super::init::Guest;
use super::timed_reader::TimedReader;
use crate::{Error, ErrorKind, Result};

/// The longest that a guest may leave a connection idle.
pub const AGENT_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Agent<'a>(pub &'a dyn Guest);

impl Agent<'_> {
    /// Starts an request that moves data. `timeout` is for a guest that falls silent.
    pub fn begin(&self, request: &AgentRequest, timeout: Duration) -> Result<Receiver<TimedReader>> {
        Ok(Receiver::new(TimedReader::while_flowing(self.send(request)?, timeout)))
    }

    /// Runs an request that has one answer.
    pub fn ask<T: DeserializeOwned>(&self, request: &AgentRequest, timeout: Duration) -> Result<T> {
        self.answer(&mut Receiver::new(TimedReader::in_all(self.send(request)?, Some(timeout))))
    }

    fn send(&self, request: &AgentRequest) -> Result<UnixStream> {
        let socket = self.0.open(protocol::AGENT_PORT)?;
        let sent = socket.set_write_timeout(Some(AGENT_TIMEOUT)).and_then(|()| frame::send(&socket, request));
        sent.map(|()| socket).map_err(|error| self.broke(&error))
    }

    pub fn answer<T: DeserializeOwned>(&self, frames: &mut Receiver<TimedReader>) -> Result<T> {
        frames.message::<Answer<T>>().map_err(|error| self.broke(&error))?.map_err(guest_error)
    }

    pub fn broke(&self, error: &io::Error) -> Error {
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
    explain(failure, "Free some space in it, or grow its disk with `microagent start --size-mib`.")
        .about("in the guest")
}

pub fn host_error(failure: Failure) -> Error {
    explain(failure, "Free some disk space.")
}

fn explain(failure: Failure, when_full: &str) -> Error {
    let (kind, remedy) = match failure.cause {
        Cause::NotFound => (ErrorKind::NotFound, "Check the path."),
        Cause::Full => (ErrorKind::ResourceExhausted, when_full),
        Cause::Denied => {
            (ErrorKind::PolicyDenied, "Check its permissions, and that it is not on a read-only disk.")
        }
        Cause::Other => (ErrorKind::Permanent, "Check the path, and what is already there."),
    };
    Error::new(kind, failure.text, remedy)
}
