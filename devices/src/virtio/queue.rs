//! A split virtqueue (virtio 1.2, section 2.7).
//!
//! virtio-queue walks the rings, but ignores some errors: a looping chain, for example,
//! simply ends. This wrapper turns each into a [`Fault`]. It writes the used ring itself, since a
//! driver must sometimes see several requests complete at once.

use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::buffer::{Ranges, Reader, Writer};
use crate::{Fault, Memory, Request};

/// The largest queue, and the longest chain. It is also the most that one `readv` takes.
const MAX_SIZE: u16 = 1024;

/// Where a driver has put a queue.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct QueueLayout {
    /// The number of descriptors.
    pub size: u32,
    /// The guest address of the descriptor table.
    pub descriptors: u64,
    /// The guest address of the available ring.
    pub available: u64,
    /// The guest address of the used ring.
    pub used: u64,
    /// The ring index of the next request.
    pub position: u16,
}

/// A queue in use. Its size and addresses cannot change.
#[derive(Debug)]
pub struct Queue {
    ring: virtio_queue::Queue,
    memory: Memory,
    /// How many more requests this turn may take. A driver can make a device's own replies refill
    /// the ring, so without a bound one turn could last for ever.
    budget: u16,
    /// The used ring's index when the driver was last considered for an interrupt.
    signalled: u16,
}

fn broken_ring<E>(_: E) -> Fault {
    Fault::Driver("a ring index that is out of range")
}

impl Queue {
    /// Checks that `layout` is aligned and lies entirely within `memory`.
    pub fn new(layout: QueueLayout, memory: &Memory, features: u64) -> Result<Self, Fault> {
        let build = || -> Option<virtio_queue::Queue> {
            let mut ring = virtio_queue::Queue::new(MAX_SIZE).ok()?;
            ring.try_set_size(layout.size.try_into().ok()?).ok()?;
            ring.try_set_desc_table_address(GuestAddress(layout.descriptors)).ok()?;
            ring.try_set_avail_ring_address(GuestAddress(layout.available)).ok()?;
            ring.try_set_used_ring_address(GuestAddress(layout.used)).ok()?;
            ring.set_event_idx(features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
            ring.set_next_avail(layout.position);
            ring.set_next_used(layout.position);
            ring.set_ready(true);
            ring.is_valid(memory).then_some(ring)
        };
        let ring = build().ok_or(Fault::Driver("a queue with a bad size or address"))?;
        Ok(Self { ring, memory: memory.clone(), budget: MAX_SIZE, signalled: layout.position })
    }

    /// The ring index of the next request.
    pub fn position(&self) -> u16 {
        self.ring.next_avail()
    }

    pub(super) fn pop(&mut self, queue: usize) -> Result<Option<Request>, Fault> {
        while self.budget > 0 {
            self.budget -= 1;
            if let Some(chain) = self.ring.iter(&self.memory).map_err(broken_ring)?.next() {
                return validate(chain, &self.memory, queue).map(Some);
            }
            // Ask to be notified, then look again in case a request came just before we asked.
            if !self.ring.enable_notification(&self.memory).map_err(broken_ring)? {
                break;
            }
        }
        Ok(None)
    }

    pub(super) fn unpop(&mut self) {
        self.ring.go_to_previous_position();
    }

    /// The driver does not see the entry until it is [published](Self::publish).
    pub(super) fn push_used(&mut self, head: u16, written: usize) -> Result<(), Fault> {
        let index = self.ring.next_used();
        let entry = self.ring.used_ring() + 4 + 8 * u64::from(index % self.ring.size());
        self.ring.set_next_used(index.wrapping_add(1));
        let fields = [head.into(), written.try_into().unwrap_or(u32::MAX)].map(u32::to_le);
        self.memory.write_obj(fields, GuestAddress(entry)).map_err(broken_ring)
    }

    pub(super) fn publish(&mut self) -> Result<(), Fault> {
        let index = GuestAddress(self.ring.used_ring() + 2);
        self.memory.store(self.ring.next_used().to_le(), index, Ordering::Release).map_err(broken_ring)
    }

    /// Whether this turn completed requests that the driver wants to be told of (section 2.7.7).
    pub(super) fn needs_signal(&mut self) -> Result<bool, Fault> {
        let now = self.ring.next_used();
        let completed = now.wrapping_sub(std::mem::replace(&mut self.signalled, now));
        if completed == 0 || !self.ring.event_idx_enabled() {
            return Ok(completed > 0);
        }
        fence(Ordering::SeqCst);
        let used_event = GuestAddress(self.ring.avail_ring() + 4 + 2 * u64::from(self.ring.size()));
        let wanted = u16::from_le(self.memory.load(used_event, Ordering::Relaxed).map_err(broken_ring)?);
        Ok(now.wrapping_sub(wanted).wrapping_sub(1) < completed)
    }

    /// Starts the next turn's budget, and says whether this turn ran out.
    pub(super) fn renew_budget(&mut self) -> bool {
        std::mem::replace(&mut self.budget, MAX_SIZE) == 0
    }
}

fn validate(chain: DescriptorChain<&Memory>, memory: &Memory, queue: usize) -> Result<Request, Fault> {
    let head = chain.head_index();
    let (mut input, mut reply) = (Ranges::new(memory), Ranges::new(memory));
    let (mut ended, mut in_reply) = (false, false);
    for descriptor in chain.take(MAX_SIZE.into()) {
        if in_reply && !descriptor.is_write_only() {
            return Err(Fault::Driver("a readable buffer after a writable one"));
        }
        in_reply = descriptor.is_write_only();
        let half = if in_reply { &mut reply } else { &mut input };
        half.push(descriptor.addr(), descriptor.len() as usize)?;
        ended = !descriptor.has_next();
    }
    if !ended {
        return Err(Fault::Driver("a descriptor chain that loops, is too long or leaves its table"));
    }

    let (input, reply) = (Reader(input), Writer(reply));
    Ok(Request { input_len: input.remaining(), reply_len: reply.remaining(), input, reply, queue, head })
}
