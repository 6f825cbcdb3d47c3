//! Copying a folder of the host to a disk.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use base::Progress;
use base::text::printable;
use rootfs::{FolderEntry, FolderEntryKind};

use super::baseline::Original;
use super::item::{Content, Item};
use super::report::summarize_paths;
use super::select_files::{Bytes, CopyRules, Selection, select, unreadable};
use crate::config::{MAX_DISK_MIB, StoredVolume, Text};
use crate::error::Cannot;
use crate::state::WorkspaceDir;
use crate::{Error, ErrorKind, Result};

/// Writes the disk of the volume at `index`, with `spare_mib` free if it is writable.
pub fn copy_to_disk(
    (index, volume): (usize, &StoredVolume),
    rules: &CopyRules,
    folder: &WorkspaceDir,
    spare_mib: u32,
    progress: &dyn Progress,
) -> Result<()> {
    let mut selection = select(volume, rules)?;
    for notice in notices(&mut selection, volume) {
        progress.notice(&printable(&notice));
    }
    let Selection { mut entries, origins, withheld, heads, commits, stamps, ignored, .. } = selection;
    check_room(volume, &entries, spare_mib, folder)?;

    let second = UNIX_EPOCH.elapsed().map_or(0, |now| now.as_secs() as i64 - 1);
    for (entry, number) in entries.iter_mut().zip(0..) {
        entry.changed = (second, number);
    }
    let open = |number: usize| -> io::Result<Box<dyn Read>> {
        Ok(match &origins[number].1 {
            Bytes::Memory(bytes) => Box::new(&bytes[..]),
            Bytes::File(path) => Box::new(
                File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?,
            ),
        })
    };
    let spare_mib = (!volume.read_only).then_some(spare_mib);
    let extents = rootfs::write_folder(&entries, open, &folder.bundle(index), spare_mib, progress);
    let extents = extents.map_err(|error| match error {
        rootfs::FolderError::Entry(number, error) => {
            unreadable(&volume.top().join(&origins[number].0), &error)
        }
        rootfs::FolderError::Disk(error) => error.into(),
    })?;
    if volume.read_only {
        return Ok(());
    }

    let mut original = Original {
        second,
        stamps,
        entries: Vec::new(),
        withheld: withheld.into_iter().map(Text::from).collect(),
        ignored: ignored.into_iter().map(Text::from).collect(),
        commits: commits.into_iter().map(|(place, commit)| (place.into(), commit)).collect(),
        heads: heads.into_iter().map(|(place, head)| (place.into(), head)).collect(),
    };
    for ((entry, (place, _)), extents) in entries.into_iter().zip(origins).zip(extents) {
        let item = match entry.kind {
            FolderEntryKind::Folder => Item::Folder,
            FolderEntryKind::File(_) => {
                Item::File { mode: entry.mode.into(), content: Content { extents, store: None } }
            }
            FolderEntryKind::Symlink(target) => Item::Symlink(Text::of(target)),
        };
        original.entries.push((place.into(), item));
    }
    original.write(folder, index)
}

/// How the copy differs from the folder, beyond what was asked for.
fn notices(selection: &mut Selection, volume: &StoredVolume) -> Vec<String> {
    // Only the first few are named, and a path near the top says more than a cache deep inside.
    selection.left_out.sort_by_key(|path| path.components().count());
    let named = |paths: &[PathBuf]| summarize_paths(paths.iter().map(PathBuf::as_path));
    let source = volume.source.display();

    let mut notices = std::mem::take(&mut selection.repository_faults);
    if let Some(paths) = named(&selection.left_out) {
        notices.push(format!(
            "copied {source} without its ignored and .env files: {paths}. --include PATTERN brings one in"
        ));
    }
    if let Some(paths) = named(&selection.special) {
        notices.push(format!("copied {source} without its sockets, pipes and devices: {paths}"));
    }
    if let Some(paths) = named(&selection.filtered) {
        notices.push(format!(
            "git filters such as LFS stay on the host, so the guest's git takes these as unchanged: {paths}. \
             `microagent sync` brings changes to them back"
        ));
    }
    notices
}

fn check_room(
    volume: &StoredVolume,
    entries: &[FolderEntry],
    spare_mib: u32,
    folder: &WorkspaceDir,
) -> Result<()> {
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
