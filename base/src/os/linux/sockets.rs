//! Unix sockets.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType, socket_with, socketpair,
};

pub const CLOSE_ON_EXEC: RecvFlags = RecvFlags::CMSG_CLOEXEC;

/// Linux needs no extra descriptor to keep those in flight alive, as macOS does.
pub fn escort(_: &[BorrowedFd<'_>]) -> io::Result<Option<OwnedFd>> {
    Ok(None)
}

pub fn admit(received: Vec<OwnedFd>) -> io::Result<Vec<OwnedFd>> {
    Ok(received)
}

/// Never asks for a retry, since on Linux a blocking send waits for room by itself.
pub fn wait_for_room(_: BorrowedFd<'_>, _: Errno) -> bool {
    false
}

/// A socket pair that keeps message boundaries. It is `SOCK_SEQPACKET`, since a `SOCK_DGRAM` socket could
/// also send to any other socket on the host.
pub fn message_pair() -> io::Result<(UnixDatagram, UnixDatagram)> {
    let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    Ok((ours.into(), theirs.into()))
}

/// Connects to `path`. If the listener has stopped accepting, this fails instead of blocking.
pub fn connect_at_once(path: PathBuf) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = UnixStream::from(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    socket.set_nonblocking(false).map(|()| socket)
}

/// Gives `work` a path to `name` in `folder` that fits in a socket's address, which holds about 100 bytes.
pub fn with_short_path<T>(folder: &Path, name: &str, work: fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(folder)?;
    work(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into())
}
