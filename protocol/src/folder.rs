//! Browsing a folder that was copied into a guest. The host sends lists of [`Look`]s, and init answers
//! each in turn, ending each answer with a [`Seen`] that is not an entry.

use serde::{Deserialize, Serialize};

use crate::agent::Failure;

/// A request. Its path is relative to the top of the folder.
#[derive(Debug, Serialize, Deserialize)]
pub enum Look {
    /// Init sends a folder's entries, in order of name.
    List(Vec<u8>),
    /// Init sends a file's bytes as data.
    Read(Vec<u8>),
    /// Init syncs the folder's disk.
    Flush,
}

/// One message of init's response to a [`Look`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Seen {
    /// One name in a folder.
    Entry(Entry),
    /// The response is complete.
    End,
    /// The path no longer exists.
    Gone,
    /// The path cannot be read.
    Failed(Failure),
}

/// A ctime, in seconds and nanoseconds. Each entry is copied in with a unique one, which any write, rename or
/// change of mode replaces.
pub type Mark = (i64, u32);

/// A directory entry.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// The file name, without a path.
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
