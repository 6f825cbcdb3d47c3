//! A guest's network, in user space: no root, no TAP device and no helper program.
//!
//! ```text
//!        the machine's process          the supervisor's process
//! guest ── virtio-net ── gateway ── link ── relay ── the internet
//!                                            ├ rules
//!                                            └ secrets
//! ```
//!
//! The [`gateway`] terminates the guest's TCP and parses its packets, and holds no internet socket. The
//! [`relay`] treats the gateway as untrusted: it checks each request against the [`rules`], resolves names,
//! makes the connection and copies the bytes, substituting [`secrets`] in requests to their hosts.

// Nearly every number in this crate is chosen by the guest.
#![deny(
    clippy::cast_possible_truncation,
    clippy::cast_possible_wrap,
    clippy::cast_sign_loss,
    clippy::indexing_slicing,
    clippy::unwrap_used
)]

pub mod gateway;
mod link;
pub mod relay;
pub mod rules;
pub mod secrets;

use std::net::Ipv4Addr;

/// The guest's address. Its network is set aside for links that never reach a wire (RFC 7335), so
/// it hides no address that a guest could want.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);

/// The guest's router and name server. Its other ports stand for the host's loopback.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);

/// The netmask of the network that holds [`GUEST`] and [`GATEWAY`].
pub const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 248);

/// The name of [`GATEWAY`].
pub const HOST_NAME: &str = "host.microagent.internal";

/// The largest possible IP packet, so that bulk data takes few packets and no datagram is fragmented.
pub const MTU: u16 = u16::MAX;

/// The most TCP connections at once. Past it, new ones are refused.
pub const MAX_CONNECTIONS: usize = 2048;

/// This many connections at once get large buffers, and the rest small ones.
const LARGE_BUFFER_CONNECTIONS: usize = 64;

/// A parse error. It gives the reason, and never quotes the input, which may hold a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(&'static str);
