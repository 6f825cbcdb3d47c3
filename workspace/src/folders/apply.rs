//! Making a guest's edits on the host. An edit is made only where the host still has what the baseline
//! says. Where it already has the result there is nothing to do, so a sync can be run again.

use std::collections::{BTreeSet, HashSet};
use std::io;

use super::baseline::Baseline;
use super::host_tree::{Found, HostTree, Spot};
use super::item::{Edit, Item, Place, as_path};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

struct Pass<'a> {
    tree: HostTree,
    /// In a rehearsal, what would have gone by now.
    removed: Option<HashSet<&'a [u8]>>,
    conflicts: BTreeSet<Place>,
}

/// The places of the edits that [`apply`] would refuse.
pub fn find_conflicts(baseline: &Baseline, edits: &[Edit]) -> Result<BTreeSet<Place>> {
    match HostTree::open(&baseline.volume.source, "") {
        Ok(tree) => {
            Pass { tree, removed: Some(HashSet::new()), conflicts: refused_links(baseline, edits) }.run(edits)
        }
        Err(_) => Ok(edits.iter().map(|edit| edit.place.clone()).collect()),
    }
}

/// Makes the edits, which are in order of place, but for those whose places it returns.
pub fn apply(baseline: &Baseline, edits: &[Edit], workspace: &str) -> Result<BTreeSet<Place>> {
    let source = &baseline.volume.source;
    let tree = HostTree::open(source, workspace).map_err(|error| {
        let message = format!("{} is no longer the folder that was copied: {error}", source.display());
        Error::new(
            ErrorKind::Conflict,
            message,
            "Put it back, or get the changes with `microagent diff --patch`.",
        )
    })?;
    let conflicts = Pass { tree, removed: None, conflicts: refused_links(baseline, edits) }.run(edits)?;
    if conflicts.len() < edits.len() {
        baseline.advance(edits.iter().filter(|edit| !conflicts.contains(&edit.place)))?;
    }
    Ok(conflicts)
}

fn refused_links(baseline: &Baseline, edits: &[Edit]) -> BTreeSet<Place> {
    let is_refused = |edit: &&Edit| baseline.refuses_links && matches!(edit.new, Some(Item::Symlink(_)));
    edits.iter().filter(is_refused).map(|edit| edit.place.clone()).collect()
}

fn is(found: &Found, item: &Option<Item>) -> io::Result<bool> {
    match (found, item) {
        (Found::Item(found), Some(item)) => found.is_same(item),
        (found, item) => Ok(matches!((found, item), (Found::Nothing, None))),
    }
}

impl<'a> Pass<'a> {
    fn run(mut self, edits: &'a [Edit]) -> Result<BTreeSet<Place>> {
        let removals = edits.iter().rev().filter(|edit| edit.removes()).map(|edit| (edit, true));
        for (edit, is_removal) in
            removals.chain(edits.iter().filter(|edit| edit.new.is_some()).map(|edit| (edit, false)))
        {
            if !self.conflicts.contains(&edit.place) {
                let done = if is_removal { self.remove(edit) } else { self.put(edit) };
                // One path that the host keeps us from must not hold up the rest.
                let is_denied =
                    done.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
                if is_denied || !done.cannot(format_args!("sync {:?}", as_path(&edit.place)))? {
                    self.conflicts.insert(edit.place.clone());
                }
            }
        }
        Ok(self.conflicts)
    }

    fn remove(&mut self, edit: &'a Edit) -> io::Result<bool> {
        let spot = match self.tree.spot(&edit.place, false) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(edit.new.is_none()),
            spot => spot?,
        };
        let found = spot.look()?;
        if matches!(found, Found::Nothing) || is(&found, &edit.new)? {
            return Ok(true);
        }
        if !is(&found, &edit.old)? {
            return Ok(false);
        }
        // A folder stays for what only the host has in it. That matters only if something needs its place.
        if edit.was_folder() && !self.is_empty(&spot, &edit.place)? {
            return Ok(edit.new.is_none());
        }
        self.removed.as_mut().map_or_else(|| spot.remove(), |removed| Ok(removed.insert(&edit.place)))
    }

    fn is_empty(&self, folder: &Spot<'_>, place: &[u8]) -> io::Result<bool> {
        Ok(folder.names()?.iter().all(|name| self.is_removed(&[place, name].join(&b'/'))))
    }

    fn is_removed(&self, place: &[u8]) -> bool {
        let ends = (0..place.len()).filter(|end| place[*end] == b'/').chain([place.len()]);
        self.removed.as_ref().is_some_and(|removed| { ends }.any(|end| removed.contains(&place[..end])))
    }

    fn put(&self, edit: &Edit) -> io::Result<bool> {
        let (expected, is_real) = (if edit.removes() { &None } else { &edit.old }, self.removed.is_none());
        let spot = match self.tree.spot(&edit.place, is_real && expected.is_none()) {
            _ if self.is_removed(&edit.place) => return Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(expected.is_none()),
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => return Ok(false),
            spot => spot?,
        };
        let found = spot.look()?;
        match &edit.new {
            new if is(&found, new)? => Ok(true),
            Some(new) if is(&found, expected)? => Ok(!is_real || spot.put(new)?),
            _ => Ok(false),
        }
    }
}
