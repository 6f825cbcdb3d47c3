//! Carries one side's edits to the other, and merges them with what that side has changed.
//!
//! The baseline then takes the sender's version, even of a merged file. What the receiver had changed is therefore
//! still a change, which the next transfer the other way carries.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::Path;

use base::Digest;

use super::apply::Pass;
use super::baseline::Baseline;
use super::conflicts::{Conflict, ReportedConflicts, Version};
use super::item::{Edit, Item, Place, as_path};
use super::merge::{Merge, Side};
use super::spool::Spool;
use super::tree::{Found, Tree, is_not_found};
use crate::Result;

pub struct Transfer<'a> {
    pub tree: &'a dyn Tree,
    /// The side that `tree` is.
    pub to: Side,
    /// The side whose version is taken at each conflict.
    pub winner: Option<Side>,
    pub is_dry_run: bool,
    /// Whether someone reads of the conflicts, so that their next edit there is meant to settle one.
    pub remembers_conflicts: bool,
    /// The paths of the new symlinks that must not be made.
    pub refused_links: HashSet<&'a Path>,
    pub spool: &'a Spool,
}

/// What became of the edits that were not simply made.
#[derive(Default)]
pub struct Outcome {
    pub conflicts: BTreeSet<Place>,
    pub merged: BTreeSet<Place>,
    /// Those that lost a conflict, and so changed nothing.
    pub discarded: BTreeSet<Place>,
}

/// Why a transfer stopped. The edits that it had made are recorded.
pub struct Interruption<'a> {
    pub place: Place,
    pub error: io::Error,
    pub done: Vec<&'a Edit>,
}

/// What to do about an edit to something that the receiver has changed too.
enum Decision {
    /// Make this edit instead.
    Merge(Edit),
    Overwrite(Edit),
    Discard,
    Conflict(Option<Conflict>),
}

impl Transfer<'_> {
    /// `edits` are sorted by path.
    pub fn run<'e>(
        &self,
        baseline: &mut Baseline,
        edits: &'e [Edit],
    ) -> Result<Result<Outcome, Interruption<'e>>> {
        let mut reported = ReportedConflicts::read(baseline.conflicts_path());
        let mut done = Vec::new();
        let outcome = self.make_all(edits, &mut reported, &mut done);

        let flushed = if self.is_dry_run || done.is_empty() { Ok(()) } else { self.tree.flush(&done) };
        let mut recorded = Ok(());
        if !self.is_dry_run && flushed.is_ok() {
            for edit in &done {
                reported.current.remove(&edit.place);
            }
            recorded = baseline.advance(&done, self.to).and_then(|()| reported.store());
        }
        match outcome.and_then(|outcome| flushed.map(|()| outcome).map_err(|error| (Place::new(), error))) {
            Ok(outcome) => recorded.map(|()| Ok(outcome)),
            Err((place, error)) => Ok(Err(Interruption { place, error, done })),
        }
    }

    fn make_all<'e>(
        &self,
        edits: &'e [Edit],
        reported: &mut ReportedConflicts,
        done: &mut Vec<&'e Edit>,
    ) -> Result<Outcome, (Place, io::Error)> {
        let mut first = Pass::new(self.tree, &self.refused_links, self.is_dry_run);
        let made = first.run(edits);
        done.append(&mut first.done);
        made?;

        let mut outcome = Outcome::default();
        let mut instead = Vec::new();
        for edit in edits.iter().filter(|edit| first.conflicts.contains(&edit.place)) {
            let place = edit.place.clone();
            match self.decide(edit, reported.current.get(&place)).map_err(|error| (place.clone(), error))? {
                Decision::Merge(merge) => {
                    outcome.merged.insert(place);
                    instead.push(merge);
                }
                Decision::Overwrite(overwrite) => instead.push(overwrite),
                Decision::Discard => {
                    outcome.discarded.insert(place);
                    done.push(edit);
                }
                Decision::Conflict(conflict) => {
                    let conflict = conflict.filter(|_| self.remembers_conflicts);
                    reported.current.extend(conflict.map(|conflict| (place.clone(), conflict)));
                    outcome.conflicts.insert(place);
                }
            }
        }

        let mut second = Pass::new(self.tree, &self.refused_links, self.is_dry_run);
        let made = second.run(&instead);
        let made_places: HashSet<_> = second.done.iter().map(|edit| &edit.place).collect();
        done.extend(edits.iter().filter(|edit| made_places.contains(&edit.place)));
        made?;
        outcome.merged.retain(|place| !second.conflicts.contains(place));
        outcome.conflicts.extend(second.conflicts);
        Ok(outcome)
    }

    fn decide(&self, edit: &Edit, reported: Option<&Conflict>) -> io::Result<Decision> {
        let unreadable =
            if self.winner == Some(self.to) { Decision::Discard } else { Decision::Conflict(None) };
        let found = match self.tree.look_up(edit, false).and_then(|entry| entry.read_item()) {
            Ok(Found::Item(item)) => Some(self.spool.keep(item)?),
            Ok(Found::Nothing) => None,
            Ok(Found::Special) => return Ok(unreadable),
            Err(error) if is_not_found(&error) => None,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(unreadable),
            Err(error) => return Err(error),
        };
        // Nobody settles a refused link by accident, so only a choice does.
        if as_path(&edit.place).ancestors().any(|path| self.refused_links.contains(path)) {
            return Ok(unreadable);
        }

        let (host, guest) = if self.to == Side::Host { (&found, &edit.new) } else { (&edit.new, &found) };
        let merge = Merge::of(&edit.old, host, guest)?;
        let version = |item: &Option<Item>, side| -> io::Result<Version> {
            let whole = Digest::of(Item::describe(item)?);
            Ok(Version { whole, parts: merge.as_ref().map_or(vec![whole], |merge| merge.conflicts(side)) })
        };
        let conflict =
            Conflict { to: self.to, host: version(host, Side::Host)?, guest: version(guest, Side::Guest)? };
        let by_hand = reported.and_then(|reported| reported.settled_by(&conflict));
        let winner = self.winner.or(by_hand.filter(|side| *side == Side::Host || self.remembers_conflicts));

        let replace_with = |new| Edit { place: edit.place.clone(), old: found.clone(), new };
        let content = match (merge, &edit.old, &edit.new, &found) {
            (Some(merge), ..) => merge.text(winner).map(|text| self.spool.add(&text[..])).transpose()?,
            // A file that is not text can still have its mode changed on one side, and its bytes on the other.
            (
                None,
                Some(Item::File { content: base, .. }),
                Some(Item::File { content: sent, .. }),
                Some(Item::File { content: own, .. }),
            ) => {
                if own.is_same(base)? || own.is_same(sent)? {
                    Some(sent.clone())
                } else {
                    sent.is_same(base)?.then(|| own.clone())
                }
            }
            (None, None, Some(Item::File { content: sent, .. }), Some(Item::File { content: own, .. })) => {
                own.is_same(sent)?.then(|| own.clone())
            }
            _ => None,
        };

        let [base_mode, sent_mode, own_mode] =
            [&edit.old, &edit.new, &found].map(|item| item.as_ref()?.mode());
        Ok(match (content.zip(if own_mode == base_mode { sent_mode } else { own_mode }), winner) {
            (Some((content, mode)), _) => Decision::Merge(replace_with(Some(Item::File { mode, content }))),
            (None, Some(winner)) if winner == self.to => Decision::Discard,
            (None, Some(_)) if found.is_none() && edit.new.is_none() => Decision::Discard,
            (None, Some(_)) => Decision::Overwrite(replace_with(edit.new.clone())),
            (None, None) => Decision::Conflict(Some(conflict)),
        })
    }
}
