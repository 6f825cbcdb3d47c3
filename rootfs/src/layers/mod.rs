//! Layers, and the tree that a stack of them describes.

mod archive;
mod entry;
mod sparse;
mod stream;
mod tree;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use base::{Digest, Task, Tracked};

use self::archive::Entry;
use self::entry::Change;
use crate::Error;
use crate::error::{At, Result};
use crate::limits::MAX_TRAILING_BYTES;
use crate::oci::Manifest;

pub use self::archive::Archive;
pub use self::sparse::{Shape, whole_blocks};
pub use self::stream::{Compression, Limited, check_expanded, decompress};
pub use self::tree::{Kind, Node, NodeId, Origin, Tree};

/// A layer whose blob has been checked against its digest.
pub struct Layer {
    pub digest: Digest,
    pub path: PathBuf,
    pub size: u64,
    /// False for a plain archive, in which `.wh.` is the start of a name like any other.
    pub has_whiteouts: bool,
}

impl Layer {
    /// The layers of `manifest`, whose blobs are where `locate` says.
    pub fn all(manifest: &Manifest, locate: impl Fn(Digest) -> PathBuf) -> Vec<Self> {
        let blobs = manifest.layers.iter();
        blobs
            .map(|blob| Self {
                digest: blob.digest,
                path: locate(blob.digest),
                size: blob.size,
                has_whiteouts: true,
            })
            .collect()
    }

    /// Visits each entry with its position and its stored bytes, until `visit` returns `false`.
    /// `expanded` counts the bytes of all the image's layers.
    pub fn scan(
        &self,
        expanded: &AtomicU64,
        task: &dyn Task,
        mut visit: impl FnMut(usize, Entry, &mut dyn Read) -> Result<bool>,
    ) -> Result<()> {
        let blob = BufReader::with_capacity(256 << 10, Tracked(File::open(&self.path).at(&self.path)?, task));
        let scan = || {
            let mut archive =
                Archive::new(BufReader::with_capacity(256 << 10, Limited(decompress(blob)?, expanded)));
            for position in 0.. {
                let Some(entry) = archive.next()? else { break };
                // If the header states its true size, a decompression bomb is caught before any of it is
                // read.
                check_expanded(expanded.load(Ordering::Relaxed).saturating_add(entry.len))
                    .map_err(io::Error::other)?;
                expanded.fetch_add(entry.len - entry.stored_len(), Ordering::Relaxed);
                if !visit(position, entry, &mut archive).map_err(io::Error::other)? {
                    return Ok(());
                }
            }

            // A compressed stream's own checksum comes after the archive's end.
            let trailing = io::copy(&mut archive.into_source().take(MAX_TRAILING_BYTES), &mut io::sink())?;
            if trailing == MAX_TRAILING_BYTES {
                let excess =
                    format!("a layer goes on for {} MiB after its last entry", MAX_TRAILING_BYTES >> 20);
                return Err(io::Error::other(Error::TooLarge(excess)));
            }
            Ok(())
        };

        let name =
            if self.has_whiteouts { format!("layer {}", self.digest.short()) } else { "the archive".into() };
        scan().map_err(|error: io::Error| match error.downcast() {
            Ok(Error::Corrupt(reason)) => Error::Corrupt(format!("in {name}, {reason}")),
            Ok(ours) => ours,
            Err(error) if error.raw_os_error().is_some() => Error::Io(self.path.clone(), error),
            Err(error) => Error::Corrupt(format!("{name} is cut short or malformed: {error}")),
        })
    }
}

/// Applies the layers' headers in order. File contents stay in the layers.
pub fn merge(layers: &[Layer], task: &dyn Task) -> Result<Tree> {
    let mut tree = Tree::default();
    let expanded = AtomicU64::new(0);
    for (layer, blob) in layers.iter().enumerate() {
        blob.scan(&expanded, task, |position, entry, _| {
            let (path, change) = Change::of(entry, Origin { layer, position }, blob.has_whiteouts)?;
            tree.apply(&path, change, layer).map(|()| true)
        })?;
    }
    Ok(tree)
}
