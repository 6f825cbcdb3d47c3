//! Ports of the host that lead to ports of the guest.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

use super::ends::Far;
use super::hub::Hub;
use super::pump;
use super::ticket::Ticket;
use crate::Malformed;
use crate::link::{self, Ends, MAX_DATAGRAM, ToGateway};
use crate::rules::{parse_port, split_port};

/// The most senders of datagrams that can be answered. Past it, the earliest is forgotten.
const MAX_CALLERS: usize = 1024;

/// A port to publish. It reads from `[HOST:]HOSTPORT:GUESTPORT[/tcp|/udp]`. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    /// Where the host listens.
    pub host: SocketAddr,
    /// Where the guest does.
    pub guest_port: u16,
    /// Whether it is for UDP, and not TCP.
    pub is_udp: bool,
}

/// A [`Forward`] whose port has been taken.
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

    /// Takes the host's port.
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
    pub(super) async fn serve(self, hub: Arc<Hub>) -> io::Result<()> {
        match self.0 {
            Socket::Tcp(listener) => serve_tcp(TcpListener::from_std(listener)?, self.1, hub).await,
            Socket::Udp(socket) => serve_udp(Arc::new(UdpSocket::from_std(socket)?), self.1, hub).await,
        }
    }
}

async fn serve_tcp(listener: TcpListener, guest_port: u16, hub: Arc<Hub>) -> io::Result<()> {
    loop {
        match listener.accept().await {
            Ok((caller, _)) => {
                drop(hub.admit(None).map(|ticket| tokio::spawn(carry(ticket, caller, guest_port))))
            }
            // There are no descriptors to spare until a connection ends.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn carry(ticket: Ticket, caller: TcpStream, guest_port: u16) {
    let (mut guest, mut far) = (None, None);
    let work = async {
        let far = far.insert(Far::new(caller)?);
        let guest = guest.insert(ticket.open(ToGateway::Incoming(ticket.id, guest_port)).await?);
        pump::both_ways(guest, far, ticket.size).await
    };
    let outcome = ticket.attend(work).await;
    ticket.close(outcome, guest, far).await;
}

async fn serve_udp(socket: Arc<UdpSocket>, guest_port: u16, hub: Arc<Hub>) -> io::Result<()> {
    let mut payload = Vec::with_capacity(MAX_DATAGRAM);
    loop {
        payload.clear();
        if let Ok((_, caller)) = socket.recv_buf_from(&mut payload).await
            && !*hub.is_cut.borrow()
        {
            let ends = hub.callers.lock().ends_for(&socket, caller, guest_port);
            hub.send(&ToGateway::Datagram(ends), &payload, None).await?;
        }
    }
}

/// Those who have sent datagrams to published ports. The guest knows each by a port of the gateway.
#[derive(Default)]
pub struct Callers {
    by_ends: HashMap<Ends, (Arc<UdpSocket>, SocketAddr)>,
    order: VecDeque<Ends>,
    last_port: link::Id,
}

impl Callers {
    fn ends_for(&mut self, socket: &Arc<UdpSocket>, caller: SocketAddr, guest_port: u16) -> Ends {
        let known = self.by_ends.iter().find(|(_, known)| known.1 == caller && Arc::ptr_eq(&known.0, socket));
        if let Some((ends, _)) = known {
            return *ends;
        }
        let is_full = self.order.len() == MAX_CALLERS;
        self.order.pop_front_if(|_| is_full).and_then(|earliest| self.by_ends.remove(&earliest));
        let ends = Ends::for_caller(&mut self.last_port, guest_port, |ends| self.by_ends.contains_key(ends));
        self.order.push_back(ends);
        self.by_ends.insert(ends, (socket.clone(), caller));
        ends
    }

    /// Returns false if the datagram is for no caller.
    pub fn reply(&self, ends: Ends, payload: &[u8]) -> bool {
        let send = |(socket, caller): &(Arc<UdpSocket>, _)| {
            rustix::net::sendto(socket, payload, SendFlags::empty(), caller)
        };
        self.by_ends.get(&ends).map(send).is_some()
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
