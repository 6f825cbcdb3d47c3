//! Browsing and changing a folder that was copied into a guest. The host sends lists of [`Look`]s, and init answers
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
    /// Init sends the one entry at this path.
    Describe(Vec<u8>),
    /// Init makes a change, unless something unexpected is there. It must be the last of its list, and a file's
    /// bytes follow as data.
    Change(Change),
    /// Init makes this connection's changes durable.
    FlushChanges,
}

/// A change at one path. Missing folders above a new entry are made.
#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    /// Where it is.
    pub path: Vec<u8>,
    /// What must be there.
    pub expected: Expected,
    /// What takes its place, and with which permissions. `None` removes it.
    pub new: Option<(Kind, u32)>,
    /// Whether a file is written over and not replaced, because it is a mount point.
    pub is_in_place: bool,
}

/// What the host takes to be at a path.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expected {
    /// The path is free.
    Nothing,
    /// A folder.
    Folder,
    /// A file with this SHA-256.
    File([u8; 32]),
    /// A link to this path.
    Symlink(Vec<u8>),
}

/// How the name of a file starts until it is completely written, on either side.
pub const TEMP_PREFIX: &str = ".microagent-sync.";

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
    /// Something else is at the path, or something other than a folder is on the way to it.
    Blocked,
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
