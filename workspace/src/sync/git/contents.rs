//! The `.git` that a guest gets: a whole repository in one folder, whatever the layout on the host.
//!
//! Tools keep keys and tokens in `.git` under names of their own, so only the files that git needs go in.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use walkdir::WalkDir;

use super::config::{for_guest, without_credentials};
use super::reftable::{self, References};
use super::repository::{Repository, read_file};
use crate::sync::select_files::Source;

/// What all the working trees of a repository share.
const SHARED: [&str; 6] = ["refs", "packed-refs", "shallow", "info", "logs", "rr-cache"];

/// The parts of `SHARED` that each working tree has its own copy of.
const NOT_SHARED: [&str; 5] =
    ["logs/HEAD", "refs/bisect", "refs/worktree", "refs/rewritten", "info/sparse-checkout"];

/// The name prefixes of the other files of one working tree: its index, and any operation that is under way.
const OWN: [&str; 13] = [
    "HEAD",
    "index",
    "sharedindex.",
    "ORIG_HEAD",
    "MERGE_",
    "AUTO_MERGE",
    "SQUASH_MSG",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "BISECT_",
    "rebase-",
    "sequencer",
];

/// Content that is stored by its hash. It is read only as it is written to the disk.
const OBJECT_STORES: [&str; 3] = ["objects", "lfs/objects", "annex/objects"];

/// The most bytes that are held in memory, for everything outside `OBJECT_STORES`.
const MAX_BYTES: u64 = 1 << 30;

/// Paths from the top of `.git`. A folder that holds something may be missing.
pub type Contents = BTreeMap<PathBuf, Source>;

/// `borrowed_objects` is the relative path from its `objects` to a copy that the guest already has.
pub fn contents(repository: &Repository, borrowed_objects: Option<&Path>) -> io::Result<Contents> {
    let Repository { git_dir, common_dir, .. } = repository;
    let mut files = Files { contents: Contents::new(), room: MAX_BYTES };

    // References are read before objects are listed, so that a commit made meanwhile leaves none dangling.
    for name in SHARED {
        files.add(common_dir, name.as_ref(), true)?;
    }
    if repository.is_linked_worktree() {
        files.contents.retain(|path, _| !NOT_SHARED.iter().any(|own| path.starts_with(own)));
        NOT_SHARED.iter().try_for_each(|name| files.add(git_dir, name.as_ref(), true))?;
    }
    for entry in git_dir.read_dir()? {
        let name = entry?.file_name();
        if OWN.iter().any(|start| name.as_bytes().starts_with(start.as_bytes())) {
            files.add(git_dir, name.as_ref(), true)?;
        }
    }
    if repository.uses_reftable() {
        files.replace_references(references(repository)?)?;
    }

    match borrowed_objects {
        Some(path) => files.set("objects/info/alternates", [path.as_os_str().as_bytes(), b"\n"].concat()),
        None => OBJECT_STORES.iter().try_for_each(|name| files.add(common_dir, name.as_ref(), false))?,
    }
    files.set("config", for_guest(repository)?);
    files.add_users_excludes(repository);
    for folder in ["objects", "refs", "hooks"] {
        files.contents.entry(folder.into()).or_insert(Source::NewFolder);
    }
    Ok(files.contents)
}

pub fn references(repository: &Repository) -> io::Result<References> {
    let mut references = reftable::read_stack(&repository.common_dir)?;
    if repository.is_linked_worktree() {
        let is_shared = |name: &[u8]| {
            name.starts_with(b"refs/") && !NOT_SHARED.iter().any(|own| name.starts_with(own.as_bytes()))
        };
        references.retain(|name, _| is_shared(name));
        references.extend(reftable::read_stack(&repository.git_dir)?);
    }
    Ok(references)
}

struct Files {
    contents: Contents,
    room: u64,
}

impl Files {
    fn set(&mut self, path: impl Into<PathBuf>, bytes: Vec<u8>) {
        self.contents.insert(path.into(), Source::Bytes(bytes));
    }

    /// Adds whatever is at `name` in `folder`. Other git commands may be making and removing files there.
    fn add(&mut self, folder: &Path, name: &Path, reads_now: bool) -> io::Result<()> {
        for entry in WalkDir::new(folder.join(name)).follow_root_links(false) {
            let (found, path) = match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
                Err(error)
                    if error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::NotFound) =>
                {
                    continue;
                }
                entry => entry?,
            };

            let inside = path.strip_prefix(folder).unwrap_or(&path).to_owned();
            let file_name = path.file_name().unwrap_or_default().as_bytes();
            let is_unfinished = file_name.ends_with(b".lock") || !reads_now && file_name.starts_with(b"tmp_");
            if is_unfinished && found.is_file() || inside.ends_with("info/http-alternates") {
                continue;
            }

            if !(reads_now && found.is_file()) {
                self.contents.insert(inside, Source::Host(path, found.into()));
            } else if let Some(bytes) = read_file(&path, self.room)? {
                self.room -= bytes.len() as u64;
                // `git pull URL` writes its arguments to the logs.
                let bytes = if inside.starts_with("logs") { without_credentials(&bytes) } else { bytes };
                self.contents.insert(inside, Source::Changed(bytes, found.into()));
            }
        }
        Ok(())
    }

    /// Writes references as git does without reftables.
    fn replace_references(&mut self, references: References) -> io::Result<()> {
        self.contents.retain(|path, _| !path.starts_with("refs"));
        let mut packed = Vec::new();
        for (name, value) in references {
            let path = Path::new(OsStr::from_bytes(&name));
            let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
            let is_top_level = name.iter().all(|byte| byte.is_ascii_uppercase() || *byte == b'_');
            if name.is_empty() || !is_plain || !(is_top_level || name.starts_with(b"refs/")) {
                return Err(io::Error::other(format!("its reftable holds the name {path:?}")));
            }
            if is_top_level || value.starts_with(b"ref: ") {
                self.set(path, [&value[..], b"\n"].concat());
            } else {
                packed.extend([&value[..], b" ", &name, b"\n"].concat());
            }
        }
        self.set("packed-refs", packed);
        Ok(())
    }

    /// The guest's git should ignore what the host's does. A repository's own setting could name any of the
    /// host's files, so it is not followed.
    fn add_users_excludes(&mut self, repository: &Repository) {
        let Some((path, true)) = repository.excludes_file() else { return };
        let Ok(Some(users)) = read_file(&path, self.room) else { return };
        let own = match self.contents.remove(Path::new("info/exclude")) {
            Some(Source::Changed(bytes, _)) => bytes,
            _ => Vec::new(),
        };
        self.set("info/exclude", [&users[..], b"\n", &own].concat());
    }
}
