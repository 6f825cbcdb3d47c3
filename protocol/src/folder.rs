//! Browsing a folder that was copied into a guest. The host sends lists of [`Look`]s, and init answers
//! each in turn, ending each answer with a [`Seen`] that is not an entry.

use serde::{Deserialize, Serialize};

use crate::agent::Failure;

/// A request. Its path is from the top of the folder.
#[derive(Debug, Serialize, Deserialize)]
pub enum Look {
    /// Init sends a folder's entries, in order of name.
    List(Vec<u8>),
    /// Init sends a file's bytes as data.
    Read(Vec<u8>),
    /// Init writes out the folder's disk.
    Flush,
}

/// From init.
#[derive(Debug, Serialize, Deserialize)]
pub enum Seen {
    /// One name in a folder.
    Entry(Entry),
    /// That is all of it.
    End,
    /// It is no longer there.
    Gone,
    /// It cannot be read.
    Failed(Failure),
}

/// A time of change, in seconds and nanoseconds. Each entry is copied in with one of its own, which any
/// write, rename or change of mode replaces.
pub type Mark = (i64, u32);

/// What is at a name.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// The name alone.
    pub name: Vec<u8>,
    /// Its type.
    pub kind: Kind,
    /// Its permissions.
    pub mode: u32,
    /// When it last changed.
    pub mark: Mark,
}

/// The type of an [`Entry`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Kind {
    /// A folder.
    Folder,
    /// A file of this length.
    File(u64),
    /// A link to this path.
    Symlink(Vec<u8>),
    /// A device, pipe or socket.
    Special,
}
