//! macOS. Each name here is also in `../linux`.

pub mod events;
pub mod files;
pub mod host;
pub mod memory;
pub mod process;
pub mod sockets;
