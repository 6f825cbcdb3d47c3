//! This process's memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use rustix::param::page_size;

use crate::os::PageUse;

/// From `linux/mman.h`. The libc crate has it only for glibc.
const MADV_COLLAPSE: libc::c_int = 25;

/// A hint for `madvise`, which the host may ignore.
#[derive(Debug, Clone, Copy)]
pub enum Advice {
    /// Only scattered pages will be touched.
    Sparse = libc::MADV_NOHUGEPAGE as isize,
    /// All of it will be touched.
    Dense = libc::MADV_HUGEPAGE as isize,
    /// The mapping is file-backed, and will be read at random.
    Scattered = MADV_COLLAPSE as isize,
    /// It does not belong in a core dump.
    Secret = libc::MADV_DONTDUMP as isize,
    /// Its contents may be lost.
    Unneeded = libc::MADV_DONTNEED as isize,
    /// It is about to be written, so the process should have its own copy now.
    WrittenSoon = libc::MADV_POPULATE_WRITE as isize,
    /// It should be a mapping of its own, so that no fault outside it maps it.
    Separate = libc::MADV_RANDOM as isize,
}

/// Gives advice on whole pages, and returns whether the host took it.
///
/// # Safety
///
/// The pages must be mapped. With [`Advice::Unneeded`], there must be no reference into them.
#[expect(unsafe_code, reason = "madvise")]
pub unsafe fn advise(start: *mut u8, len: usize, advice: Advice) -> bool {
    // SAFETY: the caller guarantees that the pages are mapped, and that none that is discarded is borrowed.
    unsafe { libc::madvise(start.cast(), len, advice as libc::c_int) == 0 }
}

fn pagemap() -> io::Result<&'static File> {
    static OWN: OnceLock<Option<File>> = OnceLock::new();
    let own = OWN.get_or_init(|| File::open("/proc/self/pagemap").ok());
    own.as_ref().ok_or_else(|| io::Error::other("/proc/self/pagemap cannot be read"))
}

/// Opens `/proc/self/pagemap` ahead of time, so that [`used_pages`] opens no file.
pub fn prepare() {
    let _ = (pagemap(), page_size());
}

/// Calls `found` with the offset of each page that is mapped or swapped, in the `len` bytes at `address`. The format
/// is in the kernel's `Documentation/admin-guide/mm/pagemap.rst`.
pub fn used_pages(address: u64, len: u64, mut found: impl FnMut(u64, PageUse)) -> io::Result<()> {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    const IN_A_FILE: u64 = 1 << 61;
    const BATCH: usize = 8192;

    let page = page_size() as u64;
    let mut entries = vec![[0; 8]; BATCH];
    for first in (0..len / page).step_by(BATCH) {
        let entries = &mut entries[..BATCH.min((len / page - first) as usize)];
        pagemap()?.read_exact_at(entries.as_flattened_mut(), (address / page + first) * 8)?;
        let entries = || entries.iter().copied().map(u64::from_ne_bytes);
        if entries().fold(0, |all, entry| all | entry) & PRESENT_OR_SWAPPED != 0 {
            for (number, entry) in
                (first..).zip(entries()).filter(|(_, entry)| entry & PRESENT_OR_SWAPPED != 0)
            {
                found(number * page, if entry & IN_A_FILE == 0 { PageUse::Written } else { PageUse::Read });
            }
        }
    }
    Ok(())
}
