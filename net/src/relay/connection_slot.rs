//! A TCP connection's entry in the dispatcher's table, and the steps that open and close it.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::dispatcher::Dispatcher;
use super::streams::{GuestStream, RemoteStream, StreamState};
use super::{copy, unless_cut};
use crate::link::{Id, ToGateway};

/// After the guest resets a connection, how long the data that it already sent has to reach the server.
const RESET_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Counts one TCP connection against the limit, until it is dropped.
pub struct ConnectionSlot {
    pub dispatcher: Arc<Dispatcher>,
    pub id: Id,
    pub buffer_size: copy::BufferSize,
    pub stream_state: watch::Sender<StreamState>,
}

impl ConnectionSlot {
    /// Creates the connection's socket pair, sends one end to the gateway with `message`, and returns the
    /// other.
    pub async fn open(&self, message: ToGateway) -> io::Result<GuestStream> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true).and_then(|()| theirs.set_nonblocking(true))?;
        if self.buffer_size == copy::BufferSize::Small {
            for end in [&ours, &theirs] {
                sockopt::set_socket_send_buffer_size(end, self.buffer_size.bytes())?;
            }
        }
        self.dispatcher.send(&message, &[], Some(theirs.as_fd())).await?;
        Ok(GuestStream::new(UnixStream::from_std(ours)?, self.dispatcher.clone(), self.stream_state.clone()))
    }

    /// Runs `work`, and aborts it if the guest resets the connection or the network is cut.
    pub async fn run_until_aborted(&self, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let abandoned = async {
            let _ = self.stream_state.subscribe().wait_for(|stream_state| stream_state.was_reset).await;
            tokio::time::sleep(RESET_GRACE_PERIOD).await;
        };
        tokio::select! {
            outcome = unless_cut(self.dispatcher.is_cut.clone(), work) => outcome,
            () = abandoned => Err(io::ErrorKind::ConnectionReset.into()),
        }
    }

    /// Closes both ends. After a failure it resets them.
    pub async fn close(
        self,
        outcome: io::Result<()>,
        guest: Option<GuestStream>,
        remote: Option<RemoteStream>,
    ) {
        // Close the remote end first, since a send to a paused gateway can block.
        if let Some(remote) = remote {
            remote.reset_on_close(outcome.is_err());
        }
        if outcome.is_ok() || self.stream_state.borrow().was_reset {
            return;
        }

        let broken = ToGateway::Broken(self.id);
        let fd = guest.as_ref().and_then(|guest| guest.descriptor().ok());
        // The kernel limits the descriptors in flight for each user, so on failure send the message without
        // one.
        if self.dispatcher.send(&broken, &[], fd.as_ref().map(AsFd::as_fd)).await.is_err() {
            let _ = self.dispatcher.send(&broken, &[], None).await;
        }
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        self.dispatcher.connections.lock().remove(&self.id);
    }
}
