//! Choosing what goes into a guest's copy of a folder.

mod repositories;

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::UNIX_EPOCH;

use protocol::tree::MAX_DEPTH;
use rootfs::{FolderEntry, FolderEntryKind};

use self::repositories::Checkout;
use super::git;
use super::guest_changes::MAX_ENTRIES;
use super::rules::{Ignores, Patterns, is_dotenv};
use crate::config::StoredVolume;
use crate::state::Definition;
use crate::{Error, ErrorKind, Result};

/// Where an entry of the copy comes from.
pub enum Source {
    /// What is at this path.
    Host(PathBuf, Box<Metadata>),
    /// A file of the host, with these bytes.
    Changed(Vec<u8>, Box<Metadata>),
    /// A file that the host does not have.
    Bytes(Vec<u8>),
    NewFolder,
}

/// Something that the guest mounts, perhaps inside the copy.
struct Mount {
    point: PathBuf,
    is_file: bool,
}

/// What decides the contents of a workspace's copies, besides each volume's own patterns.
pub struct CopyRules {
    /// Whatever is at these paths is left out, under any name that it has.
    withheld: Vec<PathBuf>,
    mounts: Vec<Mount>,
}

impl CopyRules {
    /// The sources of the workspace's secrets are withheld, besides the `private` paths.
    pub fn new<'a>(definition: &'a Definition, private: impl Iterator<Item = &'a Path>) -> Result<Self> {
        let withheld = definition.connectivity.source_files().chain(private).map(PathBuf::from).collect();
        let extras = definition.extras.for_init(&definition.volumes)?;
        let in_memory = extras.tmpfs.into_iter().map(|tmpfs| (tmpfs.mountpoint, false));
        let on_disks = definition.volumes.iter().map(|volume| (volume.mountpoint.clone(), volume.is_file));
        let mounts = on_disks.chain(in_memory).map(|(point, is_file)| Mount { point: point.into(), is_file });
        Ok(Self { withheld, mounts: mounts.collect() })
    }

    pub fn withheld_identities(&self) -> Vec<(u64, u64)> {
        let backups = self.withheld.iter().flat_map(|path| backups_of(path));
        let backups = backups
            .filter_map(|path| Some(identity(&path.symlink_metadata().ok().filter(Metadata::is_file)?)));
        self.withheld.iter().flat_map(|path| identities_along(path)).chain(backups).collect()
    }

    /// Returns a test for whether a path of the host is withheld, or is inside a folder that is.
    pub fn withheld_test(&self) -> impl FnMut(&Path) -> bool {
        let (identities, mut verdicts) = (self.withheld_identities(), HashMap::new());
        let is_withheld = move |path: &Path| {
            self.withheld.iter().any(|withheld| withheld == path)
                || path.symlink_metadata().is_ok_and(|found| identities.contains(&identity(&found)))
        };
        move |path| {
            path.ancestors().any(|path| *verdicts.entry(path.to_owned()).or_insert_with(|| is_withheld(path)))
        }
    }
}

/// Where a file's bytes are.
pub enum Bytes {
    File(PathBuf),
    Memory(Vec<u8>),
}

/// A copy that has yet to be written. Its paths are from the top of the folder.
#[derive(Default)]
pub struct Selection {
    /// Each folder comes before what is in it.
    pub entries: Vec<FolderEntry>,
    /// The path and the bytes of each of `entries`.
    pub origins: Vec<(PathBuf, Bytes)>,
    /// For each of `entries`, a number that any later change to it on the host alters. It is absent for one that changed
    /// so lately that the next change could have the same time.
    pub stamps: Vec<Option<u64>>,
    /// The bare repositories, if only changes are being selected.
    pub git_dirs: Vec<PathBuf>,
    /// The folders that no rule leaves out, and that are not copied only because nothing in them is.
    pub emptied_folders: Vec<PathBuf>,
    /// What a sync must never write: secrets' sources, `.env` files and the state directory.
    pub withheld: Vec<PathBuf>,
    /// What `--include` would have brought in.
    pub left_out: Vec<PathBuf>,
    /// Each path that was left out by a rule of git's, or as a `.env` file.
    pub ignored: Vec<PathBuf>,
    /// Sockets, pipes and devices.
    pub special: Vec<PathBuf>,
    /// Files that the host's git stores through a filter, which the guest's git lacks.
    pub filtered: Vec<PathBuf>,
    /// What each repository has checked out.
    pub heads: Vec<(PathBuf, String)>,
    /// The commit that each of those is at.
    pub commits: Vec<(PathBuf, String)>,
    /// Why a repository will not work in the guest, with the remedy.
    pub repository_faults: Vec<String>,
}

/// The rules that apply to everything in one folder.
#[derive(Clone, Default)]
struct Scope {
    checkout: Option<Rc<Checkout>>,
    ignores: Ignores,
    /// The patterns of the files that have a filter.
    filters: Ignores,
    is_ignored: bool,
    is_included: bool,
}

impl Scope {
    fn tracks(&self, path: &Path) -> bool {
        self.checkout.as_ref().is_some_and(|checkout| checkout.index.tracks(path))
    }

    fn hide_from_git(&self, path: &Path) {
        if let Some(checkout) = &self.checkout
            && checkout.index.tracks(path)
        {
            checkout.hidden.borrow_mut().push(path.into());
        }
    }
}

struct Walk<'a> {
    top: &'a Path,
    patterns: Patterns,
    /// The device and inode of each thing that must be left out, under any name.
    withheld: Vec<(u64, u64)>,
    now: i64,
    /// The paths to look for changes at. With `None`, this selects a whole copy, with its git directories.
    wanted: Option<&'a [PathBuf]>,
    /// These count as ignored too.
    once_ignored: &'a HashSet<PathBuf>,
    selection: Selection,
}

/// Some filesystems keep times only to two seconds.
const TIME_RESOLUTION_SECONDS: i64 = 2;

pub fn select(volume: &StoredVolume, rules: &CopyRules) -> Result<Selection> {
    walk(volume, rules, None, &HashSet::new())
}

/// Selects what is at and under the `wanted` paths, and the folders that lead to them, but nothing of git's own.
pub fn select_changes(
    volume: &StoredVolume,
    rules: &CopyRules,
    wanted: &[PathBuf],
    once_ignored: &HashSet<PathBuf>,
) -> Result<Selection> {
    walk(volume, rules, Some(wanted), once_ignored)
}

fn walk(
    volume: &StoredVolume,
    rules: &CopyRules,
    wanted: Option<&[PathBuf]>,
    once_ignored: &HashSet<PathBuf>,
) -> Result<Selection> {
    let top = volume.top();
    let mut walk = Walk {
        top,
        patterns: Patterns::of(volume)?,
        withheld: rules.withheld_identities(),
        wanted,
        once_ignored,
        now: UNIX_EPOCH.elapsed().map_or(0, |now| now.as_secs() as i64),
        selection: Selection::default(),
    };
    let found = volume.source.metadata().map_err(|error| unreadable(&volume.source, &error))?;
    if walk.withheld.contains(&identity(&found)) {
        let message = format!("{:?} is the state directory or a secret's source", volume.source);
        return Err(Error::invalid(message, "Give another. --secret-deliver puts a secret in the guest."));
    }

    let source = Source::Host(volume.source.clone(), found.into());
    if volume.is_file {
        walk.push(None, top, Source::NewFolder)?;
        walk.push(Some(0), &volume.source, source)?;
    } else {
        walk.push(None, top, source)?;
        walk.add_top()?;
        for mount in &rules.mounts {
            if let Ok(place) = mount.point.strip_prefix(&volume.mountpoint) {
                walk.add_mount_point(place, mount.is_file)?;
            }
        }
    }
    Ok(walk.selection)
}

impl Walk<'_> {
    fn inside_top(&self, path: &Path) -> PathBuf {
        path.strip_prefix(self.top).unwrap_or(path).into()
    }

    fn add_top(&mut self) -> Result<()> {
        let top = self.top;
        if git::is_git_dir_at(top) {
            return self.add_bare_repository(0, top);
        }
        let checkout = git::working_tree(top).and_then(|root| self.open_checkout(root));
        let repository = checkout.as_ref().map(|checkout| &checkout.repository);
        let ignores = Ignores::of_source(top, repository);
        let filters = checkout.as_ref().map(|checkout| checkout.own_filters()).unwrap_or_default();
        self.add_children(0, top, Scope { checkout, ignores, filters, ..Scope::default() }, None)
    }

    /// `outer` is the repository around this folder's own.
    fn add_children(
        &mut self,
        parent: usize,
        folder: &Path,
        mut scope: Scope,
        outer: Option<&Checkout>,
    ) -> Result<()> {
        let list = || -> io::Result<Vec<OsString>> {
            fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
        };
        let place = self.inside_top(folder);
        let mut names =
            match self.wanted.filter(|wanted| !wanted.iter().any(|wanted| place.starts_with(wanted))) {
                Some(wanted) => wanted
                    .iter()
                    .filter_map(|path| Some(path.strip_prefix(&place).ok()?.iter().next()?.into()))
                    .collect(),
                None => list().map_err(|error| unreadable(folder, &error))?,
            };
        names.sort_unstable();
        names.dedup();
        if let Some(checkout) = &scope.checkout
            && names.iter().any(|name| name == ".gitattributes")
        {
            scope.filters = checkout.add_filters(&scope.filters, folder, &folder.join(".gitattributes"));
        }

        for name in names.iter().filter(|name| *name != ".git") {
            self.add_child(parent, &folder.join(name), &scope)?;
        }
        match &scope.checkout {
            Some(checkout)
                if checkout.repository.root == folder && !scope.is_ignored && self.wanted.is_none() =>
            {
                self.add_dot_git(parent, checkout, outer)
            }
            _ => Ok(()),
        }
    }

    fn add_child(&mut self, parent: usize, path: &Path, outer: &Scope) -> Result<()> {
        let found = match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            found => found.map_err(|error| unreadable(path, &error))?,
        };

        let is_folder = found.is_dir();
        let is_tracked = outer.tracks(path);
        let is_withheld = self.withheld.contains(&identity(&found));
        if is_withheld && is_tracked && found.is_file() && self.copies_history(outer) {
            let message = format!(
                "{path:?} is a secret's source, and git tracks it, so its history would give it to the guest"
            );
            return Err(Error::invalid(
                message,
                "Keep the secret in a file that git does not track, or add --exclude .git.",
            ));
        }
        if self.patterns.excludes(path, is_folder) {
            outer.hide_from_git(path);
            return Ok(());
        }
        if is_withheld {
            outer.hide_from_git(path);
            self.selection.withheld.push(self.inside_top(path));
            return Ok(());
        }

        let is_named = self.patterns.includes(path, is_folder);
        let mut scope = outer.clone();
        scope.is_included = is_named.unwrap_or(outer.is_included);
        let was_ignored = || path.strip_prefix(self.top).is_ok_and(|place| self.once_ignored.contains(place));
        scope.is_ignored = !scope.is_included
            && (outer.is_ignored || outer.ignores.matches(path, is_folder) || was_ignored());
        let is_secret = is_dotenv(path.file_name().unwrap_or_default().as_bytes()) && is_named != Some(true);
        let is_unwanted = !is_tracked && (is_secret || scope.is_ignored);
        let may_hold_included = is_folder && self.patterns.may_include_inside(path);
        if is_unwanted && !may_hold_included {
            if is_secret {
                self.selection.withheld.push(self.inside_top(path));
            }
            self.selection.left_out.push(self.inside_top(path));
            self.selection.ignored.push(self.inside_top(path));
            return Ok(());
        }
        scope.is_ignored |= is_unwanted;

        if found.is_file() && is_tracked && outer.filters.matches(path, false) {
            outer.hide_from_git(path);
            self.selection.filtered.push(self.inside_top(path));
        }
        let left_out_before = self.selection.left_out.len();
        let Some(index) = self.push(Some(parent), path, Source::Host(path.into(), found.into()))? else {
            return Ok(());
        };
        if is_folder {
            self.add_folder(index, path, scope, is_tracked)?;
        }

        // A folder of which nothing is copied, such as a cache that ignores itself, is named as a whole.
        let is_all_left_out = self.selection.entries.len() == index + 1
            && (is_unwanted || self.selection.left_out.len() > left_out_before);
        if is_all_left_out {
            self.selection.entries.pop();
            self.selection.origins.pop();
            self.selection.stamps.pop();
            self.selection
                .emptied_folders
                .extend((!is_unwanted).then(|| path.strip_prefix(self.top).unwrap_or(path).into()));
            self.selection.left_out.truncate(left_out_before);
            self.selection.left_out.push(self.inside_top(path));
        }
        Ok(())
    }

    fn add_folder(&mut self, index: usize, folder: &Path, mut scope: Scope, is_tracked: bool) -> Result<()> {
        // A repository that another tracks as plain files, such as a test's, is copied as it is.
        if !is_tracked && git::is_git_dir_at(folder) {
            return self.add_bare_repository(index, folder);
        }
        let outer = scope.checkout.clone();
        if folder.join(".git").symlink_metadata().is_ok() {
            scope.checkout = self.open_checkout(folder);
            if let Some(checkout) = &scope.checkout {
                scope.ignores = Ignores::of_repository(&checkout.repository);
                scope.filters = checkout.own_filters();
                scope.is_ignored &= !is_tracked;
            }
        }
        scope.ignores = scope.ignores.inside(folder);
        self.add_children(index, folder, scope, outer.as_deref())
    }

    /// Makes whatever is missing for something else to be mounted at `place`. If the guest made it, that would be a
    /// change to the folder, and it could not in a read-only one.
    fn add_mount_point(&mut self, place: &Path, is_file: bool) -> Result<()> {
        let mut parent = 0;
        let mut reached = PathBuf::new();
        for name in place {
            if !matches!(self.selection.entries[parent].kind, FolderEntryKind::Folder) {
                return Ok(());
            }
            reached.push(name);
            let source =
                if is_file && reached == place { Source::Bytes(Vec::new()) } else { Source::NewFolder };
            parent = match self.selection.origins.iter().position(|(place, _)| *place == reached) {
                Some(index) => index,
                None => self.push(Some(parent), &self.top.join(&reached), source)?.unwrap_or(parent),
            };
        }
        Ok(())
    }

    /// Adds one entry, which will be where `path` is in the folder. Returns its index, unless it is special.
    fn push(&mut self, parent: Option<usize>, path: &Path, source: Source) -> Result<Option<usize>> {
        let place = self.inside_top(path);
        let Selection { entries, origins, stamps, special, .. } = &mut self.selection;
        if place.components().count() > MAX_DEPTH || entries.len() >= MAX_ENTRIES / 2 {
            let message = format!(
                "cannot copy {path:?}: a folder may have {} entries, {MAX_DEPTH} deep",
                MAX_ENTRIES / 2
            );
            return Err(Error::invalid(message, "Leave it out with --exclude."));
        }

        let (mode, modified) = match &source {
            Source::Host(_, found) | Source::Changed(_, found) => {
                ((found.mode() & 0o777) as u16, (found.mtime(), found.mtime_nsec() as u32))
            }
            Source::Bytes(_) => (0o644, (self.now, 0)),
            Source::NewFolder => (0o755, (self.now, 0)),
        };
        let stamp = match &source {
            Source::Host(_, found) if found.ctime() < self.now - TIME_RESOLUTION_SECONDS => {
                Some(stamp_of(found))
            }
            _ => None,
        };
        let nothing = Bytes::Memory(Vec::new());
        let (kind, bytes) = match source {
            Source::Changed(bytes, _) | Source::Bytes(bytes) => {
                (FolderEntryKind::File(bytes.len() as u64), Bytes::Memory(bytes))
            }
            Source::NewFolder => (FolderEntryKind::Folder, nothing),
            Source::Host(_, found) if found.is_dir() => (FolderEntryKind::Folder, nothing),
            Source::Host(path, found) if found.is_file() => {
                (FolderEntryKind::File(found.len()), Bytes::File(path))
            }
            Source::Host(path, found) if found.is_symlink() => {
                let target = fs::read_link(&path).map_err(|error| unreadable(&path, &error))?;
                (FolderEntryKind::Symlink(target.into_os_string().into_vec()), nothing)
            }
            Source::Host(..) => {
                special.push(place);
                return Ok(None);
            }
        };

        let name = path.file_name().map_or(&b""[..], OsStr::as_bytes).into();
        entries.push(FolderEntry { parent, name, kind, mode, modified, changed: (0, 0) });
        origins.push((place, bytes));
        stamps.push(stamp);
        Ok(Some(entries.len() - 1))
    }
}

/// Where editors keep copies of a file.
fn backups_of(path: &Path) -> [PathBuf; 3] {
    let name = path.file_name().unwrap_or_default().display();
    [format!("{name}~"), format!("#{name}#"), format!(".{name}.swp")]
        .map(|backup| path.with_file_name(backup))
}

/// This is a stored format.
fn stamp_of(found: &Metadata) -> u64 {
    let changed = (found.ctime() as u64).wrapping_mul(1_000_000_000).wrapping_add(found.ctime_nsec() as u64);
    changed ^ found.ino().reverse_bits()
}

pub fn identity(found: &Metadata) -> (u64, u64) {
    (found.dev(), found.ino())
}

/// The device and inode of `path`, and of each symlink on the way there. A guest that could change one of those
/// symlinks would choose which of the host's files is the secret.
fn identities_along(path: &Path) -> Vec<(u64, u64)> {
    let mut found = Vec::from_iter(path.metadata().as_ref().map(identity));
    let mut pending = vec![path.to_owned()];
    while let Some(path) = pending.pop() {
        for part in path.ancestors() {
            if let (Ok(link), Ok(target)) = (part.symlink_metadata(), part.read_link())
                && !found.contains(&identity(&link))
            {
                found.push(identity(&link));
                pending.push(part.with_file_name("").join(target));
            }
        }
    }
    found
}

pub fn unreadable(path: &Path, error: &io::Error) -> Error {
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
