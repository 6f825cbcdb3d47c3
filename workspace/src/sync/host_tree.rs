//! The host's folder, reached one name at a time. No symlink is followed, not even on the way to its top.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::sync::Arc;

use base::os::files::SEARCH_ONLY;
use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use super::item::{Content, Item, as_path};
use crate::config::Text;

/// Starts the name that a file has until it is whole.
pub const DRAFT_PREFIX: &str = ".microagent-sync.";

const NO_LINKS: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

pub struct HostTree {
    top: OwnedFd,
    /// The same at each attempt, so that the next replaces what a kill has left.
    draft: String,
}

pub enum Found {
    Nothing,
    Item(Item),
    /// A device, pipe or socket.
    Special,
}

/// One name in an open folder, and how it looked when it was found.
pub struct Spot<'a> {
    folder: OwnedFd,
    name: &'a Path,
    draft: &'a str,
    seen: Option<Stat>,
}

/// `NotADirectory` means that a file or a symlink is in the way.
fn descend(from: &OwnedFd, path: &Path, makes_missing: bool) -> io::Result<OwnedFd> {
    path.components().try_fold(from.try_clone()?, |folder, part| {
        let (Component::RootDir | Component::Normal(_)) = part else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        match makes_missing.then(|| fs::mkdirat(&folder, part.as_os_str(), Mode::from_raw_mode(0o777))) {
            Some(Ok(())) => inherit_owner(&folder, part.as_ref(), None),
            None | Some(Err(Errno::EXIST)) => {}
            Some(Err(error)) => return Err(error.into()),
        }
        Ok(fs::openat(&folder, part.as_os_str(), NO_LINKS | SEARCH_ONLY | OFlags::DIRECTORY, Mode::empty())?)
    })
}

/// Only root can do this, and it is root whose files would otherwise be out of place.
fn inherit_owner(folder: &OwnedFd, name: &Path, replaced: Option<Stat>) {
    if let Ok(model) = replaced.map_or_else(|| fs::fstat(folder), Ok) {
        let (uid, gid) = (Uid::from_raw(model.st_uid), Gid::from_raw(model.st_gid));
        let _ = fs::chownat(folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW);
    }
}

impl HostTree {
    /// `top` is absolute. `owner` tells this writer's drafts from those of others.
    pub fn open(top: &Path, owner: &str) -> io::Result<Self> {
        let root = fs::openat(CWD, "/", NO_LINKS | SEARCH_ONLY, Mode::empty())?;
        Ok(Self { top: descend(&root, top, false)?, draft: format!("{DRAFT_PREFIX}{owner}") })
    }

    /// Opens the regular file at an absolute path.
    pub fn open_file(path: &Path) -> io::Result<File> {
        let tree = Self::open(path.parent().unwrap_or(path), "")?;
        tree.spot(path.file_name().unwrap_or_default().as_bytes(), false)?.open_file()
    }

    pub fn spot<'a>(&'a self, place: &'a [u8], makes_parents: bool) -> io::Result<Spot<'a>> {
        let path = as_path(place);
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let mut spot = Spot {
            folder: descend(&self.top, parent, makes_parents)?,
            name: name.as_ref(),
            draft: &self.draft,
            seen: None,
        };
        spot.seen = spot.stat()?;
        Ok(spot)
    }
}

impl Spot<'_> {
    fn stat(&self) -> io::Result<Option<Stat>> {
        match fs::statat(&self.folder, self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn kind(&self) -> Option<FileType> {
        self.seen.map(|seen| FileType::from_raw_mode(seen.st_mode))
    }

    fn open_file(&self) -> io::Result<File> {
        self.kind().filter(|kind| kind.is_file()).ok_or(io::ErrorKind::NotFound)?;
        Ok(fs::openat(&self.folder, self.name, NO_LINKS | OFlags::NONBLOCK, Mode::empty())?.into())
    }

    pub fn look(&self) -> io::Result<Found> {
        let Some((seen, kind)) = self.seen.zip(self.kind()) else { return Ok(Found::Nothing) };
        Ok(Found::Item(match kind {
            FileType::Directory => Item::Folder,
            FileType::Symlink => {
                Item::Symlink(Text::of(fs::readlinkat(&self.folder, self.name, [])?.into_bytes()))
            }
            FileType::RegularFile => Item::File {
                mode: (seen.st_mode & 0o777) as _,
                content: Content::within(&Arc::new(self.open_file()?), 0, seen.st_size.unsigned_abs()),
            },
            _ => return Ok(Found::Special),
        }))
    }

    /// The names in it, if it is a folder.
    pub fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let entries =
            Dir::new(fs::openat(&self.folder, self.name, NO_LINKS | OFlags::DIRECTORY, Mode::empty())?)?;
        let mut names = entries
            .map(|entry| Ok(entry?.file_name().to_bytes().to_vec()))
            .collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| name != b"." && name != b"..");
        Ok(names)
    }

    fn is_as_seen(&self) -> io::Result<bool> {
        let stamp = |found: Stat| (found.st_ino, found.st_size, found.st_ctime, found.st_ctime_nsec);
        Ok(self.stat()?.map(stamp) == self.seen.map(stamp))
    }

    /// Returns false, and leaves it, if it has changed since it was found.
    pub fn remove(&self) -> io::Result<bool> {
        let flags =
            if self.kind() == Some(FileType::Directory) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        Ok(self.is_as_seen()?
            && fs::unlinkat(&self.folder, self.name, flags).map(|()| true)?
            && self.settle()?)
    }

    /// Replaces what is there, whole or not at all, so nothing is written through a hard link either.
    /// Returns false, and leaves it, if it has changed since it was found.
    pub fn put(&self, item: &Item) -> io::Result<bool> {
        let discard = || _ = fs::unlinkat(&self.folder, self.draft, AtFlags::empty());
        discard();
        let place = || {
            match item {
                Item::Folder => return descend(&self.folder, self.name, true).map(|_| true),
                Item::Symlink(target) => fs::symlinkat(target.bytes(), &self.folder, self.draft)?,
                Item::File { mode, content } => {
                    let flags = NO_LINKS | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                    let mut file = File::from(fs::openat(&self.folder, self.draft, flags, Mode::RUSR)?);
                    io::copy(&mut content.reader(), &mut file).and_then(|_| file.flush())?;
                    fs::fchmod(&file, Mode::from_raw_mode(*mode as _))?;
                    file.sync_all()?;
                }
            }
            inherit_owner(&self.folder, self.draft.as_ref(), self.seen);
            Ok(self.is_as_seen()?
                && fs::renameat(&self.folder, self.draft, &self.folder, self.name).map(|()| true)?)
        };
        let placed = place();
        discard();
        Ok(placed? && self.settle()?)
    }

    /// A run's workspace is deleted once it has been synced, so the folder's change must be durable.
    fn settle(&self) -> io::Result<bool> {
        Ok(fs::fsync(fs::openat(&self.folder, ".", NO_LINKS, Mode::empty())?).map(|()| true)?)
    }
}
