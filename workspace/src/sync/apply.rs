//! Applies a guest's edits on the host. An edit is made only where the host still has what the baseline
//! says. Where it already has the result there is nothing to do, so a sync can be run again.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::baseline::Baseline;
use super::git::Repository;
use super::host_tree::{Found, HostEntry, HostTree};
use super::item::{Edit, Item, Place, as_path, is_within};
use super::links::Links;
use crate::{Error, ErrorKind, Result};

struct Pass<'a> {
    baseline: &'a Baseline,
    tree: HostTree,
    /// The paths of the new symlinks that must not be made. Whatever each would replace is left intact.
    refused_links: HashSet<&'a Path>,
    /// In a dry run, the paths that would have been removed by now. `None` when the edits are really made.
    removed: Option<HashSet<&'a [u8]>>,
    conflicts: BTreeSet<Place>,
    /// The edits that have been completed.
    done: Vec<&'a Edit>,
}

/// What became of an attempt to put something in place.
#[derive(Clone, Copy, PartialEq)]
enum Put {
    Written,
    AlreadyThere,
    Blocked,
}

/// The edit at which a pass stopped, and why.
type Failure<'a> = (&'a Edit, io::Error);

/// Returns the paths of the edits that [`apply`] would refuse.
pub fn find_conflicts(baseline: &Baseline, edits: &[Edit]) -> Result<BTreeSet<Place>> {
    let Ok(tree) = HostTree::open(baseline.volume.top(), "") else {
        return Ok(edits.iter().map(|edit| edit.place.clone()).collect());
    };
    let mut pass = Pass::new(baseline, tree, edits, Some(HashSet::new()));
    pass.run(edits)
        .map_err(|(edit, error)| Error::io(format_args!("cannot read {:?}", pass.path_of(edit)), &error))?;
    Ok(pass.conflicts)
}

/// Applies `edits`, which are sorted by path. Returns the paths of those that conflict, and so were not made.
pub fn apply(baseline: &Baseline, edits: &[Edit], workspace: &str) -> Result<BTreeSet<Place>> {
    let top = baseline.volume.top();
    let tree = HostTree::open(top, workspace).map_err(|error| {
        let message = format!("{} is no longer the folder that was copied: {error}", top.display());
        Error::new(
            ErrorKind::Conflict,
            message,
            "Put it back, or get the changes with `microagent diff --patch`.",
        )
    })?;

    let mut pass = Pass::new(baseline, tree, edits, None);
    let outcome = pass.run(edits);
    let recorded = if pass.done.is_empty() { Ok(()) } else { baseline.advance(pass.done.iter().copied()) };
    outcome.map_err(|(edit, error)| pass.explain(edit, &error, workspace))?;
    recorded.map(|()| pass.conflicts)
}

/// The host's folder, to be compared with edits. If it is gone, no edit counts as applied.
pub struct HostFolder(Option<HostTree>);

impl HostFolder {
    pub fn of(baseline: &Baseline) -> Self {
        Self(HostTree::open(baseline.volume.top(), "").ok())
    }

    pub fn has_result_of(&self, edit: &Edit) -> bool {
        match self.0.as_ref().map(|tree| tree.entry(&edit.place, false)) {
            // A deleted folder stays on the host if it holds files that only the host has.
            _ if edit.was_folder() && edit.new.is_none() => true,
            Some(Ok(entry)) => {
                entry.read_item().and_then(|found| matches_item(&found, &edit.new)).unwrap_or(false)
            }
            Some(Err(error)) => edit.new.is_none() && is_not_found(&error),
            None => false,
        }
    }
}

fn is_not_found(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// Refuses if the host has checked out something else since the copy, in a repository that `edits` would change.
pub fn check_same_branch(baseline: &Baseline, edits: &[Edit]) -> Result<()> {
    for (place, copied_head) in &baseline.heads {
        let folder = baseline.volume.top().join(as_path(place));
        let is_edited = edits.iter().any(|edit| is_within(&edit.place, place));
        if is_edited
            && let Some(current_head) = Repository::holding(&folder).and_then(|repository| repository.head())
            && current_head != *copied_head
        {
            let folder = folder.components().as_path().display();
            return Err(Error::new(
                ErrorKind::Conflict,
                format!(
                    "{folder} was copied on {copied_head}, and the host has since switched to {current_head}"
                ),
                "Nothing was synced. Switch back, or add --allow-branch-change to make the changes there.",
            ));
        }
    }
    Ok(())
}

fn matches_item(found: &Found, item: &Option<Item>) -> io::Result<bool> {
    match (found, item) {
        (Found::Item(found), Some(item)) => found.is_same(item),
        (found, item) => Ok(matches!((found, item), (Found::Nothing, None))),
    }
}

/// Turns a permission error into `conflict`, so that one such path does not stop the rest.
fn unless_denied<T>(outcome: io::Result<T>, conflict: T) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(conflict),
        outcome => outcome,
    }
}

impl<'a> Pass<'a> {
    fn new(
        baseline: &'a Baseline,
        tree: HostTree,
        edits: &'a [Edit],
        removed: Option<HashSet<&'a [u8]>>,
    ) -> Self {
        let links = Links::after(baseline.volume.top(), edits);
        let is_refused = |edit: &&Edit| match &edit.new {
            Some(Item::Symlink(target)) => {
                baseline.refuses_links || !links.stays_inside(&edit.place, &target.bytes())
            }
            _ => false,
        };
        let refused_links = edits.iter().filter(is_refused).map(|edit| as_path(&edit.place)).collect();
        Self { baseline, tree, refused_links, removed, conflicts: BTreeSet::new(), done: Vec::new() }
    }

    /// Writes come before deletions, so that a failure never leaves a renamed file under neither name. Whatever
    /// was not written is tried again after each round of removals: something may have been in its way, or, on a
    /// disk that ignores case, it may have been there only under its old name.
    fn run(&mut self, edits: &'a [Edit]) -> Result<(), Failure<'a>> {
        let replaced: HashSet<_> = edits
            .iter()
            .filter(|edit| edit.removes() && edit.new.is_some())
            .map(|edit| as_path(&edit.place))
            .collect();
        let is_in_the_way =
            |edit: &&Edit| as_path(&edit.place).ancestors().any(|path| replaced.contains(path));
        let (in_the_way, deletions) =
            edits.iter().rev().filter(|edit| edit.removes()).partition(is_in_the_way);

        let mut unwritten: Vec<_> =
            edits.iter().filter(|edit| edit.new.is_some()).map(|edit| (edit, Put::Blocked)).collect();
        for (round, removals) in [Vec::new(), in_the_way, deletions].into_iter().enumerate() {
            if round > 0 && removals.is_empty() {
                continue;
            }
            for edit in removals {
                let is_removed = unless_denied(self.remove(edit), false).map_err(|error| (edit, error))?;
                if !is_removed {
                    self.conflicts.insert(edit.place.clone());
                } else if edit.new.is_none() {
                    self.done.push(edit);
                }
            }

            unwritten.retain(|(edit, _)| !self.conflicts.contains(&edit.place));
            for (edit, outcome) in &mut unwritten {
                *outcome = unless_denied(self.put(edit), Put::Blocked).map_err(|error| (*edit, error))?;
                if *outcome == Put::Written {
                    self.done.push(*edit);
                }
            }
            unwritten.retain(|(_, outcome)| *outcome != Put::Written);
        }

        for (edit, outcome) in unwritten {
            if outcome == Put::Blocked {
                self.conflicts.insert(edit.place.clone());
            } else {
                self.done.push(edit);
            }
        }
        Ok(())
    }

    fn path_of(&self, edit: &Edit) -> PathBuf {
        self.baseline.volume.top().join(as_path(&edit.place))
    }

    fn explain(&self, edit: &Edit, error: &io::Error, workspace: &str) -> Error {
        let files =
            self.done.iter().filter(|edit| !(edit.is_folder() || edit.was_folder() && edit.new.is_none()));
        let (written, deleted): (Vec<&&Edit>, Vec<_>) = files.partition(|edit| edit.new.is_some());
        let action = format!(
            "the sync stopped after writing {} files and deleting {}: cannot change {:?}",
            written.len(),
            deleted.len(),
            self.path_of(edit)
        );
        let error = Error::users_file(action, self.baseline.volume.top(), error);
        let remedy = format!(
            "{} The rest is still in {workspace}: `microagent sync {workspace}` goes on.",
            error.remediation()
        );
        Error::new(error.kind(), error, remedy)
    }

    /// Returns false if the removal is a conflict.
    fn remove(&mut self, edit: &'a Edit) -> io::Result<bool> {
        let entry = match self.tree.entry(&edit.place, false) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(edit.new.is_none()),
            entry => entry?,
        };
        let found = entry.read_item()?;
        if matches!(found, Found::Nothing) || matches_item(&found, &edit.new)? {
            return Ok(true);
        }
        if !matches_item(&found, &edit.old)? || self.is_at_refused_link(edit) {
            return Ok(false);
        }

        // A folder that holds files that only the host has stays. That is a conflict only if something replaces it.
        if edit.was_folder() && !self.is_empty(&entry, &edit.place)? {
            return Ok(edit.new.is_none());
        }
        match &mut self.removed {
            Some(removed) => Ok(removed.insert(&edit.place)),
            None => entry.remove(),
        }
    }

    fn is_empty(&self, folder: &HostEntry<'_>, place: &[u8]) -> io::Result<bool> {
        Ok(folder.names()?.iter().all(|name| self.is_removed(&[place, name].join(&b'/'))))
    }

    /// Whether a dry run has removed `place`, or a folder above it.
    fn is_removed(&self, place: &[u8]) -> bool {
        let Some(removed) = &self.removed else { return false };
        let mut ends = (0..place.len()).filter(|end| place[*end] == b'/').chain([place.len()]);
        ends.any(|end| removed.contains(&place[..end]))
    }

    fn is_at_refused_link(&self, edit: &Edit) -> bool {
        as_path(&edit.place).ancestors().any(|path| self.refused_links.contains(path))
    }

    fn put(&self, edit: &Edit) -> io::Result<Put> {
        let expected = if edit.removes() { &None } else { &edit.old };
        let is_real = self.removed.is_none();
        let is_allowed = !self.is_at_refused_link(edit);
        let written_if =
            |is_written: bool| if is_written && is_allowed { Put::Written } else { Put::Blocked };

        let entry = match self.tree.entry(&edit.place, is_real && is_allowed && expected.is_none()) {
            _ if self.is_removed(&edit.place) => return Ok(written_if(true)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(written_if(expected.is_none() && !is_real));
            }
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(Put::Blocked),
            entry => entry?,
        };

        let found = entry.read_item()?;
        match &edit.new {
            new if matches_item(&found, new)? => Ok(Put::AlreadyThere),
            Some(new) if is_allowed && matches_item(&found, expected)? => {
                Ok(written_if(!is_real || entry.put(new)?))
            }
            _ => Ok(Put::Blocked),
        }
    }
}
