//! Joins SSH channels to sockets in the guest, for `-L`, `-R` and `-A`.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use protocol::tunnel::{Endpoint, Listener};
use russh::server::{ChannelOpenHandle, Handle, Msg};
use russh::{Channel, ChannelOpenFailure};

use super::{Destination, unblocked};
use crate::Result;
use crate::guest::Agent;

/// `ssh -L`.
pub async fn connect(
    destination: Arc<dyn Destination>,
    endpoint: Endpoint,
    channel: Channel<Msg>,
    reply: ChannelOpenHandle,
) {
    match unblocked(move || Agent(&*destination.guest()?).tunnel(endpoint)).await {
        Ok(tunnel) => {
            reply.accept().await;
            let _ = join(channel, tunnel).await;
        }
        Err(_) => reply.reject(ChannelOpenFailure::ConnectFailed).await,
    }
}

async fn join(channel: Channel<Msg>, tunnel: UnixStream) -> io::Result<()> {
    tunnel.set_nonblocking(true)?;
    let mut tunnel = tokio::net::UnixStream::from_std(tunnel)?;
    tokio::io::copy_bidirectional(&mut channel.into_stream(), &mut tunnel).await.map(drop)
}

/// What a listener's connections are to the client.
pub enum Forwarded {
    Agent,
    /// With the address that the client asked for, by which it knows them.
    Port(String),
}

/// A socket in the guest whose connections go to the client. Dropping this closes it.
pub struct RemoteListener {
    /// Its port or its path.
    pub name: String,
    control: UnixStream,
}

impl RemoteListener {
    pub async fn open(
        destination: Arc<dyn Destination>,
        listener: Listener,
        forwarded: Forwarded,
        client: Handle,
    ) -> Result<Self> {
        let (guest, mut incoming) = unblocked(move || {
            let guest = destination.guest()?;
            Agent(&*guest).listen(listener).map(|incoming| (guest.clone(), incoming))
        })
        .await?;
        let opened = Self { name: incoming.name.clone(), control: incoming.share_connection()? };

        let (runtime, port) = (tokio::runtime::Handle::current(), opened.port());
        // Connections are opened one at a time, so a guest that makes many waits for the client.
        tokio::task::spawn_blocking(move || {
            while let Some(endpoint) = incoming.accept() {
                let Ok(tunnel) = Agent(&*guest).tunnel(endpoint) else { continue };
                let channel = match &forwarded {
                    Forwarded::Agent => runtime.block_on(client.channel_open_agent()),
                    Forwarded::Port(address) => {
                        runtime.block_on(client.channel_open_forwarded_tcpip(address, port, "127.0.0.1", 0))
                    }
                };
                if let Ok(channel) = channel {
                    runtime.spawn(join(channel, tunnel));
                }
            }
        });
        Ok(opened)
    }

    pub fn port(&self) -> u32 {
        self.name.parse::<u16>().unwrap_or(0).into()
    }
}

impl Drop for RemoteListener {
    fn drop(&mut self) {
        base::os::sockets::cut(&self.control);
    }
}
