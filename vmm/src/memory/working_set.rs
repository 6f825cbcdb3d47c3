//! The pages that a restored guest is expected to touch. Mapping them ahead saves an exit and a fault for each.
//!
//! They are found by restoring the snapshot once and letting it run. They are only a hint: a wrong list costs time,
//! and changes nothing that the guest sees.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;

use base::os::PageUse;
use base::os::memory::{Advice, used_pages};
use devices::Memory;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::layers::{Extents, merge_extents};
use super::{advise, page_len};

/// Whatever a guest has done, no more runs than this are mapped ahead, and no more bytes of each kind.
const MAX_RUNS: usize = 4096;
const MAX_READ: u64 = 32 << 20;
const MAX_WRITTEN: u64 = 8 << 20;

/// Each page that is watched is a mapping of its own, and Linux allows a process 65,530.
const MAX_WATCHED_PAGES: usize = 32_768;

/// In a file, each run is its start and its end. The start has this bit if the run is written.
const WRITTEN: u64 = 1;

/// Runs of guest addresses.
#[derive(Debug, Default, PartialEq)]
pub struct WorkingSet {
    read: Extents,
    written: Extents,
}

impl WorkingSet {
    /// What has been touched since `memory` was restored and [watched](watch).
    pub fn of(memory: &Memory) -> io::Result<Self> {
        let mut pages = Self::default();
        for region in memory.iter() {
            used_pages(region.as_ptr() as u64, region.len(), |offset, usage| {
                let page = region.start_addr().0 + offset;
                let list = if usage == PageUse::Written { &mut pages.written } else { &mut pages.read };
                list.push((page, page + page_len()));
            })?;
        }
        let [read, written] = [pages.read, pages.written].map(|pages| merge_extents(pages.into_iter(), 0));
        Ok(Self { read, written })
    }

    pub fn write_to(&self, mut file: &File) -> io::Result<()> {
        let written = self.written.iter().map(|(start, end)| [start | WRITTEN, *end]);
        let runs = written.chain(self.read.iter().map(|(start, end)| [*start, *end]));
        file.write_all(&Vec::from_iter(runs.take(MAX_RUNS).flatten().flat_map(u64::to_le_bytes)))
    }

    /// Leaves out any run that is past a limit, or is not whole pages.
    pub fn read_from(file: &File) -> io::Result<Self> {
        let mut bytes = Vec::with_capacity(MAX_RUNS * 16);
        file.take(bytes.capacity() as u64).read_to_end(&mut bytes)?;

        let mut set = Self::default();
        let (mut read_left, mut written_left) = (MAX_READ, MAX_WRITTEN);
        for run in bytes.as_chunks::<8>().0.as_chunks::<2>().0 {
            let [first, end] = run.map(u64::from_le_bytes);
            let start = first & !WRITTEN;
            let (list, left) = match first & WRITTEN {
                0 => (&mut set.read, &mut read_left),
                _ => (&mut set.written, &mut written_left),
            };
            if start < end && end - start <= *left && (start | end).is_multiple_of(page_len()) {
                *left -= end - start;
                list.push((start, end));
            }
        }
        Ok(set)
    }

    /// Gives this process its own copy of each page that the guest will write.
    pub fn copy_written(&self, memory: &Memory) {
        for (start, end) in &self.written {
            // Linux has this since 5.14.
            if !advise(memory, *start..*end, Advice::WrittenSoon) {
                return;
            }
        }
    }

    /// Every run, in order.
    pub fn runs(&self) -> Extents {
        let mut runs = [&self.read[..], &self.written].concat();
        runs.sort_unstable();
        merge_extents(runs.into_iter(), 0)
    }
}

/// Makes a fault in `layers` map one page, where Linux would map its neighbours too. `skipped` is left as it is.
pub fn watch(memory: &Memory, layers: &[Extents], skipped: Range<u64>) {
    let pages =
        layers.iter().rev().flatten().flat_map(|(start, end)| (*start..*end).step_by(page_len() as usize));
    let watched = pages.filter(|page| !skipped.contains(page)).take(MAX_WATCHED_PAGES);
    for page in watched.filter(|page| (page / page_len()).is_multiple_of(2)) {
        advise(memory, page..page + page_len(), Advice::Separate);
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::io::Seek;

    use vm_memory::{Bytes, GuestAddress};

    use super::super::{allocate, layers};
    use super::*;

    const PAGE: u64 = 4096;

    fn through_a_file(set: &WorkingSet) -> WorkingSet {
        let mut file = tempfile::tempfile().unwrap();
        set.write_to(&file).and_then(|()| file.rewind()).unwrap();
        WorkingSet::read_from(&file).unwrap()
    }

    #[test]
    fn exactly_the_touched_pages_are_found_and_copying_them_changes_nothing() {
        let (mut file, extents) = (tempfile::tempfile().unwrap(), vec![(0, 64 * PAGE)]);
        file.write_all(&[7; 64 * PAGE as usize]).unwrap();
        let restore = || {
            let memory = allocate([(0, 1 << 20)]).unwrap();
            layers::map(&memory, &file, &extents).map(|()| memory).unwrap()
        };
        let memory = restore();
        watch(&memory, std::slice::from_ref(&extents), 0..0);
        for page in [3, 4, 20] {
            std::hint::black_box(memory.read_obj::<u8>(GuestAddress(page * PAGE)).unwrap());
        }
        [5, 100].into_iter().for_each(|page| memory.write_obj(1u8, GuestAddress(page * PAGE)).unwrap());

        let set = through_a_file(&WorkingSet::of(&memory).unwrap());
        let in_pages =
            |runs: Extents| Vec::from_iter(runs.iter().map(|(start, end)| start / PAGE..end / PAGE));
        assert_eq!(in_pages(set.runs()), [3..6, 20..21, 100..101]);

        let memory = restore();
        set.copy_written(&memory);
        assert_eq!(in_pages(WorkingSet::of(&memory).unwrap().written), [5..6, 100..101]);
        assert_eq!(memory.read_obj::<u8>(GuestAddress(5 * PAGE)).unwrap(), 7);
    }

    #[test]
    fn a_list_cannot_ask_for_more_than_the_limits() {
        let written = vec![(0, MAX_WRITTEN + PAGE), (0, MAX_WRITTEN), (MAX_WRITTEN, MAX_WRITTEN + PAGE)];
        let set = through_a_file(&WorkingSet { read: vec![(PAGE, 0), (2, PAGE), (0, u64::MAX)], written });
        assert_eq!(set, WorkingSet { read: Vec::new(), written: vec![(0, MAX_WRITTEN)] });
    }
}
