//! Which pages have been written, by the kernel's `Documentation/admin-guide/mm/pagemap.rst`.
//!
//! Memory is mapped privately, so a page that anyone has written, be it a vCPU or a device, is no
//! longer its file's. Nothing has to be logged while the guest runs.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use zerocopy::IntoBytes;

use super::PAGE;

const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
const IN_A_FILE: u64 = 1 << 61;

/// The entries that are read at once.
const BATCH: usize = 8192;

pub struct Pagemap(File);

impl Pagemap {
    pub fn open() -> io::Result<Self> {
        File::open("/proc/self/pagemap").map(Self)
    }

    /// This process's, which stays open.
    pub fn own() -> Option<&'static Self> {
        static OWN: OnceLock<Option<Pagemap>> = OnceLock::new();
        OWN.get_or_init(|| Self::open().ok()).as_ref()
    }

    /// Tells `found` the offset of each page that is this process's own, of the `len` bytes at `address`.
    pub fn own_pages(&self, address: u64, len: u64, mut found: impl FnMut(u64)) -> io::Result<()> {
        let mut entries = vec![0u64; BATCH];
        for first in (0..len / PAGE).step_by(BATCH) {
            let entries = &mut entries[..BATCH.min((len / PAGE - first) as usize)];
            self.0.read_exact_at(entries.as_mut_bytes(), (address / PAGE + first) * 8)?;
            if entries.iter().fold(0, |all, entry| all | entry) & PRESENT_OR_SWAPPED == 0 {
                continue;
            }
            let is_own = |entry: u64| entry & PRESENT_OR_SWAPPED != 0 && entry & IN_A_FILE == 0;
            (first..)
                .zip(entries)
                .filter(|(_, entry)| is_own(**entry))
                .for_each(|(page, _)| found(page * PAGE));
        }
        Ok(())
    }
}
