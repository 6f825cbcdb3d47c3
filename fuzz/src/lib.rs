//! What the fuzz targets share. Run them with `fuzz/run`.
//!
//! No target needs a stored corpus: each builds a well-formed input from the fuzzer's choices, and
//! then lets the fuzzer spoil it.

pub mod driver;
pub mod input;

use std::fs::File;
use std::os::unix::net::UnixStream;

use rustix::fs::{MemfdFlags, memfd_create};

/// Does what Rust does before any `main` of its own. Vsock relies on that when a host socket closes.
#[expect(unsafe_code, reason = "signal")]
pub fn ignore_broken_pipes() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
}

/// Two joined sockets that never block. What is written to the second soon fills it.
pub fn narrow_pair() -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).and(theirs.set_nonblocking(true)).unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&theirs, 4096).unwrap();
    (ours, theirs)
}

/// A sparse file of `len` bytes that never touches a disk.
pub fn memory_file(len: u64) -> File {
    let file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    file
}
