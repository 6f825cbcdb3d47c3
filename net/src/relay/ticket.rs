//! One TCP connection's standing with the hub, from its opening to its end.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::ends::{Far, Guest, Progress};
use super::hub::Hub;
use super::{pump, unless_cut};
use crate::link::{Id, ToGateway};

/// How long a connection that the guest has reset gets to pass on what it had sent.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// One TCP connection's place among the rest, until it is dropped.
pub struct Ticket {
    pub hub: Arc<Hub>,
    pub id: Id,
    pub size: pump::Size,
    pub progress: watch::Sender<Progress>,
}

impl Ticket {
    /// Gives the gateway its end of the connection with `message`, and returns ours.
    pub async fn open(&self, message: ToGateway) -> io::Result<Guest> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true).and_then(|()| theirs.set_nonblocking(true))?;
        if self.size == pump::Size::Tight {
            [&ours, &theirs]
                .into_iter()
                .try_for_each(|end| sockopt::set_socket_send_buffer_size(end, self.size.bytes()))?;
        }
        self.hub.send(&message, &[], Some(theirs.as_fd())).await?;
        Ok(Guest::new(UnixStream::from_std(ours)?, self.hub.clone(), self.progress.clone()))
    }

    /// Does `work`, unless the guest resets the connection or the relay is cut.
    pub async fn attend(&self, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let abandoned = async {
            let _ = self.progress.subscribe().wait_for(|progress| progress.was_reset).await;
            tokio::time::sleep(LAST_WORDS).await;
        };
        tokio::select! {
            outcome = unless_cut(self.hub.is_cut.clone(), work) => outcome,
            () = abandoned => Err(io::ErrorKind::ConnectionReset.into()),
        }
    }

    /// Closes both ends. After a failure it resets them.
    pub async fn close(self, outcome: io::Result<()>, guest: Option<Guest>, far: Option<Far>) {
        // That comes first, since a paused gateway reads nothing.
        far.into_iter().for_each(|far| far.reset_on_close(outcome.is_err()));
        if outcome.is_ok() || self.progress.borrow().was_reset {
            return;
        }
        let (broken, fd) =
            (ToGateway::Broken(self.id), guest.as_ref().and_then(|guest| guest.descriptor().ok()));
        // Only so many descriptors may be in flight for one user.
        if self.hub.send(&broken, &[], fd.as_ref().map(AsFd::as_fd)).await.is_err() {
            let _ = self.hub.send(&broken, &[], None).await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.hub.connections.lock().remove(&self.id);
    }
}
