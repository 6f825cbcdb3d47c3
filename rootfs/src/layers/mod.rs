//! Layers, and the tree that a stack of them describes.

mod entry;
mod stream;
mod tree;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::PathBuf;

use self::entry::Change;
pub use self::stream::{Compression, Meter, decompress};
pub use self::tree::{Kind, Node, NodeId, Origin, Tree};
use crate::error::{At, Result};
use crate::{Digest, Error, Task, Tracked};

/// A layer whose blob has been checked against its digest.
pub struct Layer {
    pub digest: Digest,
    pub path: PathBuf,
}

type TarEntry<'a, 'b> = tar::Entry<'a, Box<dyn Read + 'b>>;

impl Layer {
    /// Visits each entry with its position, until `visit` returns `false`.
    pub fn scan(
        &self,
        meter: &Meter,
        task: &dyn Task,
        mut visit: impl FnMut(usize, &mut TarEntry<'_, '_>) -> Result<bool>,
    ) -> Result<()> {
        let blob = BufReader::with_capacity(256 << 10, Tracked(File::open(&self.path).at(&self.path)?, task));
        let scan = || {
            let stream = meter.reader(BufReader::with_capacity(256 << 10, decompress(blob)?));
            let mut archive = tar::Archive::new(Box::new(stream) as Box<dyn Read>);
            let mut entries = archive.entries()?;
            for position in 0.. {
                let Some(mut entry) = meter.header(|| entries.next()).transpose()? else { break };
                meter.expect(entry.size())?;
                if !visit(position, &mut entry).map_err(io::Error::other)? {
                    return Ok(());
                }
                io::copy(&mut entry, &mut io::sink())?;
            }
            // A compressed stream's own checksum comes after the archive's end.
            io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
        };
        scan().map_err(|error: io::Error| match error.downcast() {
            Ok(Error::Corrupt(reason)) => {
                Error::Corrupt(format!("in layer {}, {reason}", self.digest.short()))
            }
            Ok(ours) => ours,
            Err(error) if error.raw_os_error().is_some() => Error::Io(self.path.clone(), error),
            Err(error) => {
                Error::Corrupt(format!("layer {} is cut short or malformed: {error}", self.digest.short()))
            }
        })
    }
}

/// Applies the layers' headers in order. File contents stay in the layers.
pub fn merge(layers: &[Layer], task: &dyn Task) -> Result<Tree> {
    let (mut tree, meter) = (Tree::default(), Meter::default());
    for (layer, blob) in layers.iter().enumerate() {
        blob.scan(&meter, task, |position, entry| {
            if let Some((path, change)) = Change::read(entry, Origin { layer, position })? {
                tree.apply(&path, change, layer)?;
            }
            Ok(true)
        })?;
    }
    Ok(tree)
}
