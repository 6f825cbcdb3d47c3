//! Finding what the host has changed in a folder, by the rules that it was copied with.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use protocol::folder::TEMP_PREFIX;
use rootfs::FolderEntryKind;

use super::baseline::Baseline;
use super::git::is_in_git;
use super::host_tree::HostTree;
use super::item::{Edit, Item, Place, as_path, is_within};
use super::report::SkipReason;
use super::rules::is_dotenv;
use super::select_files::{Bytes, CopyRules, Selection, identity, select_changes, unreadable};
use super::spool::Spool;
use super::tree::{Entry, Found, is_not_found};
use crate::Result;

/// How the host's folder differs from its baseline, at and under some paths.
#[derive(Default)]
pub struct HostChanges {
    /// Sorted by path.
    pub edits: Vec<Edit>,
    /// The paths that were asked for, and that the rules leave out.
    pub skipped: BTreeMap<Place, SkipReason>,
    /// The paths that were asked for at which neither side has had anything.
    pub unknown: Vec<Place>,
    /// The files that the rules let through, changed or not.
    pub files: Vec<Place>,
    /// The same for folders.
    pub folders: Vec<Place>,
    /// The folders that would be let through if anything in them were.
    pub emptied_folders: Vec<Place>,
}

pub struct HostSurvey<'a> {
    pub baseline: &'a Baseline,
    pub rules: &'a CopyRules,
    pub tree: &'a HostTree,
    pub spool: &'a Spool,
}

fn place_of(path: &Path) -> Place {
    path.as_os_str().as_bytes().into()
}

impl HostSurvey<'_> {
    /// The empty path is all of the folder.
    pub fn take(&self, wanted: &[Place]) -> Result<HostChanges> {
        let Baseline { known, withheld, volume, .. } = self.baseline;
        let paths: Vec<PathBuf> = wanted.iter().map(|place| as_path(place).into()).collect();
        let selection = select_changes(volume, self.rules, &paths, &self.baseline.once_ignored()?)?;
        let is_withheld = |place: &[u8]| {
            let name = as_path(place).file_name().unwrap_or_default().as_bytes();
            place.is_empty()
                || withheld.contains(place)
                || is_in_git(place)
                || name.starts_with(TEMP_PREFIX.as_bytes())
        };

        let emptied_folders = selection.emptied_folders.iter().map(|path| place_of(path)).collect();
        let mut changes = HostChanges { emptied_folders, ..HostChanges::default() };
        let mut selected = HashSet::new();
        for ((entry, (path, bytes)), stamp) in
            selection.entries.iter().zip(&selection.origins).zip(&selection.stamps)
        {
            let place = place_of(path);
            let known = known.get(&place);
            let is_unchanged = match (&entry.kind, bytes) {
                (FolderEntryKind::Folder, _) => {
                    changes.folders.push(place.clone());
                    known.is_some_and(|known| matches!(known.item, Item::Folder))
                }
                // It is only there for something else to be mounted on.
                (FolderEntryKind::File(_), Bytes::Memory(_)) => true,
                _ if is_withheld(&place) => true,
                _ => {
                    changes.files.push(place.clone());
                    stamp.is_some() && known.is_some_and(|known| known.host_stamp == *stamp)
                }
            };
            if !is_unchanged && !is_withheld(&place) {
                changes.edits.extend(self.compare(&place)?);
            }
            selected.insert(place);
        }

        for top in wanted {
            let under =
                known.range(top.clone()..).map(|(place, _)| place).take_while(|place| place.starts_with(top));
            for place in under
                .filter(|place| is_within(place, top) && !selected.contains(*place) && !is_withheld(place))
            {
                let is_gits = selection.git_dirs.iter().any(|git_dir| as_path(place).starts_with(git_dir));
                if !is_gits && matches!(self.read(place)?, Found::Nothing) {
                    changes.edits.extend(self.compare(place)?.filter(|edit| edit.new.is_none()));
                }
            }
            if !top.is_empty() && (!selected.contains(top) || is_withheld(top)) {
                self.explain_absence(top, &selection, &mut changes)?;
            }
        }
        changes.edits.sort_by(|one, other| one.place.cmp(&other.place));
        changes.edits.dedup_by(|one, other| one.place == other.place);
        Ok(changes)
    }

    /// Looks at files that the rules are known to let through, with no walk. Returns `None` unless they are all
    /// still such files.
    pub fn take_files(&self, places: &[Place]) -> Result<Option<HostChanges>> {
        let withheld = self.rules.withheld_identities();
        let mut changes = HostChanges::default();
        for place in places {
            // Git may have stopped tracking one.
            if is_dotenv(as_path(place).file_name().unwrap_or_default().as_bytes()) {
                return Ok(None);
            }
            let Found::Item(Item::File { content, .. }) = self.read(place)? else { return Ok(None) };
            let found = content.store.and_then(|file| file.metadata().ok());
            if found.is_none_or(|found| withheld.contains(&identity(&found))) {
                return Ok(None);
            }
            changes.edits.extend(self.compare(place)?);
        }
        Ok(changes.edits.iter().all(|edit| matches!(edit.new, Some(Item::File { .. }))).then_some(changes))
    }

    fn explain_absence(&self, place: &Place, selection: &Selection, changes: &mut HostChanges) -> Result<()> {
        let is_in = |paths: &[PathBuf]| paths.iter().any(|path| as_path(place).starts_with(path));
        let reason = match self.read(place)? {
            Found::Nothing if self.baseline.known.contains_key(place) => return Ok(()),
            Found::Nothing => {
                changes.unknown.push(place.clone());
                return Ok(());
            }
            Found::Special => SkipReason::Special,
            _ if is_in_git(place) || is_in(&selection.git_dirs) => SkipReason::Git,
            _ if is_in(&selection.left_out) && !is_in(&selection.withheld) => SkipReason::Ignored,
            _ => SkipReason::Excluded,
        };
        changes.skipped.insert(place.clone(), reason);
        Ok(())
    }

    fn read(&self, place: &[u8]) -> Result<Found> {
        match self.tree.entry(place, false).and_then(|entry| entry.read_item()) {
            Err(error) if is_not_found(&error) => Ok(Found::Nothing),
            found => found.map_err(|error| self.unreadable(place, &error)),
        }
    }

    fn compare(&self, place: &Place) -> Result<Option<Edit>> {
        let old = self.baseline.known.get(place).map(|known| known.item.clone());
        let found = self.read(place)?;
        let edit = || {
            let new = match found {
                _ if found.matches(&old)? => return Ok(None),
                // The guest has a single file mounted, so nothing else can take its place.
                Found::Item(item) if item.mode().is_some() || !self.baseline.volume.is_file => {
                    Some(self.spool.keep(item)?)
                }
                Found::Nothing if !self.baseline.volume.is_file => None,
                _ => return Ok(None),
            };
            Ok(Some(Edit { place: place.clone(), old, new }))
        };
        edit().map_err(|error| self.unreadable(place, &error))
    }

    fn unreadable(&self, place: &[u8], error: &io::Error) -> crate::Error {
        unreadable(&self.baseline.volume.top().join(as_path(place)), error)
    }
}
