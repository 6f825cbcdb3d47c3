//! What every host crate needs and none owns: the differences between operating systems, locks, stored records,
//! digests, progress reports, the diagnostic log and text that is safe to print.
//!
//! This crate serves the others, and is no part of the public interface.

pub mod debug_log;
mod digest;
pub mod durable;
pub mod os;
mod progress;
mod scratch_folder;
pub mod text;
pub mod versioned;

pub use digest::Digest;
pub use progress::{Amount, Progress, Silent, Task, Tracked};
pub use scratch_folder::ScratchFolder;
