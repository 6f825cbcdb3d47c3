//! Connections between the host and sockets inside the guest, which need no network device.
//!
//! After init's `Answer<()>` the host sends one byte, to show that it has read that. From then on the agent
//! connection carries the socket's bytes, with no frames.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// What init connects to.
#[derive(Debug, Serialize, Deserialize)]
pub enum Endpoint {
    /// A TCP port of the guest's loopback, by IPv4 or IPv6.
    Loopback(u16),
    /// A TCP port of a name or an address, as the guest resolves and routes it.
    Host(String, u16),
    /// A Unix socket.
    Path(String),
    /// A connection that a [`Listener`] has taken, by the number that init sent for it.
    Accepted(u64),
}

/// What init listens on.
#[derive(Debug, Serialize, Deserialize)]
pub enum Listener {
    /// A TCP port of the guest's loopback. With 0, it is any free one.
    Loopback(u16),
    /// A Unix socket at a new path, which only this `USER[:GROUP]` and root can reach.
    Private(String),
}

/// A socket on which a program in the guest takes connections or datagrams.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listening {
    /// Whether it is for UDP, and not TCP.
    pub is_udp: bool,
    /// Its address and port.
    pub address: SocketAddr,
}

/// The most sockets that init lists.
pub const MAX_LISTENING: usize = 4096;
