//! Passes file descriptors over Unix sockets (`SCM_RIGHTS`).

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::os::system::sockets::{CLOSE_ON_EXEC, admit, escort, wait_for_room};

/// Makes a send to a closed peer return an error, even in a program that does not ignore `SIGPIPE`.
pub const NO_SIGNAL: SendFlags = SendFlags::from_bits_retain(libc::MSG_NOSIGNAL as u32);

/// Room for Linux's limit of 253 descriptors per message, which is enough for every layer of every disk.
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(253));

/// The result of one [`receive`].
#[derive(Debug)]
pub struct Received {
    /// How many bytes.
    pub len: usize,
    /// The descriptors, in order.
    pub fds: Vec<OwnedFd>,
    /// Whether some descriptors were dropped, because this process had no room for them.
    pub lost_fds: bool,
}

/// Sends `parts` with `fds` attached, and returns the number of bytes sent. If `socket` is a blocking one,
/// this blocks while it is full.
pub fn send(socket: impl AsFd, parts: &[IoSlice<'_>], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let escort = escort(fds)?;
    let fds: Vec<_> = fds.iter().copied().chain(escort.as_ref().map(AsFd::as_fd)).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&fds)) {
        return Err(io::Error::other("a message has too many descriptors"));
    }
    loop {
        match retry_on_intr(|| sendmsg(&socket, parts, &mut control, NO_SIGNAL)) {
            Err(error) if wait_for_room(socket.as_fd(), error) => {}
            sent => return Ok(sent?),
        }
    }
}

/// Receives bytes and any attached descriptors, with one read.
pub fn receive(socket: impl AsFd, buffer: &mut [u8], flags: RecvFlags) -> io::Result<Received> {
    let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut read = || {
        retry_on_intr(|| {
            recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut control, flags | CLOSE_ON_EXEC)
        })
    };
    let (read, were_dropped) = match read() {
        // macOS has dropped the descriptors, and kept the bytes.
        Err(Errno::MSGSIZE) => (read()?, true),
        read => (read?, false),
    };

    let rights = |message| if let RecvAncillaryMessage::ScmRights(fds) = message { Some(fds) } else { None };
    let fds = admit(control.drain().filter_map(rights).flatten().collect())?;
    Ok(Received { len: read.bytes, fds, lost_fds: were_dropped || read.flags.contains(ReturnFlags::CTRUNC) })
}
