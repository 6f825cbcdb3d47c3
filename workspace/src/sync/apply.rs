//! Makes edits in a tree. An edit is made only where the tree still has what the edit replaces. Where it already has
//! the result there is nothing to do, so a pass can be run again.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::Path;

use super::item::{Edit, Place, as_path};
use super::tree::{Entry, Found, Tree};

pub struct Pass<'t, 'a> {
    tree: &'t dyn Tree,
    /// The paths of the new symlinks that must not be made. Whatever each would replace is left intact.
    refused_links: &'t HashSet<&'t Path>,
    /// In a dry run, the paths that would have been removed by now. `None` when the edits are really made.
    removed: Option<HashSet<&'a [u8]>>,
    pub conflicts: BTreeSet<Place>,
    /// The edits that have been completed.
    pub done: Vec<&'a Edit>,
}

/// What became of an attempt to put something in place.
#[derive(Clone, Copy, PartialEq)]
enum Put {
    Written,
    AlreadyThere,
    Blocked,
}

/// Turns a permission error into `conflict`, so that one such path does not stop the rest.
fn unless_denied<T>(outcome: io::Result<T>, conflict: T) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(conflict),
        outcome => outcome,
    }
}

impl<'t, 'a> Pass<'t, 'a> {
    pub fn new(tree: &'t dyn Tree, refused_links: &'t HashSet<&'t Path>, is_dry_run: bool) -> Self {
        let removed = is_dry_run.then(HashSet::new);
        Self { tree, refused_links, removed, conflicts: BTreeSet::new(), done: Vec::new() }
    }

    /// Writes come before deletions, so that a failure never leaves a renamed file under neither name. Whatever
    /// was not written is tried again after each round of removals: something may have been in its way, or, on a
    /// disk that ignores case, it may have been there only under its old name.
    ///
    /// The error has the path at which it stopped.
    pub fn run(&mut self, edits: &'a [Edit]) -> Result<(), (Place, io::Error)> {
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
                let is_removed =
                    unless_denied(self.remove(edit), false).map_err(|error| (edit.place.clone(), error))?;
                if !is_removed {
                    self.conflicts.insert(edit.place.clone());
                } else if edit.new.is_none() {
                    self.done.push(edit);
                }
            }

            unwritten.retain(|(edit, _)| !self.conflicts.contains(&edit.place));
            for (edit, outcome) in &mut unwritten {
                *outcome = unless_denied(self.put(edit), Put::Blocked)
                    .map_err(|error| (edit.place.clone(), error))?;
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

    /// Returns false if the removal is a conflict.
    fn remove(&mut self, edit: &'a Edit) -> io::Result<bool> {
        let entry = match self.tree.look_up(edit, false) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(edit.new.is_none()),
            entry => entry?,
        };
        let found = entry.read_item()?;
        if matches!(found, Found::Nothing) || found.matches(&edit.new)? {
            return Ok(true);
        }
        if !found.matches(&edit.old)? || self.is_at_refused_link(edit) {
            return Ok(false);
        }

        // A folder that holds files that only this side has stays. That is a conflict only if something replaces it.
        if edit.was_folder() && !self.is_empty(&*entry, &edit.place)? {
            return Ok(edit.new.is_none());
        }
        match &mut self.removed {
            Some(removed) => Ok(removed.insert(&edit.place)),
            None => entry.remove(),
        }
    }

    fn is_empty(&self, folder: &dyn Entry, place: &[u8]) -> io::Result<bool> {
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

        let entry = match self.tree.look_up(edit, is_real && is_allowed && expected.is_none()) {
            _ if self.is_removed(&edit.place) => return Ok(written_if(true)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(written_if(expected.is_none() && !is_real));
            }
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(Put::Blocked),
            entry => entry?,
        };

        let found = entry.read_item()?;
        match &edit.new {
            new if found.matches(new)? => Ok(Put::AlreadyThere),
            Some(new) if is_allowed && found.matches(expected)? => {
                Ok(written_if(!is_real || entry.put(new)?))
            }
            _ => Ok(Put::Blocked),
        }
    }
}
