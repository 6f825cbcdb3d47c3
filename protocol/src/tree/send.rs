//! The end that reads files.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use super::{Entry, Fault, Item, MAX_DEPTH, Totals};
use crate::agent::Failure;
use crate::frame::{self, CHUNK, Stream};

/// Folders that hold the kernel's state, not files. They are sent empty.
const KERNEL_FILESYSTEMS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// What to send.
#[derive(Debug, Clone, Copy)]
pub struct Source<'a> {
    /// A file, folder or symlink.
    pub path: &'a Path,
    /// Whether a symlink at `path` itself is followed.
    pub follow: bool,
    /// The mode to give `path` itself, instead of its own.
    pub mode: Option<u32>,
}

struct Sender<W: Write> {
    sink: BufWriter<W>,
    buffer: Vec<u8>,
    totals: Totals,
}

/// Sends a tree. If a file cannot be read, the other end is told.
pub fn send(source: Source<'_>, sink: impl Write) -> Result<Totals, Fault> {
    Sender::run(sink, |sender| sender.entry(source, 0))
}

/// Sends a tree that is one new file.
pub fn send_file(contents: impl Read, sink: impl Write) -> Result<Totals, Fault> {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    let entry = Entry { name: Vec::new(), mode: 0o644, modified: (now.as_secs() as i64, now.subsec_nanos()) };
    Sender::run(sink, |sender| sender.file(entry, contents, "the contents".as_ref()))
}

impl<W: Write> Sender<W> {
    fn run(sink: W, work: impl FnOnce(&mut Self) -> Result<(), Fault>) -> Result<Totals, Fault> {
        let sink = BufWriter::with_capacity(CHUNK / 2, sink);
        let mut sender = Self { sink, buffer: vec![0; CHUNK], totals: Totals::default() };
        let sent = work(&mut sender);
        if let Err(Fault::Here(failure)) = &sent {
            sender.item(&Item::Failed(failure.clone()))?;
        }
        sender.sink.flush()?;
        sent.map(|()| sender.totals)
    }

    fn entry(&mut self, source: Source<'_>, depth: usize) -> Result<(), Fault> {
        let Source { path, follow, mode } = source;
        let local_error = |error: io::Error| Fault::Here(Failure::with(path.display(), error));
        let found =
            if follow { fs::metadata(path) } else { fs::symlink_metadata(path) }.map_err(local_error)?;
        let entry = describe(path, &found, mode);

        if found.is_symlink() {
            let target = fs::read_link(path).map_err(local_error)?;
            self.item(&Item::Symlink(entry, target.into_os_string().into_vec()))?;
        } else if found.is_file() {
            let flags = if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
            let file = rustix::fs::open(path, flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
            self.file(entry, File::from(file.map_err(|error| local_error(error.into()))?), path)?;
        } else if found.is_dir() {
            if depth == MAX_DEPTH {
                return Err(local_error(io::Error::other(format!(
                    "it is more than {MAX_DEPTH} folders deep"
                ))));
            }
            self.item(&Item::Folder(entry))?;
            if !KERNEL_FILESYSTEMS.iter().any(|kernel_path| path == Path::new(kernel_path)) {
                for child in fs::read_dir(path).map_err(local_error)? {
                    let path = &child.map_err(local_error)?.path();
                    self.entry(Source { path, follow: false, mode: None }, depth + 1)?;
                }
            }
            self.item(&Item::End)?;
        } else if depth == 0 {
            return Err(local_error(io::Error::other("it is not a file, a folder or a symlink")));
        } else {
            self.totals.skipped += 1;
            return self.item(&Item::Special);
        }
        self.totals.entries += 1;
        Ok(())
    }

    fn file(&mut self, entry: Entry, mut contents: impl Read, path: &Path) -> Result<(), Fault> {
        let local_error = |error| Fault::Here(Failure::with(path.display(), error));
        self.item(&Item::File(entry))?;
        while let len @ 1.. = contents.read(&mut self.buffer).map_err(local_error)? {
            frame::send_data(&mut self.sink, Stream::Stdout, &self.buffer[..len])?;
            self.totals.bytes += len as u64;
        }
        self.item(&Item::End)
    }

    fn item(&mut self, item: &Item) -> Result<(), Fault> {
        Ok(frame::send(&mut self.sink, item)?)
    }
}

fn describe(path: &Path, found: &Metadata, mode: Option<u32>) -> Entry {
    Entry {
        name: path.file_name().unwrap_or_default().as_bytes().to_vec(),
        mode: mode.unwrap_or(found.mode()) & 0o7777,
        modified: (found.mtime(), found.mtime_nsec() as u32),
    }
}
