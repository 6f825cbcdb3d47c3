//! The guest's RAM, on the host.

pub mod layers;
pub mod working_set;

use std::io;
use std::ops::Range;

use base::os::memory::Advice;
use devices::Memory;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::Error;
use crate::error::During;

const HUGE_PAGE: u64 = 2 << 20;

/// The host's page size, which on arm64 may be larger than the guest's.
fn page_len() -> u64 {
    rustix::param::page_size() as u64
}

/// Reserves RAM for each guest address and length. The host commits a page only when it is first touched.
pub fn allocate(ranges: impl IntoIterator<Item = (u64, u64)>) -> Result<Memory, Error> {
    let ranges: Vec<_> = ranges.into_iter().map(|(start, len)| (GuestAddress(start), len as usize)).collect();
    let memory =
        Memory::from_ranges(&ranges).map_err(io::Error::other).during("reserve the guest's memory")?;
    for region in memory.iter() {
        // The guest touches scattered pages, and with huge pages each would cost the host 2 MiB.
        advise(&memory, span(region), Advice::Sparse);
    }
    Ok(memory)
}

/// Excludes guest memory from core dumps, since it may hold secrets.
pub fn conceal(memory: &Memory) {
    for region in memory.iter() {
        advise(memory, span(region), Advice::Secret);
    }
}

fn span(region: &impl GuestMemoryRegion) -> Range<u64> {
    region.start_addr().0..region.start_addr().0 + region.len()
}

/// Backs a range that will be used in full with huge pages, which take far fewer faults.
pub fn expect_dense_use(memory: &Memory, range: Range<u64>) {
    advise(memory, range, Advice::Dense);
}

/// Asks for huge pages for a range of a snapshot that is read at random and never written. A disk filesystem
/// uses them by itself if it can, but an in-memory one must be asked. Returns whether the range has them.
pub fn expect_scattered_reads(memory: &Memory, range: Range<u64>) -> bool {
    advise(memory, range, Advice::Scattered)
}

#[expect(unsafe_code, reason = "madvise")]
fn advise(memory: &Memory, range: Range<u64>, advice: Advice) -> bool {
    let len = range.end.saturating_sub(range.start) as usize;
    let Ok(slice) = memory.get_slice(GuestAddress(range.start), len) else { return false };
    // SAFETY: the range is mapped, and none of the advice given in this folder changes its contents.
    unsafe { base::os::memory::advise(slice.ptr_guard_mut().as_ptr(), slice.len(), advice) }
}
