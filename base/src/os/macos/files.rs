//! File operations that differ between Linux and macOS.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use rustix::fs::OFlags;

/// Opens a folder only to reach what is in it, which needs no right to list it.
pub const SEARCH_ONLY: OFlags = OFlags::from_bits_retain(libc::O_SEARCH as u32);

/// Frees the space of a range, which then reads as zeros.
pub fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
    // APFS takes only whole blocks.
    let metadata = file.metadata()?;
    let (block, end) = (metadata.blksize(), offset.saturating_add(len).min(metadata.len()).max(offset));
    let first = offset.next_multiple_of(block).min(end);
    let last = (end / block * block).max(first);
    for edge in [offset..first, last..end] {
        file.write_all_at(&vec![0; (edge.end - edge.start) as usize], edge.start)?;
    }
    let hole = libc::fpunchhole_t {
        fp_flags: 0,
        reserved: 0,
        fp_offset: first as i64,
        fp_length: (last - first) as i64,
    };
    #[expect(unsafe_code, reason = "fcntl")]
    // SAFETY: this request reads one `fpunchhole_t`.
    let failed =
        first < last && unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The process's umask, found from a temporary file. Calling `umask` would briefly change it for other
/// threads.
pub fn umask() -> Option<u32> {
    let trial = tempfile::Builder::new().permissions(Permissions::from_mode(0o777)).tempfile().ok()?;
    Some(!trial.as_file().metadata().ok()?.mode() & 0o777)
}

/// `preadv`. macOS cannot tell whether that would wait for a disk.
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
    // SAFETY: the caller vouches for the vectors.
    unsafe { libc::preadv(fd, vectors, count, offset) }
}
