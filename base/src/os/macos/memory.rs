//! This process's memory.

use std::io;

use rustix::param::page_size;

/// What the host may make use of, or ignore.
#[derive(Debug, Clone, Copy)]
pub enum Advice {
    /// A page here and a page there will be touched.
    Sparse,
    /// All of it will be touched.
    Dense,
    /// It is a file's, and will be read all over.
    Scattered,
    /// It does not belong in a core dump.
    Secret,
    /// Its contents may be lost.
    Unneeded,
}

/// Gives advice on whole pages. macOS has no huge pages, and only puts unneeded ones first in line for swap.
///
/// # Safety
///
/// They must be mapped, and there may be no reference to those that are unneeded.
#[expect(unsafe_code, reason = "madvise")]
pub unsafe fn advise(start: *mut u8, len: usize, advice: Advice) {
    if matches!(advice, Advice::Unneeded) {
        // SAFETY: the caller has promised.
        unsafe { libc::madvise(start.cast(), len, libc::MADV_DONTNEED) };
    }
}

/// Tells `found` the offset of each page that is in memory or swap and is not a file's, of the `len` bytes at
/// `address`. The last two flags are from `sys/mman.h`.
pub fn written_pages(address: u64, len: u64, mut found: impl FnMut(u64)) -> io::Result<()> {
    const INCORE: u8 = libc::MINCORE_INCORE as u8;
    const PAGED_OUT: u8 = 0x20;
    const ANONYMOUS: u8 = 0x80;

    let mut states = vec![0u8; (len as usize).div_ceil(page_size())];
    #[expect(unsafe_code, reason = "mincore")]
    // SAFETY: it writes one byte for each page, and touches none of them.
    if unsafe { libc::mincore(address as *const _, len as usize, states.as_mut_ptr().cast()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let is_written = |(_, state): &(u64, u8)| state & (INCORE | PAGED_OUT) != 0 && state & ANONYMOUS != 0;
    (0..).step_by(page_size()).zip(states).filter(is_written).for_each(|(offset, _)| found(offset));
    Ok(())
}
