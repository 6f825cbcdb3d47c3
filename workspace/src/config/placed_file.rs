//! Files that are copied into a new workspace.

use std::path::PathBuf;

/// A file or folder to copy into a new workspace.
#[derive(Debug, Clone)]
pub struct PlacedFile {
    pub source: PathBuf,
    pub target: String,
    pub mode: Option<u32>,
}
