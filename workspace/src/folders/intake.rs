//! Copying a folder of the host to a disk.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use protocol::tree::MAX_DEPTH;
use rootfs::{FolderEntry, FolderEntryKind};
use walkdir::WalkDir;

use super::baseline::Original;
use super::item::{Content, Item};
use super::rules::exclusions;
use super::survey::MAX_ENTRIES;
use crate::error::{Cannot, printable};
use crate::spec::MAX_DISK_MIB;
use crate::state::{Folder, Text, Volume};
use crate::{Error, ErrorKind, Progress, Result};

const LEAVE_OUT: &str = "Leave it out with --exclude.";

/// Writes the disk of the volume at `index`, with `spare_mib` free if it is writable. Whatever is at the
/// `withheld` paths is left out, under any name that it has.
pub fn copy_to_disk(
    (index, volume): (usize, &Volume),
    folder: &Folder,
    spare_mib: u32,
    withheld: &[&Path],
    progress: &dyn Progress,
) -> Result<()> {
    let second = UNIX_EPOCH.elapsed().map_or(0, |now| now.as_secs() as i64 - 1);
    let mut original = Original { second, ..Original::default() };
    let (entries, paths) = walk(volume, withheld, &mut original, progress)?;
    check_room(volume, &entries, spare_mib, folder)?;

    let open = |number: usize| {
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&paths[number])
    };
    let spare_mib = (!volume.read_only).then_some(spare_mib);
    let extents = rootfs::write_folder(&entries, open, &folder.bundle(index), spare_mib, progress);
    let extents = extents.map_err(|error| match error {
        rootfs::FolderError::Entry(number, error) => unreadable(&paths[number], &error),
        rootfs::FolderError::Disk(error) => error.into(),
    })?;
    for ((entry, path), extents) in entries.into_iter().zip(paths).zip(extents) {
        let item = match entry.kind {
            FolderEntryKind::Folder => Item::Folder,
            FolderEntryKind::File(_) => {
                Item::File { mode: entry.mode.into(), content: Content { extents, store: None } }
            }
            FolderEntryKind::Symlink(target) => Item::Symlink(target.into()),
        };
        original.entries.push((place_of(&path, volume), item));
    }
    if volume.read_only { Ok(()) } else { original.write(folder, index) }
}

fn place_of(path: &Path, volume: &Volume) -> Text {
    path.strip_prefix(&volume.source).unwrap_or(path).into()
}

/// Each entry, from the folder itself down, and its path.
fn walk(
    volume: &Volume,
    withheld: &[&Path],
    original: &mut Original,
    progress: &dyn Progress,
) -> Result<(Vec<FolderEntry>, Vec<PathBuf>)> {
    let (top, withheld) = (&volume.source, Vec::from_iter(withheld.iter().flat_map(|path| ways_to(path))));
    let (excluded, mut special) = (exclusions(volume)?, Vec::new());
    let (mut entries, mut paths, mut ancestors) = (Vec::new(), Vec::new(), Vec::new());

    let mut walk = WalkDir::new(top).into_iter();
    while let Some(next) = walk.next() {
        let next = next.map_err(|error| unwalkable(error, top))?;
        let (path, depth, is_folder) = (next.path(), next.depth(), next.file_type().is_dir());
        if depth > 0 && excluded.matched(path, is_folder).is_ignore() {
            is_folder.then(|| walk.skip_current_dir());
            continue;
        }
        let found = next.metadata().map_err(|error| unwalkable(error, path))?;
        if withheld.contains(&identity(&found)) {
            is_folder.then(|| walk.skip_current_dir());
            original.withheld.push(place_of(path, volume));
            continue;
        }
        let refuse = |why: &str| Error::invalid(format!("cannot copy {path:?}: {why}"), LEAVE_OUT);
        let text =
            |bytes: Vec<u8>| String::from_utf8(bytes).map_err(|_| refuse("its name or link is not UTF-8"));
        let kind = if is_folder {
            FolderEntryKind::Folder
        } else if found.is_file() {
            FolderEntryKind::File(found.len())
        } else if found.is_symlink() {
            let target = fs::read_link(path).map_err(|error| unreadable(path, &error))?;
            FolderEntryKind::Symlink(text(target.into_os_string().into_vec())?)
        } else {
            special.push(path.to_owned());
            continue;
        };
        if depth > MAX_DEPTH || entries.len() >= MAX_ENTRIES / 2 {
            return Err(refuse(&format!("a folder may have {} entries, {MAX_DEPTH} deep", MAX_ENTRIES / 2)));
        }
        ancestors.truncate(depth);
        entries.push(FolderEntry {
            parent: ancestors.last().copied(),
            name: text(next.file_name().as_bytes().into())?,
            kind,
            mode: (found.mode() & 0o777) as u16,
            modified: (found.mtime(), found.mtime_nsec() as u32),
            changed: (original.second, entries.len() as u32),
        });
        ancestors.push(entries.len() - 1);
        paths.push(next.into_path());
    }
    if let [first, rest @ ..] = &special[..] {
        let more = if rest.is_empty() { String::new() } else { format!(", and {} more", rest.len()) };
        progress.notice(&printable(&format!("sockets, pipes and devices are not copied: {first:?}{more}")));
    }
    match entries.first() {
        Some(FolderEntry { kind: FolderEntryKind::Folder, .. }) => Ok((entries, paths)),
        _ => Err(Error::invalid(format!("{top:?} is the state directory, or no folder"), "Give another.")),
    }
}

fn identity(found: &Metadata) -> (u64, u64) {
    (found.dev(), found.ino())
}

/// What is at `path`, and each symlink on the way there. A guest that could change one of those would choose
/// which of the host's files is the secret.
fn ways_to(path: &Path) -> Vec<(u64, u64)> {
    let (mut found, mut ahead) =
        (Vec::from_iter(path.metadata().as_ref().map(identity)), vec![path.to_owned()]);
    while let Some(path) = ahead.pop() {
        for part in path.ancestors() {
            if let (Ok(link), Ok(target)) = (part.symlink_metadata(), part.read_link())
                && !found.contains(&identity(&link))
            {
                found.push(identity(&link));
                ahead.push(part.with_file_name("").join(target));
            }
        }
    }
    found
}

fn unwalkable(error: walkdir::Error, near: &Path) -> Error {
    unreadable(error.path().unwrap_or(near), error.io_error().unwrap_or(&io::ErrorKind::Other.into()))
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound => Error::new(
            ErrorKind::Transient,
            format!("{path:?} changed while it was being copied"),
            "Try again, or leave it out with --exclude.",
        ),
        _ => {
            let error = Error::io(format_args!("cannot copy {path:?}"), error);
            Error::new(error.kind(), error, "Make it readable, or leave it out with --exclude.")
        }
    }
}

fn check_room(volume: &Volume, entries: &[FolderEntry], spare_mib: u32, folder: &Folder) -> Result<()> {
    let mib = entries.iter().map(FolderEntry::space).fold(0, u64::saturating_add).div_ceil(1 << 20);
    let free = rustix::fs::statvfs(folder.path()).cannot("measure the state directory")?;
    let free_mib = free.f_bavail.saturating_mul(free.f_frsize) >> 20;
    let (kind, limit) = if mib + u64::from(spare_mib) > MAX_DISK_MIB.into() {
        (ErrorKind::Permanent, format!("a disk holds at most {MAX_DISK_MIB} MiB with its free space"))
    } else if mib > free_mib && free.f_blocks > 0 {
        (ErrorKind::ResourceExhausted, format!("the state directory has {free_mib} MiB free"))
    } else {
        return Ok(());
    };
    let message = format!("the folder {} takes {mib} MiB, and {limit}", volume.source.display());
    Err(Error::new(kind, message, "Leave its large files out with --exclude."))
}
