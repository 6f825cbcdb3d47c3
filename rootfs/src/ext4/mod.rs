//! Writes ext4 filesystems into sparse files.

mod empty_groups;
mod folder;
mod image;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use mkext4::sink::RegionSink;
use mkext4::{FsBuilder, InodeCount, Meta, Options, ROOT, SpecialKind};

pub use self::folder::{FolderEntry, FolderEntryKind, FolderError, with_overhead_mib, write_folder};
pub use self::image::{BUILDER, BUNDLE_FOLDER, Purpose, write_bundle, write_image};
use crate::Error;
use crate::error::{At, Result};
use crate::limits::BLOCK_SIZE;

/// mkext4 makes this folder in every filesystem.
const LOST_AND_FOUND: &str = "lost+found";

/// A new file, whose unwritten parts read as zeros.
struct SparseFile<'a>(&'a File);

impl RegionSink for SparseFile<'_> {
    fn data(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn zeros(&mut self, _offset: u64, _len: u64) -> io::Result<()> {
        Ok(())
    }
}

fn convert_error(path: &Path, error: mkext4::Error) -> Error {
    match error {
        mkext4::Error::Io(error) => Error::Io(path.to_owned(), error),
        other => Error::Unsupported(format!("ext4 cannot hold it: {other}")),
    }
}

fn writable_options(size_mib: u32, uuid: [u8; 16]) -> Options {
    let mut options = Options::new(u64::from(size_mib) << 20, uuid, 0);
    // Package trees are mostly tiny files, so there is an inode for nearly every block. With exactly one per
    // block, 16 groups' tables would overflow the first group, and a debug build of mkext4 would panic.
    let blocks = options.size_bytes / BLOCK_SIZE;
    options.inodes = InodeCount::Exact((blocks - blocks / 64).try_into().unwrap_or(u32::MAX));
    options.reserved_percent = 0;
    options
}

/// Creates at `path` the disk that takes a guest's writes, holding only overlayfs's `upper` and
/// `work` folders. The cost does not depend on the image that it will cover.
pub fn format_overlay_disk(path: &Path, size_mib: u32, upper: &str, work: &str) -> Result<File> {
    let len = u64::from(size_mib) << 20;
    let file = File::options().read(true).write(true).create(true).truncate(true).open(path).at(path)?;
    file.set_len(len).at(path)?;

    let format = || {
        let mut builder = FsBuilder::new(writable_options(size_mib, *b"microagent-write"))?;
        let folder = Meta::new(0o755, 0, 0, (0, 0));
        builder.mkdir(ROOT, work, folder)?;
        let upper = builder.mkdir(ROOT, upper, folder)?;
        // A whiteout, so that the guest does not see a folder that its image never had.
        builder.mknod(
            upper,
            LOST_AND_FOUND,
            Meta::new(0, 0, 0, (0, 0)),
            SpecialKind::Char { major: 0, minor: 0 },
        )?;
        builder.seal()?.writer(SparseFile(&file))?.finish()
    };
    format().map_err(|error| convert_error(path, error))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_of_sixteen_groups_fit_in_the_first() {
        let (folder, mut inodes_per_group) = (tempfile::tempdir().unwrap(), [0; 4]);
        let disk = format_overlay_disk(&folder.path().join("disk"), 8192, "upper", "work").unwrap();
        disk.read_exact_at(&mut inodes_per_group, 1024 + 0x28).unwrap();
        assert_eq!(u32::from_le_bytes(inodes_per_group), 32_256);
    }
}
