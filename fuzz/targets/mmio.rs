//! The transport keeps to the order of initialisation, and can restore any state that a driver leaves it in.

#![no_main]

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arbitrary::Arbitrary;
use devices::mock::Descriptor;
use devices::virtio::mmio::Transport;
use devices::virtio::{Engine, Watcher};
use devices::{Context, Description, Device, Fault, Memory, Readiness, Registers, Token, Tracer};
use microagent_fuzz::input::Number;
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

const QUEUES: usize = 2;
const RUNNING: u32 = 0xf;

/// Where a queue usually has its descriptors, its available ring and its used ring.
const RINGS: [u64; 3] = [0, 0x100, 0x200];

/// Two regions that touch, and one past a hole.
const REGIONS: [(GuestAddress, usize); 3] =
    [(GuestAddress(0), 1 << 14), (GuestAddress(1 << 14), 1 << 14), (GuestAddress(1 << 32), 1 << 14)];

/// Copies each request to its reply, and counts its turns.
struct Echo(Arc<AtomicUsize>);

impl Device for Echo {
    fn describe(&self) -> Description {
        Description::new("echo", 99).queues(QUEUES).feature(0).feature(40).config(*b"config")
    }

    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        self.0.fetch_add(1, Relaxed);
        for queue in 0..QUEUES {
            while let Some(mut request) = context.take(queue)? {
                if let Ok(word) = request.input.get::<u32>() {
                    request.reply.put(&word)?;
                }
                context.complete(request)?;
            }
        }
        Ok(())
    }
}

struct Deaf;

impl Watcher for Deaf {
    fn watch(&mut self, _: BorrowedFd<'_>, _: Token) -> io::Result<()> {
        Ok(())
    }

    fn unwatch(&mut self, _: BorrowedFd<'_>) {}
}

#[derive(Debug, Arbitrary)]
enum Step {
    Store(u8, Number),
    OddRead(Number, u8),
    OddWrite(Number, Vec<u8>),
    /// Takes the device from a reset to FEATURES_OK, with these features or else all that it offers.
    Negotiate(Option<Number>),
    /// Describes a queue, with these in place of its usual size and addresses.
    Queue(bool, Option<Number>, [Option<Number>; 3]),
    Start,
    /// As those three, with nothing unusual.
    Boot,
    /// Makes a chain available in the usual rings. Each buffer has an address, a length and flags.
    Request(Vec<(Number, Number, u8)>),
    Poke(Number, Vec<u8>),
    Snapshot,
}

struct Slot {
    engine: Arc<Engine>,
    transport: Transport,
    turns: Arc<AtomicUsize>,
}

impl Slot {
    fn new(memory: &Memory) -> Self {
        let turns = Arc::default();
        let engine = Arc::new(Engine::new(Box::new(Echo(Arc::clone(&turns))), &Tracer::default()).unwrap());
        Self { transport: Transport::new(engine.clone(), memory.clone(), || {}), engine, turns }
    }

    fn load(&self, register: u32) -> u32 {
        let mut word = [0; 4];
        self.transport.read(register.into(), &mut word);
        u32::from_le_bytes(word)
    }

    fn store(&self, register: u32, value: u32) {
        self.write(register.into(), &value.to_le_bytes());
    }

    /// Short of a reset, the status gains at most its next bit.
    fn write(&self, offset: u64, bytes: &[u8]) {
        let before = self.load(VIRTIO_MMIO_STATUS) & RUNNING;
        self.transport.write(offset, bytes);
        let steps = [(0, 1), (1, 3), (3, 0xb), (0xb, RUNNING)];
        let after = self.load(VIRTIO_MMIO_STATUS) & RUNNING;
        assert!(after == 0 || after == before || steps.contains(&(before, after)));
    }

    fn negotiate(&self, features: Option<Number>) {
        let offered = self.engine.description().features;
        let features = features.map_or(offered, Number::get);
        [0, 1, 3].into_iter().for_each(|status| self.store(VIRTIO_MMIO_STATUS, status));
        for page in 0..2 {
            self.store(VIRTIO_MMIO_DRIVER_FEATURES_SEL, page);
            self.store(VIRTIO_MMIO_DRIVER_FEATURES, (features >> (32 * page)) as u32);
        }
        self.store(VIRTIO_MMIO_STATUS, 0xb);
        let is_acceptable = features & !offered == 0 && features & 1 << VIRTIO_F_VERSION_1 != 0;
        assert_eq!(self.load(VIRTIO_MMIO_STATUS) == 0xb, is_acceptable);
    }

    fn describe_queue(&self, index: u32, size: Option<Number>, addresses: [Option<Number>; 3]) {
        self.store(VIRTIO_MMIO_QUEUE_SEL, index);
        self.store(VIRTIO_MMIO_QUEUE_NUM, size.map_or(8, Number::word));
        let lows = [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW];
        for ((low, address), usual) in lows.into_iter().zip(addresses).zip(RINGS) {
            let address = address.map_or(usual, Number::get);
            self.store(low, address as u32);
            self.store(low + 4, (address >> 32) as u32);
        }
        self.store(VIRTIO_MMIO_QUEUE_READY, 1);
    }

    /// Only a running device is served.
    fn turn(&self) {
        let status = self.load(VIRTIO_MMIO_STATUS) & (RUNNING | VIRTIO_CONFIG_S_NEEDS_RESET);
        self.engine.turn(Token::MAX, Readiness::default(), &mut Deaf).unwrap();
        assert!(self.turns.swap(0, Relaxed) == 0 || status == RUNNING);
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let memory = Memory::from_ranges(&REGIONS).unwrap();
    let poke = |at: u64, bytes: &[u8]| _ = memory.write_slice(bytes, GuestAddress(at));
    let mut requests = 0u16;
    let mut slot = Slot::new(&memory);
    for step in steps.into_iter().take(48) {
        match step {
            Step::Store(word, value) => slot.store(4 * u32::from(word), value.word()),
            Step::OddRead(offset, len) => slot.transport.read(offset.get(), &mut vec![0; len.into()]),
            Step::OddWrite(offset, bytes) => slot.write(offset.get(), &bytes),
            Step::Negotiate(features) => slot.negotiate(features),
            Step::Queue(index, size, addresses) => slot.describe_queue(index.into(), size, addresses),
            Step::Start => slot.store(VIRTIO_MMIO_STATUS, RUNNING),
            Step::Boot => {
                slot.negotiate(None);
                slot.describe_queue(0, None, [None; 3]);
                slot.store(VIRTIO_MMIO_STATUS, RUNNING);
            }
            Step::Request(buffers) => {
                let chain = buffers.into_iter().zip(1..16).map(|((address, len, flags), next)| Descriptor {
                    address: address.get(),
                    len: len.word(),
                    flags: flags.into(),
                    next,
                });
                requests += 1;
                poke(RINGS[0], Vec::from_iter(chain).as_bytes());
                poke(RINGS[1] + 2, requests.as_bytes());
            }
            Step::Poke(at, bytes) => poke(at.get(), &bytes),
            Step::Snapshot => {
                let old = std::mem::replace(&mut slot, Slot::new(&memory));
                slot.transport.restore(old.transport.save()).unwrap();
                (0..0x110)
                    .step_by(4)
                    .for_each(|register| assert_eq!(slot.load(register), old.load(register)));
            }
        }
        slot.turn();
    }
});
