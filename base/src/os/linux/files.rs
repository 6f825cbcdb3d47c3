//! File operations that differ between Linux and macOS.

use std::fs::File;
use std::io;
use std::os::fd::RawFd;

use rustix::fs::{FallocateFlags, OFlags, fallocate};

/// Opens a folder only to reach what is in it, which needs no right to list it.
pub const SEARCH_ONLY: OFlags = OFlags::PATH;

/// Frees the space of a range, which then reads as zeros.
pub fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)?)
}

/// The process's umask.
pub fn umask() -> Option<u32> {
    procfs::process::Process::myself().and_then(|own| own.status()).ok()?.umask
}

/// `preadv`, which fails with `WouldBlock` where it would wait for a disk. A filesystem that cannot tell does wait.
///
/// # Safety
///
/// As for `preadv`.
#[expect(unsafe_code, reason = "the caller's buffers are given by address")]
pub unsafe fn read_if_cached(
    fd: RawFd,
    vectors: *const libc::iovec,
    count: libc::c_int,
    offset: i64,
) -> isize {
    // SAFETY: the caller vouches for the vectors. On a 64-bit host the offset's upper half is ignored.
    unsafe {
        match libc::syscall(libc::SYS_preadv2, fd, vectors, count, offset, 0, libc::RWF_NOWAIT) {
            -1 if io::Error::last_os_error().raw_os_error() == Some(libc::EOPNOTSUPP) => {
                libc::preadv(fd, vectors, count, offset)
            }
            result => result as isize,
        }
    }
}
