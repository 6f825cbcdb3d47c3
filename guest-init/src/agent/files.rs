//! Reads, writes and lists single files for the host, following symlinks as a command would.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use protocol::agent::MAX_LISTED;
use protocol::folder::Entry;
use protocol::frame::{self, CHUNK, Stream};
use protocol::tree::Rules;
use rustix::fs::{Mode, OFlags};

use super::browse;

pub fn not_a_file() -> io::Error {
    io::Error::other("it is not a regular file")
}

/// Sends `range` of a file, and returns the file's length. Files in `/proc` report less than they hold.
pub fn read(path: &Path, range: Range<u64>, mut sink: impl Write) -> io::Result<u64> {
    // Check the type before opening, since opening a device can have side effects.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(not_a_file());
    }
    let len = metadata.len();

    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if range.start > 0 && file.seek(SeekFrom::Start(range.start)).is_err() {
        return Ok(len);
    }

    let mut part = file.take(range.end.saturating_sub(range.start));
    let mut buffer = vec![0; CHUNK];
    let mut end = 0;
    while let read @ 1.. = part.read(&mut buffer)? {
        frame::send_data(&mut sink, Stream::Stdout, &buffer[..read])?;
        end = range.end - part.limit();
    }
    Ok(len.max(end))
}

/// The resolved path and the rules for writing a file at `path`. An existing file keeps its owner, and its
/// mode unless `mode` is given.
pub fn destination(path: &Path, mode: Option<u32>, (uid, gid): (u32, u32)) -> io::Result<(PathBuf, Rules)> {
    match path.metadata() {
        Ok(old) if old.is_file() => {
            let rules = Rules::in_guest(old.uid(), old.gid()).with_mode(mode.or(Some(old.mode())));
            Ok((path.canonicalize()?, rules))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        Err(_) if !path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            Ok((path.into(), Rules::in_guest(uid, gid).with_mode(mode)))
        }
        _ => Err(not_a_file()),
    }
}

/// Returns `range` of a folder's entries, and the total number of entries.
pub fn list(path: &Path, range: Range<u64>) -> io::Result<(Vec<Entry>, u64)> {
    let folder = rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let names = browse::names(&folder)?;
    let total = names.len() as u64;
    let wanted = names.into_iter().take(range.end as usize).skip(range.start as usize).take(MAX_LISTED);
    // An entry that was removed after the listing is left out.
    Ok((wanted.filter_map(|name| browse::describe(&folder, name).ok()).collect(), total))
}
