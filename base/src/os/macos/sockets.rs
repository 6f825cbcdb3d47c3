//! Unix sockets.

use std::fs::Permissions;
use std::io::{self, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{RecvFlags, SocketType, sockopt};

/// macOS has no `MSG_CMSG_CLOEXEC`, so `admit` sets the flag afterwards.
pub const CLOSE_ON_EXEC: RecvFlags = RecvFlags::empty();

/// Returns an extra descriptor to send after `fds`. macOS empties a socket that only an in-flight message
/// refers to, so a thread holds copies of `fds` until the extra descriptor has been received and closed.
pub fn escort(fds: &[BorrowedFd<'_>]) -> io::Result<Option<OwnedFd>> {
    let copies = fds.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<Vec<_>>>()?;
    if copies.is_empty() {
        return Ok(None);
    }
    let (mut receipt, escort) = io::pipe()?;
    let hold = move || receipt.read_exact(&mut [0]).map_err(|_| drop(copies));
    std::thread::Builder::new().stack_size(64 << 10).spawn(hold).map(|_| Some(escort.into()))
}

/// Drops the extra descriptor that `escort` added, and marks the rest close-on-exec.
pub fn admit(mut received: Vec<OwnedFd>) -> io::Result<Vec<OwnedFd>> {
    received.pop();
    Ok(received.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::CLOEXEC)).map(|()| received)?)
}

/// Sleeps briefly if a blocking socket is full, and returns whether to send again. On macOS, sending a
/// datagram or descriptors to a full socket fails at once, and no event says when there is room.
pub fn wait_for_room(socket: BorrowedFd<'_>, error: Errno) -> bool {
    let is_full = error == Errno::NOBUFS
        || error == Errno::MSGSIZE && sockopt::socket_type(socket) == Ok(SocketType::STREAM);
    let should = is_full && fcntl_getfl(socket).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
    should.then(|| std::thread::sleep(Duration::from_millis(1))).is_some()
}

/// A socket pair that keeps message boundaries. Only a sandbox stops either end from sending to other
/// sockets.
pub fn message_pair() -> io::Result<(UnixDatagram, UnixDatagram)> {
    let (ours, theirs) = UnixDatagram::pair()?;
    for end in [&ours, &theirs] {
        // The send buffer's size is also the size of the largest message.
        sockopt::set_socket_send_buffer_size(end, 128 << 10)?;
        sockopt::set_socket_recv_buffer_size(end, 1 << 20)?;
    }
    Ok((ours, theirs))
}

/// Connects to `path`. If the listener has stopped accepting, this fails instead of blocking.
pub fn connect_at_once(path: PathBuf) -> io::Result<UnixStream> {
    // A full queue gives the same error as no listener at all.
    for _ in 0..20 {
        match UnixStream::connect(&path) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                std::thread::sleep(Duration::from_millis(5))
            }
            connected => return connected,
        }
    }
    UnixStream::connect(path)
}

/// Gives `work` a path to `name` in `folder` that fits in a socket's address, which holds about 100 bytes.
pub fn with_short_path<T>(folder: &Path, name: &str, work: fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let private = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in("/tmp")?;
    let link = private.path().join("to");
    symlink(std::path::absolute(folder)?, &link)?;
    work(link.join(name))
}
