//! A guest driver for tests: real rings, real registers, and no VM.
//!
//! ```
//! use microagent_devices::{entropy::Entropy, mock::MockDriver};
//!
//! let mut driver = MockDriver::new(Entropy::default());
//! assert_eq!(driver.request(0, &[], 16).len(), 16);
//! ```

#![expect(
    clippy::cast_possible_truncation,
    clippy::indexing_slicing,
    clippy::unwrap_used,
    reason = "a test that misuses the mock should panic"
)]

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{Immutable, IntoBytes};

use crate::virtio::mmio::Transport;
use crate::virtio::{Engine, EventLoop};
use crate::{Device, Memory, Registers, Tracer};

/// The size of the mock guest's memory, which starts at address 0.
pub const MEMORY_LEN: u64 = 64 << 20;

/// The number of descriptors in each queue.
pub const QUEUE_SIZE: u16 = 256;

/// Rings lie below this address, and buffers above it.
const BUFFERS: u64 = 1 << 20;

/// An entry of a descriptor table, for tests that build their own chains.
#[derive(Debug, Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Descriptor {
    /// The buffer's guest address.
    pub address: u64,
    /// The buffer's length.
    pub len: u32,
    /// `VRING_DESC_F_*` bits.
    pub flags: u16,
    /// The index of the next descriptor.
    pub next: u16,
}

#[derive(Default)]
struct Ring {
    descriptors: u64,
    available: u64,
    used: u64,
    submitted: u16,
    collected: u16,
    /// The reply buffer of each chain, by its head.
    replies: HashMap<u32, u64>,
}

/// Drives one device as a guest's kernel would, on the calling thread.
pub struct MockDriver {
    engine: Arc<Engine>,
    transport: Transport,
    memory: Memory,
    events: EventLoop,
    interrupts: Arc<AtomicUsize>,
    rings: Vec<Ring>,
    next_buffer: u64,
}

impl MockDriver {
    /// Starts `device` with every feature it offers.
    pub fn new(device: impl Device + 'static) -> Self {
        let mut driver = Self::unstarted(device);
        driver.start(u64::MAX);
        driver
    }

    /// Attaches `device` but leaves its registers untouched.
    pub fn unstarted(device: impl Device + 'static) -> Self {
        let memory = Memory::from_ranges(&[(GuestAddress(0), MEMORY_LEN as usize)]).unwrap();
        Self::in_memory(device, memory)
    }

    /// Saves the device, and restores it into the new `device`, as a snapshot does.
    pub fn moved_to(self, device: impl Device + 'static) -> io::Result<Self> {
        self.engine.set_paused(true);
        let restored = Self::in_memory(device, self.memory);
        restored.transport.restore(self.transport.save())?;
        Ok(Self { rings: self.rings, next_buffer: self.next_buffer, ..restored })
    }

    fn in_memory(device: impl Device + 'static, memory: Memory) -> Self {
        let engine = Arc::new(Engine::new(Box::new(device), &Tracer::default()).unwrap());
        let interrupts = Arc::new(AtomicUsize::new(0));
        let counter = interrupts.clone();
        let raise = move || _ = counter.fetch_add(1, Ordering::Relaxed);
        let transport = Transport::new(engine.clone(), memory.clone(), raise);
        let events = EventLoop::new(engine.clone()).unwrap();
        Self { engine, transport, memory, events, interrupts, rings: Vec::new(), next_buffer: BUFFERS }
    }

    /// Resets the device and starts it again, accepting those of its features that are in `features`.
    pub fn start(&mut self, features: u64) {
        let features = features & self.engine.description().features;
        self.write_register(VIRTIO_MMIO_STATUS, 0);
        self.add_status(VIRTIO_CONFIG_S_ACKNOWLEDGE);
        self.add_status(VIRTIO_CONFIG_S_DRIVER);
        for page in 0..2 {
            self.write_register(VIRTIO_MMIO_DRIVER_FEATURES_SEL, page);
            self.write_register(VIRTIO_MMIO_DRIVER_FEATURES, (features >> (32 * page)) as u32);
        }
        self.add_status(VIRTIO_CONFIG_S_FEATURES_OK);
        self.rings = (0..self.engine.description().queues).map(|queue| self.set_up_queue(queue)).collect();
        self.add_status(VIRTIO_CONFIG_S_DRIVER_OK);
    }

    fn add_status(&self, bit: u32) {
        self.write_register(VIRTIO_MMIO_STATUS, self.read_register(VIRTIO_MMIO_STATUS) | bit);
    }

    fn set_up_queue(&self, queue: usize) -> Ring {
        let base = (queue as u64 + 1) * 0x4000;
        let ring =
            Ring { descriptors: base, available: base + 0x1000, used: base + 0x2000, ..Ring::default() };
        self.write_memory(base, &[0; 0x4000]);
        self.write_register(VIRTIO_MMIO_QUEUE_SEL, queue as u32);
        self.write_register(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
        self.write_register(VIRTIO_MMIO_QUEUE_DESC_LOW, ring.descriptors as u32);
        self.write_register(VIRTIO_MMIO_QUEUE_AVAIL_LOW, ring.available as u32);
        self.write_register(VIRTIO_MMIO_QUEUE_USED_LOW, ring.used as u32);
        self.write_register(VIRTIO_MMIO_QUEUE_READY, 1);
        ring
    }

    /// Sends one request and returns what the device wrote. Panics if it is not completed.
    pub fn request(&mut self, queue: usize, input: &[u8], reply_len: u32) -> Vec<u8> {
        self.submit(queue, input, reply_len);
        self.run().unwrap();
        self.collect(queue).expect("the device did not complete the request")
    }

    /// Queues a request. A queue holds half of [`QUEUE_SIZE`] such requests at once.
    pub fn submit(&mut self, queue: usize, input: &[u8], reply_len: u32) {
        let input_at = self.allocate(input.len() as u64);
        let reply_at = self.allocate(reply_len.into());
        self.write_memory(input_at, input);
        let head = self.rings[queue].submitted % (QUEUE_SIZE / 2) * 2;
        let chain = [
            Descriptor {
                address: input_at,
                len: input.len() as u32,
                flags: VRING_DESC_F_NEXT as u16,
                next: head + 1,
            },
            Descriptor { address: reply_at, len: reply_len, flags: VRING_DESC_F_WRITE as u16, next: 0 },
        ];
        self.rings[queue].replies.insert(head.into(), reply_at);
        self.write_descriptors(queue, head, &chain);
        self.publish(queue, head);
    }

    fn allocate(&mut self, len: u64) -> u64 {
        let address = if self.next_buffer + len > MEMORY_LEN { BUFFERS } else { self.next_buffer };
        self.next_buffer = address + len;
        address
    }

    /// Overwrites a queue's descriptor table from index `first`.
    pub fn write_descriptors(&self, queue: usize, first: u16, descriptors: &[Descriptor]) {
        self.write_memory(self.rings[queue].descriptors + u64::from(first) * 16, descriptors.as_bytes());
    }

    /// Makes the chain at `head` available, and notifies the device.
    pub fn publish(&mut self, queue: usize, head: u16) {
        let ring = &mut self.rings[queue];
        let available = ring.available;
        let slot = u64::from(ring.submitted % QUEUE_SIZE);
        ring.submitted = ring.submitted.wrapping_add(1);
        self.write_memory(available + 4 + slot * 2, head.as_bytes());
        self.write_memory(available + 2, self.rings[queue].submitted.as_bytes());
        self.write_register(VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32);
    }

    /// Lets the device work until it has nothing left to do. An error is a [`Fault::Host`](crate::Fault).
    pub fn run(&mut self) -> io::Result<()> {
        for _ in 0..100_000 {
            if self.step()? {
                continue;
            }
            self.engine.finish_requests();
            if !self.step()? {
                return Ok(());
            }
        }
        panic!("the device keeps waking itself")
    }

    /// Delivers one event to the device, if any is waiting.
    pub fn step(&mut self) -> io::Result<bool> {
        self.events.step(false)
    }

    /// What the device wrote for the next completed [`submit`](Self::submit), if there is one.
    pub fn collect(&mut self, queue: usize) -> Option<Vec<u8>> {
        let ring = &mut self.rings[queue];
        if self.memory.read_obj::<u16>(GuestAddress(ring.used + 2)).unwrap() == ring.collected {
            return None;
        }

        let entry = GuestAddress(ring.used + 4 + u64::from(ring.collected % QUEUE_SIZE) * 8);
        let [head, len]: [u32; 2] = self.memory.read_obj(entry).unwrap();
        ring.collected = ring.collected.wrapping_add(1);

        let used_event = GuestAddress(ring.available + 4 + u64::from(QUEUE_SIZE) * 2);
        self.memory.write_obj(ring.collected, used_event).unwrap();

        let reply = ring.replies[&head];
        Some(self.read_memory(reply, len as usize))
    }

    /// Whether the device has stopped because of something the driver did.
    pub fn needs_reset(&self) -> bool {
        self.read_register(VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET != 0
    }

    /// How many interrupts the device has raised.
    pub fn interrupts(&self) -> usize {
        self.interrupts.load(Ordering::Relaxed)
    }

    /// Reads a 32-bit register. The configuration space starts at offset 0x100.
    pub fn read_register(&self, offset: u32) -> u32 {
        let mut word = [0; 4];
        self.transport.read(offset.into(), &mut word);
        u32::from_le_bytes(word)
    }

    /// Writes a 32-bit register.
    pub fn write_register(&self, offset: u32, value: u32) {
        self.transport.write(offset.into(), &value.to_le_bytes());
    }

    /// Reads the guest's memory.
    pub fn read_memory(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// Writes the guest's memory.
    pub fn write_memory(&self, address: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }
}
