//! Device models, and the virtio machinery under them. Nothing here knows a hypervisor.
//!
//! To write a device, implement [`Device`]; [`entropy`] is the shortest example. Test it with
//! [`mock::MockDriver`], which needs no VM. The transport negotiates features, validates
//! queues and raises interrupts, so a device sees only well-formed [`Request`]s and never a guest
//! address.

// Nearly every number in this crate is chosen by the guest.
#![deny(
    clippy::cast_possible_truncation,
    clippy::cast_possible_wrap,
    clippy::cast_sign_loss,
    clippy::indexing_slicing,
    clippy::unwrap_used
)]

mod alarm;
pub mod balloon;
pub mod block;
pub mod disk;
pub mod entropy;
pub mod mock;
pub mod net;
#[doc(hidden)]
pub mod serial;
mod trace;
#[doc(hidden)]
pub mod virtio;
pub mod vsock;
mod workers;

pub use alarm::Alarm;
pub use serde_json::json;
pub use trace::Tracer;
#[doc(inline)]
pub use virtio::buffer::{Reader, Writer};
#[doc(inline)]
pub use virtio::device::{Context, Description, Device, Fault, Readiness, Request, Token};

/// The guest's RAM.
#[doc(hidden)]
pub type Memory = vm_memory::GuestMemoryMmap;

/// What a device keeps in a snapshot. Later releases must still read it, so a new field needs a default.
pub type Saved = serde_json::Value;

/// An edge-triggered interrupt line into the guest.
#[doc(hidden)]
pub trait Interrupt: Send + Sync {
    /// Raises the interrupt.
    fn raise(&self);
}

impl<F: Fn() + Send + Sync> Interrupt for F {
    fn raise(&self) {
        self();
    }
}

/// A device whose registers a vCPU reads and writes.
#[doc(hidden)]
pub trait Registers: Send + Sync {
    /// Fills `data` from the register at `offset`.
    fn read(&self, offset: u64, data: &mut [u8]);
    /// Stores `data` to the register at `offset`.
    fn write(&self, offset: u64, data: &[u8]);
    /// Returns the state for a snapshot. No vCPU or device may be running.
    fn save(&self) -> Saved;
    /// Restores saved state into a newly created device. This may raise its interrupt.
    fn restore(&self, saved: Saved) -> std::io::Result<()>;
}
