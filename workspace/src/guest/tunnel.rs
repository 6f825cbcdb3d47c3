//! Connections to sockets inside a guest, through its init.

use std::io::Write;
use std::os::unix::net::UnixStream;

use protocol::agent::AgentRequest;
use protocol::frame::Receiver;
use protocol::tunnel::{Endpoint, Listener};

use super::agent::{AGENT_TIMEOUT, Agent};
use super::timed_reader::TimedReader;
use crate::Result;
use crate::error::Cannot;

/// A socket that init listens on for us. It closes when this and its shared connections are dropped.
pub struct GuestListener {
    /// Its port or its path.
    pub name: String,
    frames: Receiver<TimedReader>,
}

impl GuestListener {
    /// Waits for a connection, which a [tunnel](Agent::tunnel) then takes. Returns `None` once it has closed.
    pub fn accept(&mut self) -> Option<Endpoint> {
        self.frames.message().ok().map(Endpoint::Accepted)
    }

    /// Cutting this closes the listener.
    pub fn share_connection(&self) -> Result<UnixStream> {
        self.frames.source().stream.try_clone().cannot("listen in the guest")
    }
}

impl Agent<'_> {
    pub fn listen(&self, listener: Listener) -> Result<GuestListener> {
        // Init may send a connection's number right after its answer, so one reader takes both.
        let mut frames =
            Receiver::new(TimedReader::with_total_timeout(self.send(&AgentRequest::Listen(listener))?, None));
        Ok(GuestListener { name: self.answer(&mut frames)?, frames })
    }

    /// Returns a stream that carries the bytes of a new connection to `endpoint`.
    pub fn tunnel(&self, endpoint: Endpoint) -> Result<UnixStream> {
        let mut frames = self.begin(&AgentRequest::Connect(endpoint), AGENT_TIMEOUT)?;
        self.answer::<()>(&mut frames)?;

        let open = |mut stream: UnixStream| {
            stream.write_all(&[0])?;
            base::os::sockets::set_read_timeout(&stream, None)?;
            stream.set_write_timeout(None).map(|()| stream)
        };
        frames.source().stream.try_clone().and_then(open).map_err(|error| self.connection_error(&error))
    }
}
