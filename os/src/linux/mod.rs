//! Linux. Each name here is also in `../macos`.

pub mod events;
pub mod files;
pub mod host;
pub mod memory;
pub mod process;
pub mod sockets;
