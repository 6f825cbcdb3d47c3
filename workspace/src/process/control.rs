//! A live workspace, as any caller reaches it: through its supervisor's socket.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::Guest;
use super::channel::Channel;
use super::messages::{Request, Verdict};
use crate::error::Cannot;
use crate::state::Folder;
use crate::{Error, ErrorKind, Result, State};

/// A connection breaks as soon as a VM dies. This is how long its supervisor gets to record why.
const POSTMORTEM: Duration = Duration::from_secs(3);

pub struct Remote {
    pub folder: Folder,
    /// What the caller is trying to do, as in "cannot VERB NAME".
    pub verb: &'static str,
}

impl Remote {
    fn request(&self, request: &Request) -> io::Result<UnixStream> {
        let channel = Channel::new(self.folder.connect()?);
        channel.send(request)?;
        channel.socket().try_clone()
    }

    /// Waits for the supervisor to end, after giving it `verdict` if there is one. Returns false if
    /// `patience` ran out first.
    pub fn await_end(&self, verdict: Option<Verdict>, patience: Option<Duration>) -> Result<bool> {
        use io::ErrorKind::*;
        let waited = self.request(&verdict.map_or(Request::Watch, |verdict| Request::End(verdict.into())));
        let waited = waited.and_then(|mut socket| {
            socket.set_read_timeout(patience.map(|patience| patience.max(Duration::from_millis(1))))?;
            socket.read_exact(&mut [0])
        });
        match waited.as_ref().map_err(io::Error::kind) {
            Err(WouldBlock) => Ok(false),
            Err(UnexpectedEof | NotFound | ConnectionRefused | ConnectionReset | BrokenPipe) => Ok(true),
            _ => waited.map(|()| true).cannot("reach the supervisor"),
        }
    }

    /// The reason that the workspace itself gives for a failure, if it gives one.
    fn objection(&self) -> Result<()> {
        let ((record, _), name) = (self.folder.observe()?, self.folder.name());
        match record.state() {
            State::Running if record.protocol == protocol::VERSION => Ok(()),
            State::Running => Err(Error::new(
                ErrorKind::Conflict,
                format!("cannot {} {name}, because another release of microagent started it", self.verb),
                "Halt it and start it again.",
            )),
            State::Failed => {
                let refusal = State::Failed.refuses(self.verb, name);
                Err(Error::new(
                    refusal.kind(),
                    format!("{refusal}: {}", record.event.detail),
                    refusal.remediation(),
                ))
            }
            state => Err(state.refuses(self.verb, name)),
        }
    }
}

impl Guest for Remote {
    /// The supervisor passes this very socket to the machine, so there is no answer to wait for.
    fn open(&self, port: u32) -> Result<UnixStream> {
        let opened = self.request(&Request::Open { port, protocol: protocol::VERSION });
        opened.or_else(|error| self.objection().and(Err(error).cannot("reach the supervisor")))
    }

    fn explain(&self, error: &io::Error) -> Error {
        let settled = self.objection().and_then(|()| self.await_end(None, Some(POSTMORTEM)));
        settled.and_then(|_| self.objection()).err().unwrap_or_else(|| {
            let message = format!("the connection to {} broke: {error}", self.folder.name());
            Error::new(
                ErrorKind::Transient,
                message,
                "Try again. It may be out of memory, or have over 1,000 commands running.",
            )
        })
    }
}
