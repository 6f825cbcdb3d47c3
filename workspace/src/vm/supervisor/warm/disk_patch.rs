//! The blocks that an image guest had written to its blank disk when it was saved.
//!
//! Its memory fits only a disk that has them, so they are written to each new run's. In a file, each block follows
//! its offset, and the hash of them all comes last.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use base::Digest;
use devices::disk::Layer;

use crate::vm::channel::Fd;

const BLOCK: usize = 4096;
const RECORD: usize = size_of::<u64>() + BLOCK;

/// Mounting a root writes a few blocks.
const MAX_LEN: usize = 4 << 20;

pub struct DiskPatch(Vec<u8>);

impl DiskPatch {
    /// All that `layer` holds.
    pub fn of(layer: &Layer) -> io::Result<Self> {
        let (mut bytes, mut block) = (Vec::new(), [0; BLOCK]);
        for offset in layer.held_ranges()?.into_iter().flat_map(|range| range.step_by(BLOCK)) {
            if bytes.len() > MAX_LEN {
                return Err(io::Error::other("the guest wrote too much as it mounted its root"));
            }
            layer.read_held(&mut block, offset)?;
            bytes.extend(offset.to_le_bytes().iter().chain(&block));
        }
        Ok(Self(bytes))
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let mut bytes = fs::read(path)?;
        let hash = bytes.split_off(bytes.len() / RECORD * RECORD);
        if hash != Digest::of(&bytes).hex().as_bytes() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "its disk does not have the hash that was recorded",
            ));
        }
        Ok(Self(bytes))
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        fs::write(path, [&self.0, Digest::of(&self.0).hex().as_bytes()].concat())
    }

    /// Nothing is synced, since the guest's first flush makes the whole disk durable.
    pub fn apply(&self, disk: &Fd) -> io::Result<()> {
        let disk = disk.to_file()?;
        for (offset, block) in self.0.chunks_exact(RECORD).filter_map(<[u8]>::split_first_chunk) {
            disk.write_all_at(block, u64::from_le_bytes(*offset))?;
        }
        Ok(())
    }
}
