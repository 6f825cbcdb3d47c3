//! A disk reads as it was written, while qcow2 layers are stacked on its raw file and merged.

#![no_main]

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use arbitrary::Arbitrary;
use devices::block::{Access, Block};
use devices::disk::{Backing, Disk, Layer};
use devices::mock::MockDriver;
use microagent_fuzz::driver::{Declined, Mischief, Scatter, UNTOUCHED};
use microagent_fuzz::input::{Number, stream};
use microagent_fuzz::memory_file;
use virtio_bindings::virtio_blk::*;
use zerocopy::IntoBytes;

const SECTOR: usize = 512;

#[derive(Debug, Arbitrary)]
enum Step {
    Read(Number, u8, Scatter),
    Write(Number, u8, Scatter),
    Discard(Number, u8, Scatter),
    /// A request with no sectors of data: its type, its sector, its input and the room for its reply.
    Other(Number, Number, Vec<u8>, u8),
    /// Adds a layer that takes the place of so many others, and is longer by so many sectors.
    Layer {
        merged: u8,
        added: u8,
    },
}

#[derive(Debug, Arbitrary)]
struct Input {
    sectors: Number,
    access: u8,
    declined: Declined,
    steps: Vec<Step>,
    /// Something that another program writes to the top layer at the end.
    damage: Option<(u8, u8, Vec<u8>)>,
    mischief: Mischief,
}

struct Files {
    base: File,
    /// Each with the length of its disk.
    layers: Vec<(File, u64)>,
    access: Access,
}

fn open((file, len): &(File, u64)) -> Layer {
    Layer::open(file.try_clone().unwrap(), *len).unwrap()
}

impl Files {
    fn open(&self) -> (Disk, Block) {
        let disk = Disk::new(self.base.try_clone().unwrap(), self.layers.iter().map(open).collect()).unwrap();
        (disk.clone(), Block::new(disk, "fuzz", self.access).unwrap())
    }

    fn replace_top(&mut self, count: usize, len: u64) {
        let merged = self.layers.split_off(self.layers.len().saturating_sub(count));
        let mut top = Layer::create(memory_file(0), len, Backing::Raw("base")).unwrap();
        top.absorb(merged.iter().map(open).collect()).unwrap();
        self.layers.push((top.into_file(), len));
    }
}

struct Guest {
    driver: MockDriver,
    /// What each sector holds. Version 0 is all zeros.
    versions: Vec<u8>,
    is_writable: bool,
}

fn contents(versions: &[u8]) -> Vec<u8> {
    let sector =
        |version: &u8| if *version == 0 { vec![0; SECTOR] } else { stream((*version).into(), SECTOR) };
    Vec::from_iter(versions.iter().map(sector)).concat()
}

impl Guest {
    /// Returns the reply's data if the status is good.
    fn ask(&mut self, kind: u32, sector: u64, data: &[u8], room: usize, how: &Scatter) -> Option<Vec<u8>> {
        let input = [[kind.into(), sector].as_bytes(), data].concat();
        let mut reply = how.request(&mut self.driver, 0, &input, room + 1);
        let status = reply.pop().unwrap();
        assert_ne!(status, UNTOUCHED, "the request has no status");
        (u32::from(status) == VIRTIO_BLK_S_OK).then_some(reply)
    }

    fn sectors(&mut self, first: u64, count: u8) -> Option<&mut [u8]> {
        self.versions.get_mut(first as usize..)?.get_mut(..count.into())
    }

    fn read(&mut self, first: u64, count: u8, how: &Scatter) {
        let read = self.ask(VIRTIO_BLK_T_IN, first, &[], usize::from(count) * SECTOR, how);
        assert!(read == self.sectors(first, count).map(|sectors| contents(sectors)));
    }

    fn write(&mut self, first: u64, count: u8, how: &Scatter, version: u8) {
        let versions = Vec::from_iter((0..count).map(|index| version.wrapping_add(index)));
        let is_done = self.ask(VIRTIO_BLK_T_OUT, first, &contents(&versions), 0, how).is_some();
        assert_eq!(is_done, self.is_writable && self.sectors(first, count).is_some());
        if is_done {
            self.sectors(first, count).unwrap().copy_from_slice(&versions);
        }
    }

    /// Each sector either stays as it was, or becomes zeros.
    fn discard(&mut self, first: u64, count: u8, how: &Scatter) {
        if self.ask(VIRTIO_BLK_T_DISCARD, 0, [first, count.into()].as_bytes(), 0, how).is_some() {
            assert!(self.is_writable);
            let read = self.ask(VIRTIO_BLK_T_IN, first, &[], usize::from(count) * SECTOR, how).unwrap();
            let sectors = self.sectors(first, count).unwrap().iter_mut().zip(read.chunks(SECTOR));
            sectors.filter(|(_, read)| *read == [0; SECTOR]).for_each(|(version, _)| *version = 0);
        }
        self.read(first, count, how);
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    // A layer has a table for each 4,096 sectors.
    let versions = vec![0; input.sectors.up_to(10_000)];
    let access = [Access::Durable, Access::Throwaway, Access::ReadOnly][usize::from(input.access % 3)];
    let mut files = Files { base: memory_file((versions.len() * SECTOR) as u64), layers: Vec::new(), access };
    let (mut disk, device) = files.open();
    let mut guest =
        Guest { driver: MockDriver::unstarted(device), versions, is_writable: access != Access::ReadOnly };
    input.declined.start(&mut guest.driver);

    let plain = Scatter::default();
    for (step, number) in input.steps.iter().zip(1..=32) {
        match *step {
            Step::Read(first, count, ref how) => guest.read(first.get(), count, how),
            Step::Write(first, count, ref how) => guest.write(first.get(), count, how, number * 7),
            Step::Discard(first, count, ref how) => guest.discard(first.get(), count, how),
            Step::Other(kind, sector, ref data, room) => {
                guest.ask(kind.word(), sector.get(), &data[..data.len().min(15)], room.into(), &plain);
            }
            Step::Layer { merged, added } => {
                disk.flush().unwrap();
                guest.versions.extend(vec![0; added.into()]);
                files.replace_top(usize::from(merged % 4), (guest.versions.len() * SECTOR) as u64);
                let (reopened, device) = files.open();
                (disk, guest.driver) = (reopened, guest.driver.moved_to(device).unwrap());
            }
        }
    }
    for step in input.steps.iter().take(32) {
        if let Step::Write(first, count, _) = step {
            guest.read(first.get().saturating_sub(8), count.saturating_add(16), &plain);
        }
    }

    if let (Some((cluster, offset, bytes)), Some((top, _))) = (&input.damage, files.layers.last()) {
        top.write_all_at(bytes, 4096 * u64::from(cluster % 8) + u64::from(*offset)).unwrap();
        guest.driver = guest.driver.moved_to(files.open().1).unwrap();
        guest.ask(VIRTIO_BLK_T_IN, 0, &[], SECTOR, &plain);
    }
    input.mischief.play(&mut guest.driver, 1);
    assert!(guest.ask(VIRTIO_BLK_T_GET_ID, 0, &[], 20, &plain).unwrap().starts_with(b"fuzz\0"));
    assert!(guest.is_writable || files.base.metadata().unwrap().blocks() == 0, "a read-only disk changed");
});
