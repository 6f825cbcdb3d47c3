//! What can be at a path in a copied folder.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::Text;

/// A relative path from the top of a folder, as bytes. These sort with each folder before what is in it.
pub type Place = Vec<u8>;

pub fn as_path(place: &[u8]) -> &Path {
    OsStr::from_bytes(place).as_ref()
}

/// Whether `place` is `folder`, or inside it.
pub fn is_within(place: &[u8], folder: &[u8]) -> bool {
    folder.is_empty() || matches!(place.strip_prefix(folder), Some([] | [b'/', ..]))
}

/// This is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    Folder,
    File { mode: u32, content: Content },
    Symlink(Text),
}

/// A file's bytes, as extents of the file `store`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Content {
    /// The offset and length of each extent.
    pub extents: Vec<(u64, u64)>,
    #[serde(skip)]
    pub store: Option<Arc<File>>,
}

/// One path that differs between the baseline and one side.
#[derive(Debug, Clone)]
pub struct Edit {
    pub place: Place,
    pub old: Option<Item>,
    pub new: Option<Item>,
}

impl Edit {
    /// Whether the old item must be removed: it is deleted, or changes to or from a folder.
    pub fn removes(&self) -> bool {
        self.old.is_some() && (self.new.is_none() || self.was_folder() != self.is_folder())
    }

    pub fn was_folder(&self) -> bool {
        matches!(self.old, Some(Item::Folder))
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.new, Some(Item::Folder))
    }
}

impl Item {
    /// Gives a file that was read from a record the file that its extents are in.
    pub fn stored_in(self, store: &Arc<File>) -> Self {
        match self {
            Self::File { mode, content } => {
                Self::File { mode: mode & 0o777, content: Content { store: Some(store.clone()), ..content } }
            }
            other => other,
        }
    }

    /// A short text that two items share only if they are the same.
    pub fn describe(item: &Option<Self>) -> io::Result<String> {
        match item {
            Some(Self::File { mode, content }) => base::Digest::copy(content.reader(), io::sink())
                .map(|(digest, _)| format!("{mode:o} {digest}")),
            other => Ok(serde_json::to_string(other)?),
        }
    }

    pub fn mode(&self) -> Option<u32> {
        if let Self::File { mode, .. } = self { Some(*mode) } else { None }
    }

    pub fn is_same(&self, other: &Self) -> io::Result<bool> {
        match (self, other) {
            (Self::Folder, Self::Folder) => Ok(true),
            (Self::Symlink(one), Self::Symlink(other)) => Ok(one.bytes() == other.bytes()),
            (Self::File { mode, content }, Self::File { mode: other_mode, content: other }) => {
                Ok(mode == other_mode && content.is_same(other)?)
            }
            _ => Ok(false),
        }
    }
}

impl Content {
    pub fn within(store: &Arc<File>, offset: u64, len: u64) -> Self {
        Self { extents: vec![(offset, len)], store: Some(store.clone()) }
    }

    pub fn len(&self) -> u64 {
        self.extents.iter().fold(0, |sum, (_, len)| sum.saturating_add(*len))
    }

    pub fn reader(&self) -> impl Read + use<> {
        let left = self.extents.iter().rev().copied().filter(|(_, len)| *len > 0).collect();
        io::BufReader::with_capacity(
            self.len().min(256 << 10) as usize,
            Reader { store: self.store.clone(), left },
        )
    }

    pub fn is_same(&self, other: &Self) -> io::Result<bool> {
        let digest = |content: &Self| base::Digest::copy(content.reader(), io::sink());
        Ok(self.len() == other.len() && digest(self)? == digest(other)?)
    }
}

struct Reader {
    store: Option<Arc<File>>,
    /// The extents that are still to be read, in reverse order.
    left: Vec<(u64, u64)>,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some((offset, len)) = self.left.pop() else { return Ok(0) };
        let taken = len.min(buffer.len() as u64);
        let store = self.store.as_ref().ok_or(io::ErrorKind::NotFound)?;
        store.read_exact_at(&mut buffer[..taken as usize], offset)?;
        if taken < len {
            self.left.push((offset.saturating_add(taken), len - taken));
        }
        Ok(taken as usize)
    }
}
