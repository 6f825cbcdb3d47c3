//! The disk that a builder reads: the context, the Dockerfile and the builder's settings.
//!
//! No symlink is followed. One that leads out of the context is copied as a link, and leads nowhere in the builder.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use base::{Digest, Progress};
use rootfs::{FolderEntry, FolderEntryKind, FolderError};

use super::dockerfile::Dockerfile;
use super::dockerignore::Dockerignore;
use super::withheld::Withheld;
use crate::spec::BuildPlan;
use crate::sync::HostTree;
use crate::{Error, Result};

pub const MOUNTPOINT: &str = "/build";
pub const CONTEXT: &str = "context";
pub const DOCKERFILE_FOLDER: &str = "dockerfile";

const MAX_FILES: usize = 2_000_000;
const MAX_CONTEXT_GIB: u64 = 16;

/// A file that changed this recently could change again and keep its times.
const TIMESTAMP_RESOLUTION_SECONDS: i64 = 2;

pub struct Inputs {
    pub dockerfile: Dockerfile,
    /// The context itself, and then what is in it. A folder comes before its contents.
    files: Vec<ContextFile>,
    /// Changes whenever the build's result could, but for its base images. Absent if that cannot be known.
    pub fingerprint: Option<Digest>,
}

struct ContextFile {
    path: PathBuf,
    /// The index of its folder.
    parent: Option<usize>,
    metadata: Metadata,
}

impl Inputs {
    pub fn gather(
        dockerfile: Dockerfile,
        plan: &BuildPlan,
        withheld: &Withheld,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let now = UNIX_EPOCH.elapsed().map_or(0, |now| now.as_secs() as i64);
        let files = list(&plan.context, &dockerfile.ignore, withheld, progress)?;

        let network = &plan.builder.connectivity;
        let secrets: Vec<_> = network.secrets.iter().map(|secret| &secret.name).collect();
        let settings = (&plan.args, &plan.target, network.mode, secrets);
        let mut state = format!("{:?}", (&dockerfile.text, &dockerfile.ignore_text, settings));
        for ContextFile { path, metadata, .. } in &files {
            let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
            state += &format!("{:?}", (path, metadata.ino(), metadata.mode(), metadata.len(), times));
        }
        let is_settled = files.iter().all(|file| file.metadata.ctime() < now - TIMESTAMP_RESOLUTION_SECONDS);
        let fingerprint = (is_settled && !dockerfile.may_download()).then(|| Digest::of(state));
        Ok(Self { dockerfile, files, fingerprint })
    }

    /// `settings` are files for the top of the disk, by name.
    pub fn write_disk(
        &self,
        disk: &Path,
        settings: &[(&str, String)],
        progress: &dyn Progress,
    ) -> Result<()> {
        // The top of the disk comes first, so each file of the context is at its index plus one.
        let mut entries = vec![generated(None, "", FolderEntryKind::Folder)];
        for file in &self.files {
            entries.push(file.entry().map_err(|error| unreadable(&file.path, &error))?);
        }
        let dockerfile_folder = entries.len();
        entries.push(generated(Some(0), DOCKERFILE_FOLDER, FolderEntryKind::Folder));

        // BuildKit applies the patterns too, and prefers a file that is named for the Dockerfile.
        let Dockerfile { name, text, ignore_text, .. } = &self.dockerfile;
        let mut texts = vec![(dockerfile_folder, name.clone(), text)];
        texts.push((dockerfile_folder, format!("{name}.dockerignore"), ignore_text));
        texts.extend(settings.iter().map(|(name, text)| (0, name.to_string(), text)));
        let first_text = entries.len();
        for (parent, name, text) in &texts {
            entries.push(generated(Some(*parent), name, FolderEntryKind::File(text.len() as u64)));
        }

        let open = |index: usize| -> io::Result<Box<dyn Read>> {
            Ok(match index.checked_sub(first_text) {
                Some(index) => Box::new(texts[index].2.as_bytes()),
                None => Box::new(self.files[index - 1].open()?),
            })
        };
        rootfs::write_folder(&entries, open, disk, None, progress).map(drop).map_err(|error| match error {
            FolderError::Entry(index, error) => {
                let file = self.files.get(index.wrapping_sub(1));
                unreadable(file.map_or(name.as_ref(), |file| &file.path), &error)
            }
            FolderError::Disk(error) => error.into(),
        })
    }
}

impl ContextFile {
    /// Its length on the disk is already fixed, so a file that has changed would be cut short.
    fn open(&self) -> io::Result<File> {
        let file = HostTree::open_file(&self.path)?;
        let stamp = |file: &Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        if stamp(&file.metadata()?) != stamp(&self.metadata) {
            return Err(io::Error::other("it changed while the context was being copied"));
        }
        Ok(file)
    }

    fn entry(&self) -> io::Result<FolderEntry> {
        let Self { path, parent, metadata } = self;
        let kind = if metadata.is_symlink() {
            FolderEntryKind::Symlink(fs::read_link(path)?.into_os_string().into_vec())
        } else if metadata.is_dir() {
            FolderEntryKind::Folder
        } else {
            FolderEntryKind::File(metadata.len())
        };
        let name = if parent.is_some() { path.file_name().unwrap_or_default() } else { CONTEXT.as_ref() };
        let modified = (metadata.mtime(), metadata.mtime_nsec() as u32);
        Ok(FolderEntry {
            parent: Some(parent.map_or(0, |index| index + 1)),
            name: name.as_bytes().into(),
            kind,
            mode: (metadata.mode() & 0o7777) as u16,
            modified,
            changed: modified,
        })
    }
}

/// BuildKit takes a file with the same size and time as before to be unchanged, so these have the time of the build.
fn generated(parent: Option<usize>, name: &str, kind: FolderEntryKind) -> FolderEntry {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let modified = (now.as_secs() as i64, now.subsec_nanos());
    FolderEntry { parent, name: name.into(), kind, mode: 0o755, modified, changed: modified }
}

fn list(
    top: &Path,
    ignore: &Dockerignore,
    withheld: &Withheld,
    progress: &dyn Progress,
) -> Result<Vec<ContextFile>> {
    let (mut files, mut total_len) = (Vec::new(), 0u64);
    // For each folder above the current entry: its index in `files`, and the pattern that decided for it.
    let mut above: Vec<(usize, Option<usize>)> = Vec::new();
    let mut walk = walkdir::WalkDir::new(top).sort_by_file_name().into_iter();
    while let Some(entry) = walk.next() {
        let entry = match entry {
            Ok(entry) => entry,
            // An ignored folder is entered only in case an exception names something in it.
            Err(_) if above.last().is_some_and(|(_, decision)| ignore.excludes(*decision)) => continue,
            Err(error) => {
                let path = PathBuf::from(error.path().unwrap_or(top));
                return Err(unreadable(&path, &error.into()));
            }
        };
        above.truncate(entry.depth());
        let (parent, inherited) = above.last().copied().unzip();
        let relative = entry.path().strip_prefix(top).unwrap_or(entry.path()).to_string_lossy();
        let decision = inherited.and_then(|inherited| ignore.decide(&relative, inherited));

        let kind = entry.file_type();
        let is_ignored =
            ignore.excludes(decision) && !(kind.is_dir() && ignore.may_include_inside(&relative, decision));
        let is_special = !(kind.is_dir() || kind.is_file() || kind.is_symlink());
        let metadata = match is_ignored || is_special {
            true => None,
            false => Some(entry.metadata().map_err(|error| unreadable(entry.path(), &error.into()))?),
        };
        let is_withheld = parent.is_some() && metadata.as_ref().is_some_and(|found| withheld.contains(found));
        if is_withheld {
            progress.notice(&format!(
                "{relative:?} holds a secret or microagent's state, so it is left out of the context"
            ));
        }
        let Some(metadata) = metadata.filter(|_| !is_withheld) else {
            if kind.is_dir() {
                walk.skip_current_dir();
            }
            continue;
        };

        total_len = total_len.saturating_add(metadata.len());
        check_size(files.len() + 1, total_len)?;
        above.push((files.len(), decision));
        files.push(ContextFile { path: entry.into_path(), parent, metadata });
    }
    Ok(files)
}

fn check_size(count: usize, len: u64) -> Result<()> {
    if count > MAX_FILES || len > MAX_CONTEXT_GIB << 30 {
        let message = format!("the context has over {MAX_FILES} files or {MAX_CONTEXT_GIB} GiB");
        return Err(Error::invalid(message, "List what the build does not need in a .dockerignore."));
    }
    Ok(())
}

fn unreadable(path: &Path, error: &io::Error) -> Error {
    let failure = Error::io(format_args!("cannot read {}", path.display()), error);
    Error::new(failure.kind(), failure, "Check it and build again, or list it in a .dockerignore.")
}
