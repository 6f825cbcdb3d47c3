//! The host's end of the jobs that init does itself. A guest that stalls is given up on.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use protocol::agent::{AgentRequest, Answer, Cause, Failure};
use protocol::frame::{self, Receiver};
use serde::de::DeserializeOwned;

use crate::process::{Guest, Patient};
use crate::{Error, ErrorKind, Result, State, Workspace};

/// The longest that a guest may leave a connection idle.
pub const TIMEOUT: Duration = Duration::from_secs(120);

const SYNC_BEFORE_KILL: Duration = Duration::from_secs(3);

pub struct Agent<'a>(pub &'a dyn Guest);

impl Agent<'_> {
    /// Starts an errand that moves data. `patience` is for a guest that falls silent.
    pub fn begin(&self, errand: &AgentRequest, patience: Duration) -> Result<Receiver<Patient>> {
        Ok(Receiver::new(Patient::while_flowing(self.send(errand)?, patience)))
    }

    /// Runs an errand that has one answer.
    pub fn ask<T: DeserializeOwned>(&self, errand: &AgentRequest, patience: Duration) -> Result<T> {
        self.answer(&mut Receiver::new(Patient::in_all(self.send(errand)?, Some(patience))))
    }

    fn send(&self, errand: &AgentRequest) -> Result<UnixStream> {
        let socket = self.0.open(protocol::AGENT_PORT)?;
        let sent = socket.set_write_timeout(Some(TIMEOUT)).and_then(|()| frame::send(&socket, errand));
        sent.map(|()| socket).map_err(|error| self.broke(&error))
    }

    pub fn answer<T: DeserializeOwned>(&self, frames: &mut Receiver<Patient>) -> Result<T> {
        frames.message::<Answer<T>>().map_err(|error| self.broke(&error))?.map_err(in_guest)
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

impl Workspace {
    /// Gives a running guest a moment to write out its disks. Nothing that goes wrong may hold up a kill.
    pub(super) fn try_to_write_out_disks(&self) {
        if let Ok(remote) = self.remote("kill")
            && remote.folder.observe().is_ok_and(|(record, _)| record.state() == State::Running)
            && let Ok(socket) = remote.open(protocol::AGENT_PORT)
            && frame::send(&socket, &AgentRequest::Sync).is_ok()
        {
            let _ = Receiver::new(Patient::in_all(socket, Some(SYNC_BEFORE_KILL))).message::<Answer<()>>();
        }
    }
}

pub fn in_guest(trouble: Failure) -> Error {
    explain(trouble, "Free some space in it, or grow its disk with `microagent start --size-mib`.")
        .about("in the guest")
}

pub fn on_host(trouble: Failure) -> Error {
    explain(trouble, "Free some disk space.")
}

fn explain(trouble: Failure, when_full: &str) -> Error {
    let (kind, remedy) = match trouble.cause {
        Cause::NotFound => (ErrorKind::NotFound, "Check the path."),
        Cause::Full => (ErrorKind::ResourceExhausted, when_full),
        Cause::Denied => {
            (ErrorKind::PolicyDenied, "Check its permissions, and that it is not on a read-only disk.")
        }
        Cause::Other => (ErrorKind::Permanent, "Check the path, and what is already there."),
    };
    Error::new(kind, trouble.text, remedy)
}
