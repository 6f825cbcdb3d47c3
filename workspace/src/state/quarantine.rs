//! The mark of a quarantined workspace. It is apart from the record, so that it outlasts the VM and
//! needs no owner.

use std::fs::{self, File};
use std::io;

use super::{Event, Record, State, WorkspaceDir};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const MARK: &str = "quarantine.json";

/// A workspace's quarantine mark.
pub struct Quarantine<'a>(pub(super) &'a WorkspaceDir);

impl WorkspaceDir {
    pub fn quarantine(&self) -> Quarantine<'_> {
        Quarantine(self)
    }
}

impl Quarantine<'_> {
    /// A mark that cannot even be looked for counts as one.
    pub fn is_set(&self) -> bool {
        self.0.path().join(MARK).try_exists().unwrap_or(true)
    }

    pub fn check_allows(&self, verb: &str) -> Result<()> {
        if self.is_set() { Err(State::Quarantined.refuses(verb, self.0.name())) } else { Ok(()) }
    }

    /// The first mark stands.
    pub fn set(&self, event: &Event) -> Result<()> {
        if self.is_set() {
            return Ok(());
        }
        // An empty file is a mark too, and a full disk may have room for one.
        let marked = self
            .0
            .write(MARK, event)
            .or_else(|error| File::create(self.0.path().join(MARK)).map(drop).map_err(|_| error));
        marked.map(|()| _ = self.0.log_event(event))
    }

    pub fn release(&self, event: &Event) -> Result<()> {
        match fs::remove_file(self.0.path().join(MARK)).and_then(|()| File::open(self.0.path())?.sync_all()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let message = format!("{} is not quarantined", self.0.name());
                Err(Error::new(ErrorKind::Conflict, message, "Nothing needs releasing."))
            }
            lifted => lifted.cannot("lift the quarantine").and_then(|()| self.0.log_event(event)),
        }
    }

    /// The event that gives the state which callers see.
    pub fn visible_event(&self, record: &Record) -> Event {
        match self.is_set() {
            true => self
                .0
                .read(MARK)
                .ok()
                .flatten()
                .unwrap_or(Event { state: State::Quarantined, ..record.event.clone() }),
            false => record.event.clone(),
        }
    }
}
