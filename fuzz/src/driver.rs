//! What every virtio device must put up with: requests cut up anyhow, and a driver that lies.

use std::ops::Range;

use arbitrary::Arbitrary;
use devices::mock::{Descriptor, MEMORY_LEN, MockDriver};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use zerocopy::IntoBytes;

use crate::input::Number;

/// What a reply's buffers hold until the device writes to them.
pub const UNTOUCHED: u8 = 0xa5;

const TABLE: u64 = 31 << 20;
const ARENA: u64 = 32 << 20;

/// The features that a driver declines.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub struct Declined(u32);

impl Declined {
    /// Resets the device and starts it with the rest.
    pub fn start(self, driver: &mut MockDriver) {
        driver.start(!u64::from(self.0) | 1 << VIRTIO_F_VERSION_1);
    }

    /// Whether the feature with this bit number is among them.
    pub fn has(self, bit: u32) -> bool {
        self.0 & 1 << bit != 0
    }
}

/// A lawful way to spread a request over guest memory.
#[derive(Debug, Default, Arbitrary)]
pub struct Scatter {
    is_indirect: bool,
    /// For each half of the request, the length of each buffer but the last, and the gap before it.
    cuts: [Vec<(u16, u8)>; 2],
}

impl Scatter {
    /// Sends a request, and returns the address and contents of each of its reply's buffers. Panics
    /// if the device refuses it, or writes next to those.
    pub fn send(
        &self,
        driver: &mut MockDriver,
        queue: usize,
        input: &[u8],
        reply_len: usize,
    ) -> Vec<(u64, Vec<u8>)> {
        let mut arena = Vec::new();
        let readable = lay_out(&mut arena, input, &self.cuts[0]);
        let writable = lay_out(&mut arena, &vec![UNTOUCHED; reply_len], &self.cuts[1]);
        arena.extend([UNTOUCHED; 4096]);
        driver.write_memory(ARENA, &arena);

        let buffers = readable.iter().map(|buffer| (buffer, 0));
        let buffers = buffers.chain(writable.iter().map(|buffer| (buffer, VRING_DESC_F_WRITE)));
        let mut chain = Vec::from_iter(buffers.zip(1..).map(|((buffer, flags), next)| Descriptor {
            address: ARENA + buffer.start as u64,
            len: buffer.len() as u32,
            flags: (flags | VRING_DESC_F_NEXT) as u16,
            next,
        }));
        chain.last_mut().unwrap().flags &= !VRING_DESC_F_NEXT as u16;
        if self.is_indirect {
            driver.write_memory(TABLE, chain.as_bytes());
            let (len, flags) = (chain.as_bytes().len() as u32, VRING_DESC_F_INDIRECT as u16);
            chain = vec![Descriptor { address: TABLE, len, flags, next: 0 }];
        }
        driver.write_descriptors(queue, 0, &chain);
        driver.publish(queue, 0);
        driver.run().unwrap();
        assert!(!driver.needs_reset(), "a lawful request was refused");

        let mut after = driver.read_memory(ARENA, arena.len());
        let reply = Vec::from_iter(writable.into_iter().map(|buffer| {
            let written = (ARENA + buffer.start as u64, after[buffer.clone()].to_vec());
            after[buffer].fill(UNTOUCHED);
            written
        }));
        assert!(after == arena, "the device wrote outside the reply");
        reply
    }

    /// As [`send`](Self::send), with the reply in one piece.
    pub fn request(&self, driver: &mut MockDriver, queue: usize, input: &[u8], reply_len: usize) -> Vec<u8> {
        let buffers = self.send(driver, queue, input, reply_len);
        Vec::from_iter(buffers.into_iter().map(|(_, bytes)| bytes)).concat()
    }
}

fn lay_out(arena: &mut Vec<u8>, mut bytes: &[u8], cuts: &[(u16, u8)]) -> Vec<Range<usize>> {
    let cuts = cuts.iter().take(100).map(|&(len, gap)| (usize::from(len), usize::from(gap)));
    Vec::from_iter(cuts.chain([(usize::MAX, 0)]).map(|(len, gap)| {
        let buffer = bytes.split_off(..len.min(bytes.len())).unwrap();
        arena.resize(arena.len() + gap, UNTOUCHED);
        arena.extend(buffer);
        arena.len() - buffer.len()..arena.len()
    }))
}

#[derive(Debug, Clone, Copy, Arbitrary)]
enum Place {
    /// Where the last [`Scatter`] left a well-formed request.
    Arena(u8),
    Table(u8),
    /// Near the start of one of the pages that hold the rings.
    Rings(u8, u8),
    BeforeEnd(u8),
    Anywhere(Number),
}

impl Place {
    fn address(self) -> u64 {
        match self {
            Self::Arena(offset) => ARENA + u64::from(offset),
            Self::Table(index) => TABLE + 16 * u64::from(index),
            Self::Rings(page, offset) => 4096 * u64::from(page % 16) + u64::from(offset),
            Self::BeforeEnd(offset) => MEMORY_LEN - u64::from(offset),
            Self::Anywhere(address) => address.get(),
        }
    }
}

#[derive(Debug, Arbitrary)]
struct Link {
    place: Place,
    len: Number,
    flags: u8,
    /// How many entries it skips.
    skip: i8,
}

fn table(links: &[Link]) -> Vec<Descriptor> {
    Vec::from_iter(links.iter().zip(1..=256u16).map(|(link, next)| Descriptor {
        address: link.place.address(),
        len: link.len.word(),
        flags: link.flags.into(),
        next: next.wrapping_add_signed(link.skip.into()),
    }))
}

#[derive(Debug, Arbitrary)]
enum Trick {
    Chain { queue: u8, links: Vec<Link> },
    IndirectTable(Vec<Link>),
    Publish { queue: u8, head: Number },
    Poke(Place, Vec<u8>),
    Register(u8, Number),
}

/// The deeds of a driver that keeps to no rule.
#[derive(Debug, Arbitrary)]
pub struct Mischief(Vec<Trick>);

impl Mischief {
    /// Plays them on a device with so many queues, and then resets it. Every turn must end, and none
    /// may stop the machine.
    pub fn play(&self, driver: &mut MockDriver, queues: usize) {
        for trick in self.0.iter().take(32) {
            match trick {
                Trick::Chain { queue, links } => {
                    driver.write_descriptors(usize::from(*queue) % queues, 0, &table(links));
                    driver.publish(usize::from(*queue) % queues, 0);
                }
                Trick::IndirectTable(links) => driver.write_memory(TABLE, table(links).as_bytes()),
                Trick::Publish { queue, head } => {
                    driver.publish(usize::from(*queue) % queues, head.get() as u16);
                }
                Trick::Poke(place, bytes) => {
                    driver.write_memory(place.address().min(MEMORY_LEN - 1 - bytes.len() as u64), bytes);
                }
                Trick::Register(word, value) => driver.write_register(4 * u32::from(*word), value.word()),
            }
            driver.step().unwrap();
        }
        driver.start(u64::MAX);
        driver.run().unwrap();
        assert!(!driver.needs_reset(), "a reset did not bring the device back");
    }
}
