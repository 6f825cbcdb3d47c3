//! The end that writes files. It trusts nothing that it is sent.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::fs::{
    chmodat, chownat, fchmod, fchown, futimens, linkat, mkdirat, openat, renameat, statat, symlinkat,
    unlinkat, utimensat,
};
use rustix::io::Errno;

use super::{Entry, Fault, Item, MAX_DEPTH, MAX_ENTRIES, Totals};
use crate::agent::Failure;
use crate::frame::{Frame, Receiver};

#[cfg(target_os = "linux")]
const UNNAMED: Option<OFlags> = Some(OFlags::TMPFILE);
#[cfg(target_os = "macos")]
const UNNAMED: Option<OFlags> = None;

const BLOCK: u64 = 4096;

const OWNER_ACCESS: u32 = 0o700;

/// How far the sender is trusted.
#[derive(Debug, Clone, Copy)]
pub struct Rules {
    owner: Option<(Uid, Gid)>,
    mode_mask: u32,
    /// The mode for everything, instead of the sender's.
    mode: Option<u32>,
    skips_links: bool,
    skips_name: Option<fn(&Path, &OsStr) -> bool>,
    follows_links: bool,
    allows_top_level_link: bool,
    max_bytes: u64,
}

impl Rules {
    /// For files from a guest. Nothing becomes setuid or setgid, and no symlink is ever followed.
    pub fn on_host(max_bytes: u64) -> Self {
        Self {
            owner: None,
            mode_mask: 0o1777,
            mode: None,
            skips_links: false,
            skips_name: None,
            follows_links: false,
            allows_top_level_link: true,
            max_bytes,
        }
    }

    /// For a sender that was told to `follow`, and so has no reason to send a symlink as the whole copy.
    pub fn following(self, follow: bool) -> Self {
        Self { allows_top_level_link: !follow, ..self }
    }

    /// Leaves out every symlink.
    pub fn skipping_links(self, skips_links: bool) -> Self {
        Self { skips_links, ..self }
    }

    /// Skips each entry, with everything under it, for which `test(folder, name)` is true.
    pub fn skipping_names(self, test: fn(&Path, &OsStr) -> bool) -> Self {
        Self { skips_name: Some(test), ..self }
    }

    /// Gives everything this mode, if there is one.
    pub fn with_mode(self, mode: Option<u32>) -> Self {
        Self { mode, ..self }
    }

    /// For files from the host. Symlinks to folders, such as `/lib`, are followed when folders are merged.
    pub fn in_guest(uid: u32, gid: u32) -> Self {
        let owner = Some((Uid::from_raw(uid), Gid::from_raw(gid)));
        Self {
            owner,
            mode_mask: 0o7777,
            mode: None,
            skips_links: false,
            skips_name: None,
            follows_links: true,
            allows_top_level_link: true,
            max_bytes: u64::MAX,
        }
    }
}

struct Writer<'a, R> {
    frames: &'a mut Receiver<R>,
    rules: Rules,
    /// The path of the entry being written, for errors and `skips_name`. It is never opened.
    path: PathBuf,
    totals: Totals,
}

/// Writes a tree at `target`, or inside it as `name` if it is a folder. Files are replaced whole or
/// not at all, and folders are merged.
pub fn receive(
    frames: &mut Receiver<impl Read>,
    target: &Path,
    name: Option<&OsStr>,
    rules: Rules,
) -> Result<Totals, Fault> {
    let mut writer = Writer { frames, rules, path: target.into(), totals: Totals::default() };
    let item = writer.next_item()?;
    let asks_for_folder = target.as_os_str().as_bytes().ends_with(b"/") && !matches!(item, Item::Folder(_));
    let (parent, name) = match (target.parent(), target.file_name()) {
        (Some(parent), Some(name)) if !(target.is_dir() || asks_for_folder) => (parent, name),
        _ => (target, name.unwrap_or(".".as_ref())),
    };

    writer.path = parent.into();
    let parent =
        writer.open_parent(&Path::new(".").join(parent)).map_err(|error| writer.local_error(error))?;
    writer.write_entry(item, parent.as_fd(), name, 0)?;
    Ok(writer.totals)
}

fn protocol_error(what: impl Into<String>) -> Fault {
    Fault::Link(io::Error::new(ErrorKind::InvalidData, what.into()))
}

impl<R: Read> Writer<'_, R> {
    fn local_error(&self, error: impl Into<io::Error>) -> Fault {
        Fault::Here(Failure::with(self.path.display(), error))
    }

    fn next_item(&mut self) -> Result<Item, Fault> {
        match self.frames.message()? {
            Item::Failed(failure) => Err(Fault::There(failure)),
            item => Ok(item),
        }
    }

    fn open_parent(&self, path: &Path) -> io::Result<File> {
        let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
        for folder in missing.into_iter().rev() {
            fs::create_dir_all(folder)?;
            self.set_owner(File::open(folder)?.as_fd())?;
        }
        File::open(path.join("."))
    }

    fn write_entry(
        &mut self,
        item: Item,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        depth: usize,
    ) -> Result<(), Fault> {
        if self.rules.skips_name.is_some_and(|skips| skips(&self.path, name)) {
            return self.discard(item);
        }

        self.path.push(name);
        self.totals.entries += 1;
        self.check_size()?;
        match item {
            Item::Symlink(..) if depth == 0 && !self.rules.allows_top_level_link => {
                return Err(protocol_error("it is a symlink"));
            }
            Item::Symlink(..) if self.rules.skips_links => {
                self.totals.entries -= 1;
                self.totals.skipped += 1;
            }
            Item::Folder(_) if depth == MAX_DEPTH => {
                return Err(protocol_error(format!("it is more than {MAX_DEPTH} folders deep")));
            }
            Item::Folder(entry) => self.write_folder(&entry, parent, name, depth)?,
            Item::File(entry) => self.write_file(&entry, parent, name)?,
            Item::Symlink(entry, target) => self.replace(
                parent,
                name,
                |name| symlinkat(&target[..], parent, name),
                |writer, (), name| {
                    let (uid, gid) = writer.rules.owner.unzip();
                    chownat(parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
                        .and_then(|()| utimensat(parent, name, &times(&entry), AtFlags::SYMLINK_NOFOLLOW))
                        .map_err(|error| writer.local_error(error))
                },
            )?,
            _ => return Err(protocol_error("expected a file, a folder or a symlink")),
        }
        self.path.pop();
        Ok(())
    }

    /// Reads past `item` and all that is in it. Its data counts against the limit, so a sender cannot go on for ever.
    fn discard(&mut self, item: Item) -> Result<(), Fault> {
        let opens = |item: &Item| u64::from(matches!(item, Item::Folder(_) | Item::File(_)));
        let mut open_items = opens(&item);
        while open_items > 0 {
            let cost = match self.frames.receive()?.ok_or(io::Error::from(ErrorKind::UnexpectedEof))? {
                Frame::Data(_) => BLOCK.max(self.frames.data().len() as u64),
                Frame::Message(Item::Failed(failure)) => return Err(Fault::There(failure)),
                Frame::Message(Item::End) => {
                    open_items -= 1;
                    0
                }
                Frame::Message(item) => {
                    open_items += opens(&item);
                    BLOCK
                }
            };
            self.rules.max_bytes = self.rules.max_bytes.saturating_sub(cost);
            self.check_size()?;
        }
        self.totals.skipped += 1;
        Ok(())
    }

    /// An existing folder keeps its mode and owner. If that mode denies its owner access, as an earlier copy may
    /// have left it, the mode is widened during the merge.
    fn write_folder(
        &mut self,
        entry: &Entry,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        depth: usize,
    ) -> Result<(), Fault> {
        let is_new = match mkdirat(parent, name, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true).map_err(|error| self.local_error(error))?,
        };
        // A target that the user made read-only stays so.
        let may_grant_access = !is_new && (depth > 0 || entry.mode & OWNER_ACCESS != OWNER_ACCESS);
        let original_mode = if may_grant_access { grant_owner_access(parent, name) } else { None };
        let merged = self.merge(parent, name, depth);
        let mode_restored =
            original_mode.map_or(Ok(()), |mode| chmodat(parent, name, mode, AtFlags::empty()));

        let folder = merged?;
        let finished = if is_new { self.set_metadata(folder.as_fd(), entry) } else { mode_restored };
        finished.map_err(|error| self.local_error(error))
    }

    /// Writes the items of the folder `name`, and returns it.
    fn merge(&mut self, parent: BorrowedFd<'_>, name: &OsStr, depth: usize) -> Result<OwnedFd, Fault> {
        let links = if self.rules.follows_links { OFlags::empty() } else { OFlags::NOFOLLOW };
        let folder = match openat(parent, name, links | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP) => {
                return Err(
                    self.local_error(io::Error::other("a file or a symlink is in the way of a folder"))
                );
            }
            opened => opened.map_err(|error| self.local_error(error))?,
        };
        loop {
            if self.totals.entries + self.totals.skipped > MAX_ENTRIES {
                return Err(protocol_error(format!("it has more than {MAX_ENTRIES} entries")));
            }
            let item = self.next_item()?;
            let name = match &item {
                Item::End => break,
                Item::Folder(child) | Item::File(child) | Item::Symlink(child, _) => child.name.clone(),
                _ => {
                    self.totals.skipped += 1;
                    continue;
                }
            };
            if matches!(&name[..], b"" | b"." | b"..") || name.contains(&b'/') {
                let shown = OsStr::from_bytes(&name[..name.len().min(255)]);
                return Err(protocol_error(format!("{shown:?} is not a file's name")));
            }
            self.write_entry(item, folder.as_fd(), OsStr::from_bytes(&name), depth + 1)?;
        }
        Ok(folder)
    }

    /// On the host a file gets its name only once it is whole, if the filesystem allows that. Then even
    /// a kill leaves nothing behind.
    fn write_file(&mut self, entry: &Entry, parent: BorrowedFd<'_>, name: &OsStr) -> Result<(), Fault> {
        let open = |name: &OsStr, flags| {
            openat(parent, name, flags | OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)
                .map(File::from)
        };
        let unnamed = UNNAMED.filter(|_| self.rules.owner.is_none()).map(|flag| open(".".as_ref(), flag));
        let Some(Ok(file)) = unnamed else {
            let create = |name: &OsStr| open(name, OFlags::CREATE | OFlags::EXCL);
            return self.replace(parent, name, create, |writer, file, _| writer.write_contents(&file, entry));
        };

        self.write_contents(&file, entry)?;
        let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
        self.replace(
            parent,
            name,
            |name| linkat(CWD, &unnamed, parent, name, AtFlags::SYMLINK_FOLLOW),
            |_, (), _| Ok(()),
        )
    }

    /// Creates an entry at `name`. If that exists, creates it under a temporary name and renames it once finished.
    fn replace<T>(
        &mut self,
        parent: BorrowedFd<'_>,
        name: &OsStr,
        create: impl Fn(&OsStr) -> rustix::io::Result<T>,
        finish: impl FnOnce(&mut Self, T, &OsStr) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut created_name = name.to_owned();
        let mut attempts = 0..1000;
        let made = loop {
            match (create(&created_name), attempts.next()) {
                (Err(Errno::EXIST), Some(attempt)) => {
                    created_name = format!(".microagent-copy-{attempt}").into()
                }
                (made, _) => break made.map_err(|error| self.local_error(error))?,
            }
        };

        let mut result = finish(self, made, &created_name);
        if result.is_ok() && created_name != name {
            result = renameat(parent, &created_name, parent, name).map_err(|error| self.local_error(error));
        }
        if result.is_err() {
            let _ = unlinkat(parent, &created_name, AtFlags::empty());
        }
        result
    }

    /// Writes the incoming data to `file`, and sets its metadata. Runs of zeros become holes.
    fn write_contents(&mut self, file: &File, entry: &Entry) -> Result<(), Fault> {
        let mut len = 0;
        let mut ends_in_hole = false;
        loop {
            match self.frames.receive()?.ok_or(io::Error::from(ErrorKind::UnexpectedEof))? {
                Frame::Data(_) if !self.frames.data().is_empty() => {}
                Frame::Message(Item::End) => break,
                Frame::Message(Item::Failed(failure)) => return Err(Fault::There(failure)),
                _ => return Err(protocol_error("expected a file's data")),
            }
            let data = self.frames.data();
            self.totals.bytes += data.len() as u64;
            self.check_size()?;
            ends_in_hole = data.chunks(BLOCK as usize).all(|block| block == [0; BLOCK as usize]);
            if !ends_in_hole {
                file.write_all_at(data, len).map_err(|error| self.local_error(error))?;
            }
            len += data.len() as u64;
        }

        if ends_in_hole {
            file.set_len(len).map_err(|error| self.local_error(error))?;
        }
        self.set_metadata(file.as_fd(), entry).map_err(|error| self.local_error(error))
    }

    /// Enforces `max_bytes`. Each entry counts as a block, since even an empty folder takes one.
    fn check_size(&self) -> Result<(), Fault> {
        if self.totals.bytes + self.totals.entries * BLOCK > self.rules.max_bytes {
            let mib = self.rules.max_bytes >> 20;
            return Err(protocol_error(format!(
                "it is over {mib} MiB, which is more than the guest can hold"
            )));
        }
        Ok(())
    }

    fn set_owner(&self, fd: BorrowedFd<'_>) -> rustix::io::Result<()> {
        self.rules.owner.map_or(Ok(()), |(uid, gid)| fchown(fd, Some(uid), Some(gid)))
    }

    /// Sets the owner, mode and times. The owner comes first, since changing it clears setuid.
    fn set_metadata(&self, fd: BorrowedFd<'_>, entry: &Entry) -> rustix::io::Result<()> {
        self.set_owner(fd)?;
        fchmod(fd, Mode::from_raw_mode((self.rules.mode.unwrap_or(entry.mode) & self.rules.mode_mask) as _))?;
        futimens(fd, &times(entry))
    }
}

/// Gives a folder's owner full access to it, if that is lacking and can be given. Returns the mode that it had.
fn grant_owner_access(parent: BorrowedFd<'_>, name: &OsStr) -> Option<Mode> {
    let found = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    let mode = Mode::from_raw_mode(found.st_mode);
    if FileType::from_raw_mode(found.st_mode) != FileType::Directory || mode.contains(Mode::RWXU) {
        return None;
    }
    chmodat(parent, name, mode | Mode::RWXU, AtFlags::empty()).ok().map(|()| mode)
}

fn times(entry: &Entry) -> Timestamps {
    let time = Timespec { tv_sec: entry.modified.0, tv_nsec: entry.modified.1.min(999_999_999).into() };
    Timestamps { last_access: time, last_modification: time }
}
