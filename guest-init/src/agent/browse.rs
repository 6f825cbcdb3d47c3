//! Lets the host list, read and change a copied folder as it is on its disk, ignoring mounts inside it or over it.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use protocol::agent::Failure;
use protocol::folder::{Entry, Kind, Look, Seen};
use protocol::frame::{self, CHUNK, Frame, Receiver, Stream};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use socket2::Socket;

use super::as_path;
use super::change::Changes;
use crate::volumes;

pub fn serve(frames: &mut Receiver<&Socket>, disk: &str) -> io::Result<()> {
    let mut sink = BufWriter::with_capacity(CHUNK / 2, *frames.source());
    let mut buffer = vec![0; CHUNK];
    let top = volumes::copied_folder(disk).ok_or(io::ErrorKind::NotFound)?;
    let mut changes = Changes::new(top);

    while let Some(Frame::Message(requests)) = frames.receive::<Vec<Look>>()? {
        for request in &requests {
            let (path, result) = match request {
                Look::List(path) => {
                    (path, open(top, path, OFlags::DIRECTORY).and_then(|folder| list(&folder, &mut sink)))
                }
                Look::Read(path) => {
                    let file = open(top, path, OFlags::NONBLOCK);
                    (path, file.and_then(|file| read(file.into(), &mut buffer, &mut sink)))
                }
                Look::Flush => (&Vec::new(), fs::syncfs(top).map_err(Into::into)),
                Look::Describe(path) => (path, send_entry(top, path, &mut sink)),
                Look::Change(change) => (&change.path, changes.make(change, frames)?),
                Look::FlushChanges => (&Vec::new(), changes.flush()),
            };
            let tells_obstacles = matches!(request, Look::Describe(_) | Look::Change(_));
            let end = match result {
                Ok(()) => Seen::End,
                Err(error) if tells_obstacles && is_obstacle(&error) => Seen::Blocked,
                Err(error) if error.kind() == io::ErrorKind::NotFound => Seen::Gone,
                Err(error) => Seen::Failed(Failure::with(as_path(path).display(), error)),
            };
            frame::send(&mut sink, &end)?;
        }
        sink.flush()?;
    }
    Ok(())
}

fn is_obstacle(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOTDIR | Errno::LOOP | Errno::EXIST | Errno::NOTEMPTY))
}

/// Splits a path into its folder and its last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|byte| *byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

fn send_entry(top: &File, path: &[u8], sink: &mut impl Write) -> io::Result<()> {
    let (folder, name) = split(path);
    frame::send(sink, &Seen::Entry(describe(&open(top, folder, OFlags::DIRECTORY)?, name.into())?))
}

/// Opens `path` under `top` without following symlinks. Init can read more than a command can, so a symlink
/// that a command swaps in must not redirect it.
pub fn open(top: impl AsFd, path: &[u8], flags: OFlags) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOATIME | OFlags::NOCTTY;
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    Ok(fs::openat2(top, if path.is_empty() { b"." } else { path }, flags, Mode::empty(), resolve)?)
}

/// The names in `folder`, sorted, without `.` and `..`.
pub fn names(folder: &OwnedFd) -> io::Result<Vec<Vec<u8>>> {
    let names = Dir::read_from(folder)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| name != b"." && name != b"..");
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

fn list(folder: &OwnedFd, sink: &mut impl Write) -> io::Result<()> {
    for name in names(folder)? {
        match describe(folder, name) {
            Err(Errno::NOENT) => {}
            entry => frame::send(&mut *sink, &Seen::Entry(entry?))?,
        }
    }
    Ok(())
}

pub fn describe(folder: &OwnedFd, name: Vec<u8>) -> rustix::io::Result<Entry> {
    let found = fs::statat(folder, &name[..], AtFlags::SYMLINK_NOFOLLOW)?;
    let kind = match FileType::from_raw_mode(found.st_mode) {
        FileType::Directory => Kind::Folder,
        FileType::RegularFile => Kind::File(found.st_size.unsigned_abs()),
        FileType::Symlink => Kind::Symlink(fs::readlinkat(folder, &name[..], [])?.into_bytes()),
        _ => Kind::Special,
    };
    Ok(Entry { name, kind, mode: found.st_mode & 0o7777, mark: (found.st_ctime, found.st_ctime_nsec as u32) })
}

fn read(mut file: File, buffer: &mut [u8], sink: &mut impl Write) -> io::Result<()> {
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is no longer a file"));
    }
    while let len @ 1.. = file.read(buffer)? {
        frame::send_data(&mut *sink, Stream::Stdout, &buffer[..len])?;
    }
    Ok(())
}
