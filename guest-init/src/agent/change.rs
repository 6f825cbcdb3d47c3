//! Makes the host's changes in a copied folder. Each is made whole or not at all, and only where the guest still
//! has what the host expects.

use std::fs::{File, FileTimes};
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::time::SystemTime;

use protocol::folder::{Change, Expected, Kind, TEMP_PREFIX};
use protocol::frame::{Frame, Receiver};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::browse::{describe, open, split};

/// Up to this many files and folders are synced one by one. The whole disk may have much more to write.
const MAX_SYNCED_SINGLY: usize = 16;

pub struct Changes<'a> {
    top: &'a File,
    /// What has been changed since the last flush. `None` if that is too much to list.
    unsynced: Option<Vec<OwnedFd>>,
}

impl<'a> Changes<'a> {
    pub fn new(top: &'a File) -> Self {
        Self { top, unsynced: Some(Vec::new()) }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        match self.unsynced.replace(Vec::new()) {
            Some(changed) => Ok(changed.iter().try_for_each(fs::fsync)?),
            None => Ok(fs::syncfs(self.top)?),
        }
    }

    fn note_unsynced(&mut self, changed: OwnedFd) {
        self.unsynced.take_if(|unsynced| unsynced.len() == MAX_SYNCED_SINGLY);
        if let Some(unsynced) = &mut self.unsynced {
            unsynced.push(changed);
        }
    }

    /// The outer error is the connection's. If something unexpected is there, the inner one is `EEXIST`.
    pub fn make(&mut self, change: &Change, frames: &mut Receiver<impl Read>) -> io::Result<io::Result<()>> {
        let (parent, name) = split(&change.path);
        let draft = format!("{TEMP_PREFIX}push");
        let folder = self.open_folder(parent, change.expected == Expected::Nothing);
        let discard = || folder.iter().for_each(|folder| _ = fs::unlinkat(folder, &draft, AtFlags::empty()));
        discard();

        let mut file = Ok(None);
        let mut received = Ok(());
        if let Some((Kind::File(len), _)) = change.new {
            let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let create = |folder| Ok(File::from(fs::openat(folder, &draft, flags, Mode::RUSR)?));
            file = folder.as_ref().ok().map(create).transpose();
            received = receive(frames, len, &mut file);
        }

        let made = match (&folder, &received) {
            (Ok(folder), Ok(())) => file.and_then(|file| self.replace((folder, name), &draft, file, change)),
            _ => Ok(()),
        };
        discard();
        received.map(|()| folder.map(|folder| self.note_unsynced(folder)).and(made))
    }

    fn open_folder(&mut self, path: &[u8], makes_missing: bool) -> io::Result<OwnedFd> {
        match open(self.top, path, OFlags::DIRECTORY) {
            Err(error) if makes_missing && error.kind() == io::ErrorKind::NotFound && !path.is_empty() => {
                let (parent, name) = split(path);
                let parent = self.open_folder(parent, true)?;
                fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755))?;
                self.note_unsynced(parent);
                open(self.top, path, OFlags::DIRECTORY)
            }
            opened => opened,
        }
    }

    /// A new file's bytes are in `file`, which is called `draft`.
    fn replace(
        &mut self,
        (folder, name): (&OwnedFd, &[u8]),
        draft: &str,
        file: Option<File>,
        change: &Change,
    ) -> io::Result<()> {
        let before = stat(folder, name)?;
        if let (Some(file), Some((_, mode))) = (&file, &change.new) {
            let owner = before.map(|old| (Uid::from_raw(old.st_uid), Gid::from_raw(old.st_gid))).unzip();
            fs::fchown(file, owner.0, owner.1)?;
            fs::fchmod(file, Mode::from_raw_mode(*mode))?;
        }
        let stamp = |found: Stat| (found.st_ino, found.st_size, found.st_ctime, found.st_ctime_nsec);
        if identify(folder, name)? != change.expected || stat(folder, name)?.map(stamp) != before.map(stamp) {
            return Err(Errno::EXIST.into());
        }

        match (&change.new, file) {
            (Some((_, mode)), Some(mut file)) if change.is_in_place => {
                let mut target = File::from(open(folder, name, OFlags::WRONLY)?);
                file.rewind()?;
                let len = io::copy(&mut file, &mut target)?;
                target.set_len(len)?;
                fs::fchmod(&target, Mode::from_raw_mode(*mode))?;
                target.sync_all()?;
            }
            (_, Some(file)) => {
                fs::renameat(folder, draft, folder, name)?;
                // This and the close come after the rename, so that watchers also see a write under the file's own name.
                file.set_times(FileTimes::new().set_modified(SystemTime::now()))?;
                drop(file);
                // A program cannot be run while it is open for writing.
                match open(folder, name, OFlags::NONBLOCK) {
                    Ok(written) => self.note_unsynced(written),
                    Err(_) => self.unsynced = None,
                }
            }
            (Some((Kind::Symlink(target), _)), _) => {
                fs::symlinkat(&target[..], folder, draft)?;
                fs::renameat(folder, draft, folder, name)?;
            }
            (Some((_, mode)), _) => fs::mkdirat(folder, name, Mode::from_raw_mode(*mode))?,
            (None, _) if change.expected == Expected::Folder => {
                fs::unlinkat(folder, name, AtFlags::REMOVEDIR)?
            }
            (None, _) => fs::unlinkat(folder, name, AtFlags::empty())?,
        }
        Ok(())
    }
}

/// Takes `len` bytes of data, even once `file` has failed, so that the connection stays in step.
fn receive(
    frames: &mut Receiver<impl Read>,
    mut len: u64,
    file: &mut io::Result<Option<File>>,
) -> io::Result<()> {
    while len > 0 {
        let Some(Frame::Data(_)) = frames.receive::<()>()? else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        len = len.saturating_sub(frames.data().len() as u64);
        if let Ok(Some(open)) = file
            && let Err(error) = open.write_all(frames.data())
        {
            *file = Err(error);
        }
    }
    Ok(())
}

fn stat(folder: &OwnedFd, name: &[u8]) -> io::Result<Option<Stat>> {
    match fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        found => Ok(Some(found?)),
    }
}

fn identify(folder: &OwnedFd, name: &[u8]) -> io::Result<Expected> {
    let kind = match describe(folder, name.into()) {
        Err(Errno::NOENT) => return Ok(Expected::Nothing),
        entry => entry?.kind,
    };
    match kind {
        Kind::Folder => Ok(Expected::Folder),
        Kind::Symlink(target) => Ok(Expected::Symlink(target)),
        Kind::Special => Err(Errno::EXIST.into()),
        Kind::File(_) => {
            let mut file = File::from(open(folder, name, OFlags::NONBLOCK)?);
            let (mut hash, mut buffer) = (Sha256::new(), [0; 16 << 10]);
            while let len @ 1.. = file.read(&mut buffer)? {
                hash.update(&buffer[..len]);
            }
            Ok(Expected::File(hash.finalize().into()))
        }
    }
}
