//! Saved memory. A layer is a file of the pages that differ from the layers under it. They are packed
//! together, except for alignment padding before each run that is long enough for a huge page.
//!
//! Layers are mapped privately, so a page that a vCPU or a device has written is no longer backed by its
//! file. No dirty-page logging is needed while the guest runs.

use std::fs::File;
use std::io::{self, IoSlice, Write};

use base::os::PageUse;
use devices::Memory;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{HUGE_PAGE, page_len};

/// Each extent is a mapping to make at every restore, so a layer with more merges some, gaps included.
const MAX_EXTENTS: usize = 1024;

/// Extents are always merged across gaps this small, since writing the gap costs less than one more mapping.
const SMALL_GAP: u64 = 8 << 10;

/// The same, for a layer that is restored far more often than it is saved.
const SHARED_LAYER_GAP: u64 = 128 << 10;

/// macOS refuses a write of twice this.
const MAX_WRITE: usize = 1 << 30;

/// The guest addresses at which each run of a layer's pages starts and ends, in order.
pub type Extents = Vec<(u64, u64)>;

/// Where a run goes in a file that is `len` long so far. A huge page must be aligned in both file and memory.
fn offset_of((start, end): (u64, u64), len: u64) -> u64 {
    let holds_huge_page =
        start.checked_next_multiple_of(HUGE_PAGE).is_some_and(|first| end.saturating_sub(first) >= HUGE_PAGE);
    if holds_huge_page { len + start.wrapping_sub(len) % HUGE_PAGE } else { len }
}

/// Maps `file` over `memory`, which no guest has used yet. Writes stay in this process.
#[expect(unsafe_code, reason = "mmap")]
pub fn map(memory: &Memory, file: &File, extents: &Extents) -> io::Result<()> {
    // A mapping takes whole pages, and the next save does a binary search of the extents.
    let edges = || extents.iter().flat_map(|(start, end)| [*start, *end]);
    if !edges().is_sorted() || edges().any(|edge| edge % page_len() != 0) {
        return Err(io::Error::other("its memory extents are out of order, or not page-aligned"));
    }

    let file_len = file.metadata()?.len();
    let mut offset = 0;
    for (start, end) in extents {
        let len = end - start;
        let place = memory.get_slice(GuestAddress(*start), len as usize).map_err(io::Error::other)?;
        offset = offset_of((*start, *end), offset);
        if offset + len > file_len {
            return Err(io::Error::other("a file of its memory is cut short"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: this replaces a part of guest memory, to which there is no reference.
        unsafe { mmap(place.ptr_guard_mut().as_ptr().cast(), place.len(), access, flags, file, offset) }?;
        offset += len;
    }
    Ok(())
}

/// Writes to `file` the pages of `memory` that differ from the layers `kept`. `memory` was restored from `kept`
/// and then `folded`, whose pages are merged into the new layer. No vCPU or device may be running.
pub fn save(
    memory: &Memory,
    kept: &[Extents],
    folded: &[Extents],
    is_shared: bool,
    mut file: &File,
) -> io::Result<Extents> {
    let mut all = Extents::new();
    let zeros = vec![0; HUGE_PAGE as usize];
    for region in memory.iter() {
        let start = region.start_addr().0;
        let mut pages = Vec::new();
        base::os::memory::used_pages(region.as_ptr() as u64, region.len(), |offset, usage| {
            pages.extend((usage == PageUse::Written).then_some(start + offset))
        })?;
        let folded_extents =
            folded.iter().flatten().filter(|(from, _)| region.to_region_addr(GuestAddress(*from)).is_some());
        pages.extend(folded_extents.flat_map(|(from, to)| (*from..*to).step_by(page_len() as usize)));
        pages.sort_unstable();
        let is_zero =
            |page| bytes(memory, (page, page + page_len())).is_ok_and(|page| zeros.starts_with(page));
        pages.retain(|page| !is_zero(*page) || kept.iter().any(|layer| covers(layer, *page)));

        let mut gap = if is_shared || kept.is_empty() { SHARED_LAYER_GAP } else { SMALL_GAP };
        let mut extents = merge_extents(pages.into_iter().map(|page| (page, page + page_len())), gap);
        while extents.len() > MAX_EXTENTS {
            gap *= 2;
            extents = merge_extents(extents.into_iter(), gap);
        }
        all.extend(extents);
    }

    let mut runs = Vec::new();
    let mut len = 0;
    for run in &all {
        let offset = offset_of(*run, len);
        if offset > len {
            runs.push(IoSlice::new(&zeros[..(offset - len) as usize]));
        }
        runs.extend(bytes(memory, *run)?.chunks(MAX_WRITE).map(IoSlice::new));
        len = offset + run.1 - run.0;
    }

    let mut left = &mut runs[..];
    while !left.is_empty() {
        let totals = left.iter().scan(0, |total, run| Some(std::mem::replace(total, *total + run.len())));
        let batch_len = totals.take_while(|before| *before < MAX_WRITE).count();
        let written = file.write_vectored(&left[..batch_len])?;
        IoSlice::advance_slices(&mut left, written);
    }
    Ok(all)
}

fn covers(extents: &Extents, page: u64) -> bool {
    extents.get(extents.partition_point(|(_, end)| *end <= page)).is_some_and(|(start, _)| *start <= page)
}

/// Joins neighbours that are at most `gap` apart.
pub(super) fn merge_extents(extents: impl Iterator<Item = (u64, u64)>, gap: u64) -> Extents {
    let mut merged = Extents::new();
    for (start, end) in extents {
        match merged.last_mut() {
            Some((_, last_end)) if start <= *last_end + gap => *last_end = end,
            _ => merged.push((start, end)),
        }
    }
    merged
}

#[expect(unsafe_code, reason = "a paused guest's memory is read in place")]
fn bytes(memory: &Memory, (start, end): (u64, u64)) -> io::Result<&[u8]> {
    let slice = memory.get_slice(GuestAddress(start), (end - start) as usize).map_err(io::Error::other)?;
    // SAFETY: the range is mapped for as long as `memory` lives, and nothing writes to it while it is saved.
    Ok(unsafe { std::slice::from_raw_parts(slice.ptr_guard().as_ptr(), slice.len()) })
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    const PAGE: u64 = 4096;

    #[test]
    fn each_generation_saves_only_what_it_changed_and_all_of_that() {
        let (mut model, mut layers, mut files) = (vec![0; 32 << 20], Vec::new(), Vec::<File>::new());
        // The last has too many runs for one layer, and folds in all but the first. Its long run needs a gap before it.
        for (pages, value, kept, saved) in [
            (vec![1, 2, 49], 1, 0, 3),
            (vec![2, 20], 0, 1, 1),
            (vec![49], 3, 2, 1),
            ((100..4100).step_by(2).collect(), 4, 1, 4001 + 98),
        ] {
            let memory = crate::memory::allocate(crate::arch::ram_ranges(32 << 20)).unwrap();
            files.iter().zip(&layers).for_each(|(file, extents)| map(&memory, file, extents).unwrap());
            assert!(bytes(&memory, (0, 32 << 20)).unwrap() == model);
            for page in pages {
                memory.write_slice(&[value; 4096], GuestAddress(page * PAGE)).unwrap();
                model[(page * PAGE) as usize..][..4096].fill(value);
            }
            let (file, folded) = (tempfile::tempfile().unwrap(), layers.split_off(kept));
            layers.push(save(&memory, &layers, &folded, false, &file).unwrap());
            assert_eq!(file.metadata().unwrap().len(), saved * PAGE);
            files.splice(kept.., [file]);
        }
        let memory = crate::memory::allocate(crate::arch::ram_ranges(32 << 20)).unwrap();
        files.iter().zip(&layers).for_each(|(file, extents)| map(&memory, file, extents).unwrap());
        assert!(bytes(&memory, (0, 32 << 20)).unwrap() == model);
        files[0].set_len(PAGE).unwrap();
        assert!(map(&memory, &files[0], &layers[0]).is_err());
    }

    #[test]
    fn extents_must_be_whole_pages_in_order() {
        let (memory, file) = (
            crate::memory::allocate(crate::arch::ram_ranges(1 << 20)).unwrap(),
            tempfile::tempfile().unwrap(),
        );
        file.set_len(8 * PAGE).unwrap();
        let (first, second) = ((0, PAGE), (PAGE, 2 * PAGE));
        assert!(map(&memory, &file, &vec![first, second]).is_ok());
        for extents in
            [vec![(0, PAGE + 1)], vec![second, first], vec![(0, 2 * PAGE), second], vec![(PAGE, 0)]]
        {
            assert!(map(&memory, &file, &extents).is_err(), "{extents:?}");
        }
    }
}
