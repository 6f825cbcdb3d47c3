//! A scratch file for contents that are on their way from one side to the other.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Arc;

use super::item::{Content, Item};
use crate::Result;
use crate::error::Cannot;
use crate::state::WorkspaceDir;

pub struct Spool(Arc<File>);

impl Spool {
    pub fn new(folder: &WorkspaceDir) -> Result<Self> {
        Ok(Self(Arc::new(tempfile::tempfile_in(folder.path()).cannot("make a scratch file")?)))
    }

    pub fn len(&self) -> io::Result<u64> {
        (&*self.0).stream_position()
    }

    /// What has been added since it was `start` bytes long.
    pub fn since(&self, start: u64) -> io::Result<Content> {
        Ok(Content::within(&self.0, start, self.len()? - start))
    }

    pub fn add(&self, mut bytes: impl Read) -> io::Result<Content> {
        let start = self.len()?;
        let len = io::copy(&mut bytes, &mut &*self.0)?;
        Ok(Content::within(&self.0, start, len))
    }

    /// A copy of `item` that does not change with the file that it was read from.
    pub fn keep(&self, item: Item) -> io::Result<Item> {
        match item {
            Item::File { mode, content } => Ok(Item::File { mode, content: self.add(content.reader())? }),
            other => Ok(other),
        }
    }
}
