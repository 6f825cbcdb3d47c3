//! Files with holes.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};

/// The parts of `file` that are not holes.
pub fn data_extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut extents: Vec<Range<u64>> = Vec::new();
    loop {
        let start = match seek(file, SeekFrom::Data(extents.last().map_or(0, |last| last.end))) {
            Err(rustix::io::Errno::NXIO) => return Ok(extents),
            found => found?,
        };
        extents.push(start..seek(file, SeekFrom::Hole(start))?);
    }
}

/// Copies `source` to a new file, preserving holes. Where the filesystem can, the kernel shares the data instead.
pub fn copy_sparse(source: &File, path: &Path) -> io::Result<()> {
    let mut copy = File::create_new(path)?;
    copy.set_len(source.metadata()?.len())?;
    for Range { start, end } in data_extents(source)? {
        seek(source, SeekFrom::Start(start))?;
        seek(&copy, SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut copy)?;
    }
    Ok(())
}
