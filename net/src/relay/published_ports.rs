//! Published ports: TCP and UDP ports of the host that are forwarded to the guest.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::connection_slot::ConnectionSlot;
use super::copy;
use super::dispatcher::Dispatcher;
use super::streams::RemoteStream;
use crate::Malformed;
use crate::link::{self, Ends, MAX_DATAGRAM, ToGateway};
use crate::rules::{parse_port, split_port};

/// The most UDP clients that can be answered. Past it, the oldest is evicted.
const MAX_UDP_CLIENTS: usize = 1024;

/// A port to publish. It reads from `[HOST:]HOSTPORT:GUESTPORT[/tcp|/udp]`. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    /// Where the host listens.
    pub host: SocketAddr,
    /// The port that the guest listens on.
    pub guest_port: u16,
    /// Whether it is for UDP, and not TCP.
    pub is_udp: bool,
}

/// A [`Forward`] whose host port is bound.
pub struct Published(Socket, u16);

enum Socket {
    Tcp(std::net::TcpListener),
    Udp(std::net::UdpSocket),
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
        let (address, port): (IpAddr, _) = match split_port(host)? {
            (port, None) => (Ipv4Addr::LOCALHOST.into(), parse_port(port)?),
            ("localhost", Some(port)) => (Ipv4Addr::LOCALHOST.into(), port),
            (address, Some(port)) => {
                (address.parse().map_err(|_| Malformed("its host is not an address"))?, port)
            }
        };
        Ok(Self { host: (address, port).into(), guest_port: parse_port(guest_port)?, is_udp })
    }
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}/{}", self.host, self.guest_port, self.protocol())
    }
}

impl Forward {
    /// `tcp` or `udp`.
    pub fn protocol(&self) -> &'static str {
        if self.is_udp { "udp" } else { "tcp" }
    }

    /// Binds the host's port.
    pub fn bind(&self) -> io::Result<Published> {
        let socket = if self.is_udp {
            let socket = std::net::UdpSocket::bind(self.host)?;
            socket.set_nonblocking(true).map(|()| Socket::Udp(socket))
        } else {
            let listener = std::net::TcpListener::bind(self.host)?;
            // The standard library's backlog is too short for a burst.
            rustix::net::listen(&listener, i32::MAX)?;
            listener.set_nonblocking(true).map(|()| Socket::Tcp(listener))
        };
        Ok(Published(socket?, self.guest_port))
    }
}

impl Published {
    pub(super) async fn serve(self, dispatcher: Arc<Dispatcher>) -> io::Result<()> {
        match self.0 {
            Socket::Tcp(listener) => serve_tcp(TcpListener::from_std(listener)?, self.1, dispatcher).await,
            Socket::Udp(socket) => {
                serve_udp(Arc::new(UdpSocket::from_std(socket)?), self.1, dispatcher).await
            }
        }
    }
}

async fn serve_tcp(listener: TcpListener, guest_port: u16, dispatcher: Arc<Dispatcher>) -> io::Result<()> {
    loop {
        match listener.accept().await {
            Ok((client, _)) => {
                if let Some(slot) = dispatcher.admit(None) {
                    tokio::spawn(serve_connection(slot, client, guest_port));
                }
            }
            // There are no descriptors to spare until a connection ends.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn serve_connection(slot: ConnectionSlot, client: TcpStream, guest_port: u16) {
    let (mut guest, mut remote) = (None, None);
    let work = async {
        let remote = remote.insert(RemoteStream::new(client)?);
        let guest = guest.insert(slot.open(ToGateway::Incoming(slot.id, guest_port)).await?);
        copy::bidirectional(guest, remote, slot.buffer_size).await
    };
    let outcome = slot.run_until_aborted(work).await;
    slot.close(outcome, guest, remote).await;
}

async fn serve_udp(socket: Arc<UdpSocket>, guest_port: u16, dispatcher: Arc<Dispatcher>) -> io::Result<()> {
    let mut payload = Vec::with_capacity(MAX_DATAGRAM);
    loop {
        payload.clear();
        if let Ok((_, client)) = socket.recv_buf_from(&mut payload).await
            && !*dispatcher.is_cut.borrow()
        {
            let ends = dispatcher.udp_clients.lock().ends_for(&socket, client, guest_port);
            dispatcher.send(&ToGateway::Datagram(ends), &payload, None).await?;
        }
    }
}

/// The clients of published UDP ports. The guest sees each as a port of the gateway.
#[derive(Default)]
pub struct UdpClients {
    by_ends: HashMap<Ends, (Arc<UdpSocket>, SocketAddr)>,
    order: VecDeque<Ends>,
    last_port: link::Id,
}

impl UdpClients {
    fn ends_for(&mut self, socket: &Arc<UdpSocket>, client: SocketAddr, guest_port: u16) -> Ends {
        let known = self.by_ends.iter().find(|(_, known)| known.1 == client && Arc::ptr_eq(&known.0, socket));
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
        self.by_ends.insert(ends, (socket.clone(), client));
        ends
    }

    /// Sends the guest's reply to the client behind `ends`. Returns false if there is no such client.
    pub fn reply(&self, ends: Ends, payload: &[u8]) -> bool {
        let Some((socket, client)) = self.by_ends.get(&ends) else { return false };
        let _ = rustix::net::sendto(socket, payload, SendFlags::empty(), client);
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
            ("0.0.0.0:1:65535/tcp", "0.0.0.0:1:65535/tcp"),
            ("[::1]:8080:80", "[::1]:8080:80/tcp"),
        ] {
            assert_eq!(typed.parse::<Forward>().unwrap().to_string(), clean);
        }
        for bad in [
            "", "80", "0:80", "80:0", "80:65536", "a:80", "host:1:2", "1:2/sctp", "1-3:1-3", "::1:1:2",
            ":1:2",
        ] {
            assert!(bad.parse::<Forward>().is_err(), "{bad}");
        }
    }
}
