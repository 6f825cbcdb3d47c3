//! The guest's RAM, on the host.

pub mod layers;
pub mod working_set;

use std::io;
use std::ops::Range;

use base::os::memory::Advice;
use devices::Memory;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};

use crate::Error;
use crate::error::During;

const HUGE_PAGE: u64 = 2 << 20;

/// How much of the start of each region has small pages.
const SMALL_PAGES_LEN: u64 = 48 << 20;

/// The host's page size, which on arm64 may be larger than the guest's.
fn page_len() -> u64 {
    rustix::param::page_size() as u64
}

/// Reserves RAM for each guest address and length. The host commits a page only when it is first touched.
pub fn allocate(ranges: impl IntoIterator<Item = (u64, u64)>) -> Result<Memory, Error> {
    let regions =
        ranges.into_iter().map(|(start, len)| reserve(start, len as usize)).collect::<io::Result<_>>();
    let memory = regions.and_then(|regions| Memory::from_regions(regions).map_err(io::Error::other));
    let memory = memory.during("reserve the guest's memory")?;
    for region in memory.iter() {
        // Linux hands out each region's pages from the bottom up. A guest that does little touches a few of the first
        // ones, and a huge page would cost the host 2 MiB for each. One that gets further is using them all.
        let Range { start, end } = span(region);
        let boundary = end.min(start + SMALL_PAGES_LEN);
        advise(&memory, start..boundary, Advice::Sparse);
        advise(&memory, boundary..end, Advice::Dense);
    }
    Ok(memory)
}

/// The host can give the guest a huge page only if that is aligned for both. Since 6.7, Linux aligns a large mapping
/// by itself. Before, it takes the highest gap that fits, so an aligned gap is made for it.
#[expect(unsafe_code, reason = "mmap")]
fn reserve(start: u64, len: usize) -> io::Result<GuestRegionMmap> {
    let map = || GuestRegionMmap::from_range(GuestAddress(start), len, None).map_err(io::Error::other);
    let first = map()?;
    if first.as_ptr().align_offset(HUGE_PAGE as usize) == 0 {
        return Ok(first);
    }
    drop(first);

    let outer_len = len + 2 * HUGE_PAGE as usize;
    // SAFETY: this maps new memory, and unmaps each part of it once. Nothing refers to any of it.
    unsafe {
        let outer = mmap_anonymous(std::ptr::null_mut(), outer_len, ProtFlags::empty(), MapFlags::PRIVATE)?;
        let below = HUGE_PAGE as usize - outer.addr() % HUGE_PAGE as usize;
        munmap(outer.byte_add(below), len)?;
        let region = map();
        munmap(outer, below)?;
        munmap(outer.byte_add(below + len), outer_len - below - len)?;
        region
    }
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn memory_of_any_size_is_aligned_for_huge_pages() {
        // Linux never aligns these by itself. Another test's thread may take the gap now and then.
        let is_aligned = |mib: &u64| {
            let memory = allocate([(0, (1001 + 2 * mib) << 20)]).unwrap();
            memory.iter().all(|region| region.as_ptr().align_offset(HUGE_PAGE as usize) == 0)
        };
        assert!((0..20).filter(is_aligned).count() > 15);
    }
}
