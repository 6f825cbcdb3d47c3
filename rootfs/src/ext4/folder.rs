//! Copies a host folder into an ext4 filesystem, in which root owns every file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use base::{Amount, Progress};
use mkext4::{FsBuilder, InodeHandle, Meta, ROOT};

use super::empty_groups::EmptyGroups;
use super::image::BUNDLE_FOLDER;
use super::{SparseFile, convert_error};
use crate::Error;
use crate::error::At;
use crate::limits::{BLOCK_SIZE, MAX_TIMESTAMP, MIN_TIMESTAMP};

/// One name in a folder. The first of a list is the folder itself.
#[derive(Debug)]
pub struct FolderEntry {
    /// The index of the folder that it is in, which comes before it.
    pub parent: Option<usize>,
    /// Its name there.
    pub name: Vec<u8>,
    /// Its type.
    pub kind: FolderEntryKind,
    /// Its permissions.
    pub mode: u16,
    /// Its mtime, in seconds and nanoseconds.
    pub modified: (i64, u32),
    /// Its ctime.
    pub changed: (i64, u32),
}

/// The type of a [`FolderEntry`].
#[derive(Debug)]
pub enum FolderEntryKind {
    /// A folder.
    Folder,
    /// A file of this length.
    File(u64),
    /// A link to this path.
    Symlink(Vec<u8>),
}

/// Why a folder could not be written.
#[derive(Debug)]
pub enum FolderError {
    /// The entry at this index cannot be read, or has become shorter.
    Entry(usize, io::Error),
    /// The disk cannot be written.
    Disk(Error),
}

impl FolderEntry {
    /// An upper estimate of the bytes that it takes on a disk.
    pub fn space(&self) -> u64 {
        let len = if let FolderEntryKind::File(len) = self.kind { len } else { 0 };
        len.max(1)
            .div_ceil(BLOCK_SIZE)
            .saturating_mul(BLOCK_SIZE)
            .saturating_add(2 * self.name.len() as u64 + 24)
    }
}

/// The size of a disk that holds `mib` of files. Inode tables take a sixteenth, and the journal and the kernel's
/// reserve about as much again.
pub fn with_overhead_mib(mib: u64) -> u64 {
    mib + mib / 7
}

/// Linux's names are bytes, and mkext4's interface takes `str`.
#[expect(unsafe_code, reason = "mkext4 has no way to take bytes")]
fn as_name(bytes: &[u8], max_len: usize) -> io::Result<&str> {
    if !(1..=max_len).contains(&bytes.len()) || bytes.contains(&0) {
        return Err(io::Error::other("its name or link is too long for ext4"));
    }
    // SAFETY: the version of mkext4 that is pinned only copies and compares a name's bytes. It reads one as text
    // only to report that it is repeated or holds `/` or NUL, which no name from a folder's listing does.
    Ok(unsafe { str::from_utf8_unchecked(bytes) })
}

/// Writes a new disk at `path`, with `spare_mib` free if it will be written to. `open` gives the file at an index.
/// Returns where each entry's bytes are on the disk, as offsets and lengths.
pub fn write_folder<R: Read>(
    entries: &[FolderEntry],
    open: impl Fn(usize) -> io::Result<R>,
    path: &Path,
    spare_mib: Option<u32>,
    progress: &dyn Progress,
) -> Result<Vec<Vec<(u64, u64)>>, FolderError> {
    let failed = |error| FolderError::Disk(convert_error(path, error));
    let space: u64 = entries.iter().map(FolderEntry::space).sum();
    let task = progress.begin("Copying the folder", Amount::Bytes(space));
    let disk_mib =
        |spare_mib: u32| (with_overhead_mib(space.div_ceil(1 << 20) + u64::from(spare_mib)) + 16) as u32;
    let (options, empty_groups) =
        EmptyGroups::plan(disk_mib(0), disk_mib(spare_mib.unwrap_or(0)), *b"microagent-files");
    let file = File::create_new(path).and_then(|file| file.set_len(options.size_bytes).map(|()| file));
    let file = file.at(path).map_err(FolderError::Disk)?;

    let mut builder = FsBuilder::new(options).map_err(failed)?;
    let mut handles = Vec::<InodeHandle>::new();
    for (index, entry) in entries.iter().enumerate() {
        let modified = (entry.modified.0.clamp(MIN_TIMESTAMP, MAX_TIMESTAMP), entry.modified.1);
        let meta = Meta { ctime: Some(entry.changed), ..Meta::new(entry.mode, 0, 0, modified) };
        let bad_entry = |error| FolderError::Entry(index, error);
        let (parent, name) = match entry.parent {
            Some(parent) => (handles[parent], as_name(&entry.name, 255).map_err(bad_entry)?),
            None => (ROOT, BUNDLE_FOLDER),
        };
        let handle = match &entry.kind {
            FolderEntryKind::Folder => builder.mkdir(parent, name, meta),
            FolderEntryKind::File(len) => builder.file(parent, name, meta, *len),
            FolderEntryKind::Symlink(target) => {
                builder.symlink(parent, name, as_name(target, 4095).map_err(bad_entry)?, meta)
            }
        };
        handles.push(handle.map_err(|error| FolderError::Entry(index, io::Error::other(error)))?);
    }

    let layout = builder.seal().map_err(failed)?;
    let mut writer = layout.writer(SparseFile(&file)).map_err(failed)?;
    for (index, entry) in entries.iter().enumerate() {
        if let FolderEntryKind::File(1..) = entry.kind {
            let reader = open(index).map_err(|error| FolderError::Entry(index, error))?;
            let mut source = SourceFile { reader, error: None };
            let filled = writer.fill(handles[index], &mut source);
            filled.map_err(|error| match source.error {
                Some(read_error) => FolderError::Entry(index, read_error),
                None => failed(error),
            })?;
        }
        task.advance(entry.space());
    }
    writer.finish().map_err(failed)?;
    empty_groups.add_to(&file).at(path).map_err(FolderError::Disk)?;
    Ok(handles.into_iter().map(|handle| layout.extents(handle)).collect())
}

/// A reader that keeps its last error, since mkext4 does not tell read errors from the disk's.
struct SourceFile<R> {
    reader: R,
    error: Option<io::Error>,
}

impl<R: Read> Read for SourceFile<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.error = self.reader.read_exact(buffer).err();
        self.error.as_ref().map_or(Ok(buffer.len()), |error| Err(error.kind().into()))
    }
}
