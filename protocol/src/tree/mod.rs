//! A file or a folder, copied over a connection. Host and guest both use this code, both ways.
//!
//! There are no paths on the wire. Each [`Item`] has one name, inside the folder last opened, and the
//! receiver makes it relative to that folder's descriptor without following links. So a hostile
//! sender has no way to name a place outside the target.

mod receive;
mod send;
mod single;

use std::io;

use serde::{Deserialize, Serialize};

pub use self::receive::{Rules, receive};
pub use self::send::{Source, send, send_file};
pub use self::single::{send_empty_folder, send_symlink};
use crate::agent::Failure;

/// The deepest nesting of folders in one copy.
pub const MAX_DEPTH: usize = 256;

/// The most files, folders and links in one copy.
pub const MAX_ENTRIES: u64 = 4_000_000;

#[derive(Debug, Serialize, Deserialize)]
enum Item {
    /// Its items follow, and then `End`.
    Folder(Entry),
    /// Its data follows, and then `End`.
    File(Entry),
    Symlink(Entry, Vec<u8>),
    /// A device, pipe or socket, which is left out.
    Special,
    End,
    /// The sender failed, and sends nothing more.
    Failed(Failure),
}

#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    /// Ignored for the top-level entry, which the receiver names.
    name: Vec<u8>,
    mode: u32,
    modified: (i64, u32),
}

/// What a copy moved.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    /// Files, folders and links.
    pub entries: u64,
    /// The total size of the files' contents.
    pub bytes: u64,
    /// Devices, pipes and sockets that were left out.
    pub skipped: u64,
}

/// Why a copy stopped.
#[derive(Debug)]
pub enum Fault {
    /// A file operation failed at this end.
    Here(Failure),
    /// The other end reported a failure.
    There(Failure),
    /// The connection broke, or the other end broke the protocol.
    Link(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Link(error)
    }
}

#[cfg(test)]
mod tests;
