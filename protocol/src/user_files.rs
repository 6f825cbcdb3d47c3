//! Work on files that init does as one of the guest's users. It is done in place, as that user's programs would do it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The most entries or events in one message. With the longest paths and attributes, they nearly fill it.
pub const MAX_BATCH: usize = 200;

/// One action on one path.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileRequest {
    /// The `USER[:GROUP]` who acts, and who owns whatever is made.
    pub user: String,
    /// Whether permissions are ignored, as they are for root.
    pub is_privileged: bool,
    /// An absolute path.
    pub path: Vec<u8>,
    /// What to do there.
    pub action: FileAction,
}

/// What can be done at a path.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileAction {
    /// Init sends this part of a file as data, and then the file's length as an `Answer<u64>`.
    Read(Range<u64>),
    /// The host sends data and then `()`, and init gives an `Answer<PathInfo>`. Missing folders are made.
    Write {
        /// Whether the data goes after what the file holds, instead of replacing it.
        append: bool,
    },
    /// Init gives an `Answer<PathInfo>`.
    Describe,
    /// Init gives `Answer<Vec<PathInfo>>`s of what is under a folder, in order of name, and then an empty one.
    List {
        /// How many levels to go down. Symlinks to folders are not entered.
        depth: u32,
    },
    /// Init makes a folder and its parents, and gives whether it was missing as an `Answer<bool>`.
    MakeFolder,
    /// Init moves it to this path, whose missing parents are made, and gives an `Answer<()>`.
    Rename(Vec<u8>),
    /// Init removes it and all that is in it, if it exists, and gives an `Answer<()>`.
    Remove,
    /// Init sets each extended attribute, or removes one that has no value, and gives an `Answer<()>`.
    SetAttributes(Vec<(String, Option<String>)>),
    /// Init watches a folder, and gives an `Answer<()>`. For each `Duration` that the host then sends, it waits up
    /// to that long for events, and gives an `Answer<Vec<FileEvent>>`.
    Watch {
        /// Whether the folders under it are watched too.
        recursive: bool,
    },
}

/// What is at a path.
#[derive(Debug, Serialize, Deserialize)]
pub struct PathInfo {
    /// The absolute path.
    pub path: Vec<u8>,
    /// The type and permission bits, as in `st_mode`. For a symlink they are its target's, if that exists.
    pub mode: u32,
    /// Where it leads, if it is a symlink.
    pub link_target: Option<Vec<u8>>,
    /// Its length.
    pub size: u64,
    /// Its owner's name, or else number.
    pub owner: String,
    /// Its group's name, or else number.
    pub group: String,
    /// When it was last written, as seconds since 1970 and nanoseconds.
    pub modified: (i64, u32),
    /// Its extended attributes whose names start with `user.`.
    pub attributes: Vec<(String, String)>,
}

/// A change in a watched folder.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileEvent {
    /// The path, from that folder.
    pub name: Vec<u8>,
    /// What happened.
    pub kind: FileEventKind,
    /// What is there when the event is sent.
    pub info: Option<PathInfo>,
}

/// What happened to a path in a watched folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileEventKind {
    /// It was made, or something was moved to it.
    Created,
    /// Its contents changed.
    Written,
    /// It was removed.
    Removed,
    /// It was moved away.
    Renamed,
    /// Its mode, owner, times or attributes changed.
    AttributesChanged,
}
