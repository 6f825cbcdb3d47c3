//! What the gateway and the relay say to each other, one message to a datagram.
//!
//! A TCP connection's bytes take a socket pair of their own, which the relay makes. Its buffers give
//! back-pressure, and its half-close is the connection's.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddrV4;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The most that a UDP datagram holds.
pub const MAX_DATAGRAM: usize = 65507;

const MAX_HEAD: usize = 32;

/// Room for any message.
pub const MAX_LEN: usize = MAX_HEAD + MAX_DATAGRAM;

/// Names a TCP connection. Whoever opens it chooses.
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
    /// Whoever calls the guest seems to come from the gateway's next free port after `last`.
    pub fn for_caller(last: &mut Id, guest_port: u16, is_taken: impl Fn(&Self) -> bool) -> Self {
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
    /// The guest has ended its stream in good order. Without this, the socket's end is a reset.
    Finished(Id),
    /// The guest has reset a connection.
    Broken(Id),
    /// The payload follows.
    Datagram(Ends),
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToGateway {
    /// The connection's socket comes with this.
    Connected(Id),
    /// Someone has called this port of the guest. The connection's socket comes with this.
    Incoming(Id, u16),
    /// The connection is refused or reset. The sender's end of its socket comes with this, so that
    /// it stays open until this is read, and its closing cannot be taken for a clean end.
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

/// A true datagram socket can be told to send to any other on the host, and this kind cannot.
pub fn pair() -> io::Result<(UnixDatagram, UnixDatagram)> {
    let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    Ok((ours.into(), theirs.into()))
}

/// Blocks for room if `link` does.
pub fn send(
    link: impl AsFd,
    message: &impl Serialize,
    payload: &[u8],
    fd: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let (mut head, mut space) = ([0; MAX_HEAD], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let parts = [
        IoSlice::new(postcard::to_slice(message, &mut head).map_err(io::Error::other)?),
        IoSlice::new(payload),
    ];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    Ok(retry_on_intr(|| sendmsg(&link, &parts, &mut control, SendFlags::NOSIGNAL)).map(drop)?)
}

/// Never blocks. Returns the datagram's length, and the descriptor if one came.
pub fn receive(link: impl AsFd, buffer: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let mut read = || recvmsg(&link, &mut [IoSliceMut::new(buffer)], &mut control, flags);
    // An end that closed with messages unread is reported once, ahead of those that it had sent.
    let len = read().or_else(|error| if error == Errno::CONNRESET { read() } else { Err(error) })?.bytes;
    if len == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let first =
        |message| if let RecvAncillaryMessage::ScmRights(mut fds) = message { fds.next() } else { None };
    Ok((len, control.drain().find_map(first)))
}

/// The message in the first `len` bytes of `buffer`, and its payload.
pub fn decode<M: DeserializeOwned>(buffer: &[u8], len: usize) -> Option<(M, &[u8])> {
    postcard::take_from_bytes(buffer.get(..len)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_can_send_only_to_the_other_and_its_last_words_arrive() {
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
