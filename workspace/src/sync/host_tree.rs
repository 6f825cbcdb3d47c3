//! The host's folder, reached one name at a time. No symlink is followed, not even on the way to its top.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::sync::Arc;

use base::os::files::SEARCH_ONLY;
use protocol::folder::TEMP_PREFIX;
use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use super::item::{Content, Edit, Item, as_path};
use super::tree::{Entry, Found, Tree};
use crate::config::Text;

const NO_LINKS: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

pub struct HostTree {
    top: OwnedFd,
    /// The temporary name. It is the same at each attempt, so the next replaces what a killed sync has left.
    temp_name: String,
}

/// One name in an open folder, and its `stat` from when it was looked up.
pub struct HostEntry<'a> {
    folder: OwnedFd,
    name: &'a Path,
    temp_name: &'a str,
    seen: Option<Stat>,
}

/// Opens the folder at `path` under `from`. `NotADirectory` means that a file or a symlink is in the way.
fn open_folder(from: &OwnedFd, path: &Path, makes_missing: bool) -> io::Result<OwnedFd> {
    path.components().try_fold(from.try_clone()?, |folder, part| {
        let (Component::RootDir | Component::Normal(_)) = part else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        if makes_missing {
            match fs::mkdirat(&folder, part.as_os_str(), Mode::from_raw_mode(0o777)) {
                Ok(()) => inherit_owner(&folder, part.as_ref(), None),
                Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(fs::openat(&folder, part.as_os_str(), NO_LINKS | SEARCH_ONLY | OFlags::DIRECTORY, Mode::empty())?)
    })
}

/// Gives `name` the owner of the file it replaces, or else of `folder`. Only root can, and only root needs to.
fn inherit_owner(folder: &OwnedFd, name: &Path, replaced: Option<Stat>) {
    if let Ok(model) = replaced.map_or_else(|| fs::fstat(folder), Ok) {
        let (uid, gid) = (Uid::from_raw(model.st_uid), Gid::from_raw(model.st_gid));
        let _ = fs::chownat(folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW);
    }
}

impl HostTree {
    /// `top` is absolute. `owner` tells this writer's temporary files from those of others.
    pub fn open(top: &Path, owner: &str) -> io::Result<Self> {
        let root = fs::openat(CWD, "/", NO_LINKS | SEARCH_ONLY, Mode::empty())?;
        Ok(Self { top: open_folder(&root, top, false)?, temp_name: format!("{TEMP_PREFIX}{owner}") })
    }

    /// Opens the regular file at an absolute path.
    pub fn open_file(path: &Path) -> io::Result<File> {
        let tree = Self::open(path.parent().unwrap_or(path), "")?;
        tree.entry(path.file_name().unwrap_or_default().as_bytes(), false)?.open_file()
    }

    pub fn entry<'a>(&'a self, place: &'a [u8], makes_parents: bool) -> io::Result<HostEntry<'a>> {
        let path = as_path(place);
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let mut entry = HostEntry {
            folder: open_folder(&self.top, parent, makes_parents)?,
            name: name.as_ref(),
            temp_name: &self.temp_name,
            seen: None,
        };
        entry.seen = entry.stat()?;
        Ok(entry)
    }
}

impl Tree for HostTree {
    fn look_up<'a>(&'a self, edit: &'a Edit, makes_parents: bool) -> io::Result<Box<dyn Entry + 'a>> {
        Ok(Box::new(self.entry(&edit.place, makes_parents)?))
    }

    /// Each change is synced as it is made.
    fn flush(&self, _: &[&Edit]) -> io::Result<()> {
        Ok(())
    }
}

impl HostEntry<'_> {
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
        if !self.kind().is_some_and(|kind| kind.is_file()) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(fs::openat(&self.folder, self.name, NO_LINKS | OFlags::NONBLOCK, Mode::empty())?.into())
    }

    fn is_unchanged(&self) -> io::Result<bool> {
        let stamp = |found: Stat| (found.st_ino, found.st_size, found.st_ctime, found.st_ctime_nsec);
        Ok(self.stat()?.map(stamp) == self.seen.map(stamp))
    }

    /// A run's workspace is deleted once it has been synced, so the folder's change must be durable.
    fn sync_folder(&self) -> io::Result<()> {
        let folder = fs::openat(&self.folder, ".", NO_LINKS, Mode::empty())?;
        Ok(fs::fsync(folder)?)
    }
}

impl Entry for HostEntry<'_> {
    fn read_item(&self) -> io::Result<Found> {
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

    fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        let entries =
            Dir::new(fs::openat(&self.folder, self.name, NO_LINKS | OFlags::DIRECTORY, Mode::empty())?)?;
        let mut names = entries
            .map(|entry| Ok(entry?.file_name().to_bytes().to_vec()))
            .collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| name != b"." && name != b"..");
        Ok(names)
    }

    fn remove(&self) -> io::Result<bool> {
        let flags =
            if self.kind() == Some(FileType::Directory) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        if !self.is_unchanged()? {
            return Ok(false);
        }
        fs::unlinkat(&self.folder, self.name, flags)?;
        self.sync_folder()?;
        Ok(true)
    }

    fn put(&self, item: &Item) -> io::Result<bool> {
        let discard = || _ = fs::unlinkat(&self.folder, self.temp_name, AtFlags::empty());
        discard();

        let replace = || -> io::Result<bool> {
            match item {
                Item::Folder => return open_folder(&self.folder, self.name, true).map(|_| true),
                Item::Symlink(target) => fs::symlinkat(target.bytes(), &self.folder, self.temp_name)?,
                Item::File { mode, content } => {
                    let flags = NO_LINKS | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                    let mut file = File::from(fs::openat(&self.folder, self.temp_name, flags, Mode::RUSR)?);
                    io::copy(&mut content.reader(), &mut file)?;
                    file.flush()?;
                    fs::fchmod(&file, Mode::from_raw_mode(*mode as _))?;
                    file.sync_all()?;
                }
            }
            inherit_owner(&self.folder, self.temp_name.as_ref(), self.seen);
            if !self.is_unchanged()? {
                return Ok(false);
            }
            fs::renameat(&self.folder, self.temp_name, &self.folder, self.name)?;
            Ok(true)
        };

        let replaced = replace();
        discard();
        if !replaced? {
            return Ok(false);
        }
        self.sync_folder()?;
        Ok(true)
    }
}
