//! The conflicts that a caller has been told of. They are remembered so that an edit by hand can settle one.

use std::collections::BTreeMap;
use std::path::PathBuf;

use base::{Digest, versioned};
use serde::{Deserialize, Serialize};

use super::item::Place;
use super::merge::Side;
use crate::Result;
use crate::config::Text;

/// This is a stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Conflict {
    /// The side that was being written to.
    pub to: Side,
    pub host: Version,
    pub guest: Version,
}

/// What one side has at a path that is in conflict.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub whole: Digest,
    /// Each run of lines that is in conflict, or the whole if it is not text.
    pub parts: Vec<Digest>,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    conflicts: Vec<(Text, Conflict)>,
}

pub struct ReportedConflicts {
    path: PathBuf,
    stored: BTreeMap<Place, Conflict>,
    pub current: BTreeMap<Place, Conflict>,
}

impl Conflict {
    /// The side on which someone has rewritten every part of this conflict, while the other stayed as it was.
    ///
    /// A guest's edit counts only between two pushes. It is then one more change for a later sync to show and carry.
    pub fn settled_by(&self, now: &Self) -> Option<Side> {
        let is_rewritten = |then: &Version, now: &Version| {
            then.whole != now.whole && then.parts.iter().all(|part| !now.parts.contains(part))
        };
        // Lines that have only now come into conflict were never reported.
        let is_as_reported = |then: &Version, now: &Version| {
            then.whole == now.whole && now.parts.iter().all(|part| then.parts.contains(part))
        };
        let is_between_pushes = self.to == Side::Guest && now.to == Side::Guest;
        if is_as_reported(&self.guest, &now.guest) && is_rewritten(&self.host, &now.host) {
            Some(Side::Host)
        } else if is_as_reported(&self.host, &now.host)
            && is_rewritten(&self.guest, &now.guest)
            && is_between_pushes
        {
            Some(Side::Guest)
        } else {
            None
        }
    }
}

impl ReportedConflicts {
    /// If the record cannot be read, its conflicts are only reported again.
    pub fn read(path: PathBuf) -> Self {
        let Stored { conflicts } = versioned::read(&path).ok().flatten().unwrap_or_default();
        let stored: BTreeMap<_, _> =
            conflicts.into_iter().map(|(place, conflict)| (place.bytes(), conflict)).collect();
        Self { path, current: stored.clone(), stored }
    }

    pub fn store(self) -> Result<()> {
        if self.current == self.stored {
            return Ok(());
        }
        let conflicts =
            self.current.into_iter().map(|(place, conflict)| (Text::of(place), conflict)).collect();
        Ok(versioned::replace(&self.path, &Stored { conflicts })?)
    }
}
