//! This process's memory.

use std::io;

use rustix::param::page_size;

use crate::os::PageUse;

/// A hint for `madvise`, which the host may ignore.
#[derive(Debug, Clone, Copy)]
pub enum Advice {
    /// Only scattered pages will be touched.
    Sparse,
    /// All of it will be touched.
    Dense,
    /// The mapping is file-backed, and will be read at random.
    Scattered,
    /// It does not belong in a core dump.
    Secret,
    /// Its contents may be lost.
    Unneeded,
    /// It is about to be written.
    WrittenSoon,
    /// It should be a mapping of its own.
    Separate,
}

/// Gives advice on whole pages, and returns whether the host took it. macOS has no huge pages, and only puts unneeded
/// ones first in line for swap.
///
/// # Safety
///
/// The pages must be mapped. With [`Advice::Unneeded`], there must be no reference into them.
#[expect(unsafe_code, reason = "madvise")]
pub unsafe fn advise(start: *mut u8, len: usize, advice: Advice) -> bool {
    // SAFETY: the caller guarantees that the pages are mapped, and that none that is discarded is borrowed.
    matches!(advice, Advice::Unneeded)
        && unsafe { libc::madvise(start.cast(), len, libc::MADV_DONTNEED) == 0 }
}

/// Calls `found` with the offset of each anonymous page that is resident or swapped, in the `len` bytes at
/// `address`. macOS does not say which pages were only read. The values of `PAGED_OUT` and `ANONYMOUS` are from `sys/mman.h`.
pub fn used_pages(address: u64, len: u64, mut found: impl FnMut(u64, PageUse)) -> io::Result<()> {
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
    (0..)
        .step_by(page_size())
        .zip(states)
        .filter(is_written)
        .for_each(|(offset, _)| found(offset, PageUse::Written));
    Ok(())
}
