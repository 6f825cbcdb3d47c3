//! macOS. Each name that portable code uses is also in `../linux`.

pub mod counters;
pub mod events;
pub mod files;
pub mod host;
pub mod memory;
pub mod process;
pub mod sockets;
