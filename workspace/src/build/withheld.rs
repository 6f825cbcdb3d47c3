//! The host's files that must not reach a builder, under any name that they have.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Each by its device and its inode.
pub struct Withheld(HashSet<(u64, u64)>);

impl Withheld {
    pub fn new<'a>(paths: impl Iterator<Item = &'a Path>) -> Self {
        Self(paths.filter_map(|path| path.metadata().ok()).map(|file| (file.dev(), file.ino())).collect())
    }

    pub fn contains(&self, file: &Metadata) -> bool {
        self.0.contains(&(file.dev(), file.ino()))
    }
}
