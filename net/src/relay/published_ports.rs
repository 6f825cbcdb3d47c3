//! Published ports: TCP and UDP ports of the host that are forwarded to the guest.
//!
//! A TCP connection goes through the gateway to the guest's own address. If the guest refuses it there, or has no
//! network, it takes a [`Tunnel`] to the guest's loopback.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, io};

use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use super::connection_slot::ConnectionSlot;
use super::dispatcher::Dispatcher;
use super::streams::RemoteStream;
use super::{Relay, copy, unless_cut};
use crate::Malformed;
use crate::link::{self, Ends, MAX_DATAGRAM, ToGateway};
use crate::rules::parse_port;

/// The most UDP clients that can be answered. Past it, the oldest is evicted.
const MAX_UDP_CLIENTS: usize = 1024;

/// The most tunnels that are being opened at once. Each blocks a thread until the guest answers.
const MAX_OPENING: usize = 8;

/// A port to publish. It reads from `[HOST:]HOSTPORT:GUESTPORT[/tcp|/udp]`. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    /// Where the host listens. The port 0 stands for any free one.
    pub host: SocketAddr,
    /// The port that the guest listens on.
    pub guest_port: u16,
    /// Whether it is for UDP, and not TCP.
    pub is_udp: bool,
}

/// A [`Forward`] whose host port is bound.
pub struct Published {
    /// With the port that was bound.
    pub forward: Forward,
    /// A listener, or a UDP socket. It does not block.
    pub socket: OwnedFd,
}

/// Opens a connection to a TCP port of the guest's loopback. It may block.
pub type Tunnel = Arc<dyn Fn(u16) -> Option<UnixStream> + Send + Sync>;

/// A published port's traffic is carried until this is dropped. Connections that are open then go on.
pub struct Serving(JoinHandle<io::Result<()>>, Handle);

impl Drop for Serving {
    /// Waits until the task's copy of the socket is closed.
    fn drop(&mut self) {
        self.0.abort();
        let _ = self.1.block_on(&mut self.0);
    }
}

impl FromStr for Forward {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let text = text.trim().to_ascii_lowercase();
        let (ports, is_udp) = match text.split_once('/').unwrap_or((&text, "tcp")) {
            (ports, protocol @ ("tcp" | "udp")) => (ports, protocol == "udp"),
            _ => return Err(Malformed("its protocol is not tcp or udp")),
        };
        let (host, guest_port) =
            ports.rsplit_once(':').ok_or(Malformed("it needs a host port and a guest port"))?;
        Ok(Self { host: Self::parse_host(host)?, guest_port: parse_port(guest_port)?, is_udp })
    }
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}/{}", self.host, self.guest_port, self.protocol())
    }
}

impl Forward {
    /// Reads `[HOST:]HOSTPORT`, in lower case.
    pub fn parse_host(text: &str) -> Result<SocketAddr, Malformed> {
        let (address, port) = text.rsplit_once(':').unwrap_or(("localhost", text));
        let address: Option<IpAddr> = match address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'))
        {
            Some("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            Some(address) => address.parse().ok(),
            None if address == "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            None => address.parse().ok().map(IpAddr::V4),
        };
        let port = if port == "0" { 0 } else { parse_port(port)? };
        Ok((address.ok_or(Malformed("its host is not an address"))?, port).into())
    }

    /// `tcp` or `udp`.
    pub fn protocol(&self) -> &'static str {
        if self.is_udp { "udp" } else { "tcp" }
    }

    /// Binds the host's port.
    pub fn bind(&self) -> io::Result<Published> {
        let (host, socket): (_, OwnedFd) = if self.is_udp {
            let socket = std::net::UdpSocket::bind(self.host)?;
            (socket.local_addr()?, socket.into())
        } else {
            let listener = std::net::TcpListener::bind(self.host)?;
            // The standard library's backlog is too short for a burst.
            rustix::net::listen(&listener, i32::MAX)?;
            (listener.local_addr()?, listener.into())
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Published { forward: Self { host, ..*self }, socket })
    }
}

impl Published {
    /// Resets the connections, or drops the datagrams, that are waiting.
    pub fn turn_away_waiting(&self) {
        if self.forward.is_udp {
            while rustix::io::read(&self.socket, &mut [0]).is_ok() {}
        } else {
            while let Ok(client) = rustix::net::accept(&self.socket) {
                let _ = rustix::net::sockopt::set_socket_linger(client, Some(Duration::ZERO));
            }
        }
    }
}

impl AsFd for Published {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Relay {
    /// Starts carrying the traffic of a published port. UDP needs a [gateway](Self::serve_gateway).
    pub fn serve_port(self: &Arc<Self>, port: &Published, tunnel: Tunnel) -> io::Result<Serving> {
        let dispatcher = self.started_dispatcher()?;
        let runtime = self.runtime()?;
        let _entered = runtime.enter();

        let (socket, guest_port) = (port.socket.try_clone()?, port.forward.guest_port);
        let task = if port.forward.is_udp {
            let socket = Arc::new(UdpSocket::from_std(socket.into())?);
            tokio::spawn(serve_udp(socket, guest_port, dispatcher.ok_or(io::ErrorKind::Unsupported)?))
        } else {
            let opening = Semaphore::new(MAX_OPENING);
            let port = TcpPort { relay: self.clone(), dispatcher, tunnel, opening, guest_port };
            tokio::spawn(Arc::new(port).serve(TcpListener::from_std(socket.into())?))
        };
        Ok(Serving(task, runtime.clone()))
    }
}

struct TcpPort {
    relay: Arc<Relay>,
    dispatcher: Option<Arc<Dispatcher>>,
    tunnel: Tunnel,
    opening: Semaphore,
    guest_port: u16,
}

impl TcpPort {
    async fn serve(self: Arc<Self>, listener: TcpListener) -> io::Result<()> {
        loop {
            match listener.accept().await {
                Ok((client, _)) => {
                    self.relay.was_used.store(true, Ordering::Relaxed);
                    tokio::spawn(self.clone().serve_connection(client));
                }
                // There are no descriptors to spare until a connection ends.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn serve_connection(self: Arc<Self>, client: TcpStream) -> io::Result<()> {
        let mut remote = RemoteStream::new(client)?;
        if let Some(dispatcher) = &self.dispatcher {
            let slot = dispatcher.admit(None).ok_or(io::ErrorKind::ResourceBusy)?;
            match self.through_gateway(slot, remote).await {
                Some(refused) => remote = refused,
                None => return Ok(()),
            }
        }

        let outcome = unless_cut(self.relay.is_cut.subscribe(), self.through_tunnel(&mut remote)).await;
        remote.reset_on_close(outcome.is_err());
        outcome
    }

    /// Gives the client back, unread, if the guest refuses it.
    async fn through_gateway(&self, slot: ConnectionSlot, mut remote: RemoteStream) -> Option<RemoteStream> {
        let mut guest = None;
        let mut is_refused = false;
        let work = async {
            let guest = guest.insert(slot.open(ToGateway::Incoming(slot.id, self.guest_port)).await?);
            let mut state = slot.stream_state.subscribe();
            let answered = state.wait_for(|state| state.was_accepted || state.was_reset).await;
            is_refused = !answered.map(|state| state.was_accepted).unwrap_or(false);
            if is_refused { Ok(()) } else { copy::bidirectional(guest, &mut remote, slot.buffer_size).await }
        };
        let outcome = slot.run_until_aborted(work).await;
        if is_refused {
            return Some(remote);
        }
        slot.close(outcome, guest, Some(remote)).await;
        None
    }

    async fn through_tunnel(&self, remote: &mut RemoteStream) -> io::Result<()> {
        let _counted = self.relay.tunnel_permits.try_acquire().map_err(io::Error::other)?;
        let opening = self.opening.acquire().await;
        let (tunnel, port) = (self.tunnel.clone(), self.guest_port);
        let guest = tokio::task::spawn_blocking(move || tunnel(port)).await?;
        drop(opening);

        let guest = guest.ok_or(io::ErrorKind::ConnectionRefused)?;
        guest.set_nonblocking(true)?;
        copy::bidirectional(tokio::net::UnixStream::from_std(guest)?, remote, copy::BufferSize::Large).await
    }
}

async fn serve_udp(socket: Arc<UdpSocket>, guest_port: u16, dispatcher: Arc<Dispatcher>) -> io::Result<()> {
    let mut payload = Vec::with_capacity(MAX_DATAGRAM);
    loop {
        payload.clear();
        if let Ok((_, client)) = socket.recv_buf_from(&mut payload).await
            && !*dispatcher.is_cut.borrow()
        {
            dispatcher.was_used.store(true, Ordering::Relaxed);
            let ends = dispatcher.udp_clients.lock().ends_for(&socket, client, guest_port);
            dispatcher.send(&ToGateway::Datagram(ends), &payload, None).await?;
        }
    }
}

/// The clients of published UDP ports. The guest sees each as a port of the gateway.
#[derive(Default)]
pub struct UdpClients {
    by_ends: HashMap<Ends, (Weak<UdpSocket>, SocketAddr)>,
    order: VecDeque<Ends>,
    last_port: link::Id,
}

impl UdpClients {
    fn ends_for(&mut self, socket: &Arc<UdpSocket>, client: SocketAddr, guest_port: u16) -> Ends {
        let known = self
            .by_ends
            .iter()
            .find(|(_, known)| known.1 == client && known.0.as_ptr() == Arc::as_ptr(socket));
        if let Some((ends, _)) = known {
            return *ends;
        }

        if self.order.len() == MAX_UDP_CLIENTS
            && let Some(oldest) = self.order.pop_front()
        {
            self.by_ends.remove(&oldest);
        }
        let ends = Ends::for_inbound(&mut self.last_port, guest_port, |ends| self.by_ends.contains_key(ends));
        self.order.push_back(ends);
        self.by_ends.insert(ends, (Arc::downgrade(socket), client));
        ends
    }

    /// Sends the guest's reply to the client behind `ends`. Returns false if there is no such client.
    pub fn reply(&self, ends: Ends, payload: &[u8]) -> bool {
        let Some((socket, client)) = self.by_ends.get(&ends) else { return false };
        if let Some(socket) = socket.upgrade() {
            let _ = rustix::net::sendto(socket, payload, SendFlags::empty(), client);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_loopback_unless_it_says_otherwise() {
        for (typed, clean) in [
            ("8080:80", "127.0.0.1:8080:80/tcp"),
            ("LocalHost:53:5353/UDP", "127.0.0.1:53:5353/udp"),
            ("0:80", "127.0.0.1:0:80/tcp"),
            ("0.0.0.0:1:65535/tcp", "0.0.0.0:1:65535/tcp"),
            ("[::1]:8080:80", "[::1]:8080:80/tcp"),
        ] {
            assert_eq!(typed.parse::<Forward>().unwrap().to_string(), clean);
        }
        for bad in
            ["", "80", "80:0", "80:65536", "a:80", "host:1:2", "1:2/sctp", "1-3:1-3", "::1:1:2", ":1:2"]
        {
            assert!(bad.parse::<Forward>().is_err(), "{bad}");
        }
    }
}
