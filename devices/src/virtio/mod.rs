//! What all virtio devices share.
//!
//! A *transport* ([`mmio`], or vhost-user in the VMM) learns from the guest's driver where its
//! [`Queue`]s are, and hands them to an [`Engine`]. An [`EventLoop`] calls the engine once for each
//! event. In each such *turn*, the [`Device`](crate::Device) serves requests and the engine then
//! signals the driver.

pub(crate) mod buffer;
pub(crate) mod device;
mod engine;
mod event_loop;
pub mod mmio;
mod queue;

pub use engine::{Engine, Signals, Watcher};
pub use event_loop::EventLoop;
pub use queue::{Queue, QueueLayout};
