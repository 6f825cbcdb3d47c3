//! The protocol between the gateway and the relay, with one message per datagram.
//!
//! A TCP connection's bytes take a socket pair of their own, which the relay makes. Its buffers give
//! back-pressure, and its half-close is the connection's.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddrV4;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub use base::os::sockets::message_pair as pair;
use rustix::net::RecvFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The most that a UDP datagram holds.
pub const MAX_DATAGRAM: usize = 65507;

const MAX_HEAD: usize = 32;

/// A buffer of this size holds any message.
pub const MAX_LEN: usize = MAX_HEAD + MAX_DATAGRAM;

/// Identifies a TCP connection. The side that opens the connection picks the ID from its own range.
pub type Id = u32;
pub const GATEWAYS_IDS: Range<Id> = 2..1 << 30;
pub const RELAYS_IDS: Range<Id> = 1 << 30..1 << 31;

/// The two ends of a connection or a datagram, as the guest sees them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ends {
    pub guest_port: u16,
    pub peer: SocketAddrV4,
}

impl Ends {
    /// The endpoints for an inbound client, which the guest sees as the gateway's next free port after
    /// `last`.
    pub fn for_inbound(last: &mut Id, guest_port: u16, is_taken: impl Fn(&Self) -> bool) -> Self {
        let from = |port: Id| Self {
            guest_port,
            peer: SocketAddrV4::new(crate::GATEWAY, port.try_into().unwrap_or(0)),
        };
        from(next_id(last, 32768..65536, |port| is_taken(&from(*port))))
    }
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToRelay {
    Connect(Id, SocketAddrV4),
    /// A connection was refused, since the table is full.
    Crowded(SocketAddrV4),
    /// The guest has closed its stream with a FIN. Without this message, EOF on the socket means a reset.
    Finished(Id),
    /// The guest has reset a connection.
    Broken(Id),
    /// The payload follows.
    Datagram(Ends),
    /// The guest has accepted an `Incoming` connection.
    Accepted(Id),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToGateway {
    /// The relay has accepted a `Connect`. The connection's socket is attached.
    Connected(Id),
    /// A client has connected to this port of the guest. The connection's socket is attached.
    Incoming(Id, u16),
    /// The connection is refused or reset. The sender's end of the socket is attached, so that it stays open
    /// until this message is read, and its closing cannot be mistaken for a clean EOF.
    Broken(Id),
    /// The payload follows.
    Datagram(Ends),
    /// A datagram was refused.
    Unreachable(Ends),
}

/// The next of `ids` after `last` that is not taken.
pub fn next_id(last: &mut Id, ids: Range<Id>, is_taken: impl Fn(&Id) -> bool) -> Id {
    *last = (ids.start.max(*last + 1)..ids.end).chain(ids).find(|id| !is_taken(id)).unwrap_or(*last);
    *last
}

/// Sends one message. If `link` is a blocking socket, this blocks while it is full.
pub fn send(
    link: impl AsFd,
    message: &impl Serialize,
    payload: &[u8],
    fd: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let mut head = [0; MAX_HEAD];
    let parts = [
        IoSlice::new(postcard::to_slice(message, &mut head).map_err(io::Error::other)?),
        IoSlice::new(payload),
    ];
    base::os::sockets::send(link, &parts, fd.as_slice()).map(drop)
}

/// Never blocks. Returns the datagram's length, and the descriptor if one came.
pub fn receive(link: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut read = || base::os::sockets::receive(&link, buffer, RecvFlags::DONTWAIT);
    let received = match read() {
        // If the peer closed with messages unread, Linux reports a reset before the messages that the peer
        // had sent, so read again. macOS reports a reset for any closed peer, after its messages.
        Err(error) if error.kind() == ErrorKind::ConnectionReset => read().ok(),
        received => Some(received?),
    };
    let received = received.filter(|received| received.len > 0).ok_or(ErrorKind::UnexpectedEof)?;
    Ok((received.len, received.fds.into_iter().next()))
}

/// The message in the first `len` bytes of `buffer`, and its payload.
pub fn decode<M: DeserializeOwned>(buffer: &[u8], len: usize) -> Option<(M, &[u8])> {
    postcard::take_from_bytes(buffer.get(..len)?).ok()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn an_end_can_send_only_to_the_other_and_its_last_message_arrives() {
        let ((relay, gateway), folder) = (pair().unwrap(), tempfile::tempdir().unwrap());
        let bystander = UnixDatagram::bind(folder.path().join("socket")).unwrap();
        bystander.set_nonblocking(true).unwrap();
        gateway.send_to(b"astray", folder.path().join("socket")).unwrap();
        assert!(bystander.recv(&mut [0]).is_err());

        relay.send(b"unread").unwrap();
        drop(gateway);
        assert_eq!(receive(&relay, &mut [0; 16]).unwrap().0, 6);
        assert_eq!(receive(&relay, &mut [0; 16]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
