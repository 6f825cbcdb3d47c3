//! The mark of a quarantined workspace. It is apart from the record, so that it outlasts the VM and
//! needs no owner.

use std::fs::{self, File};
use std::io;

use super::{Event, Folder, Record, State};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const MARK: &str = "quarantine.json";

impl Folder {
    /// A mark that cannot even be looked for counts as one.
    pub fn is_quarantined(&self) -> bool {
        self.path().join(MARK).try_exists().unwrap_or(true)
    }

    pub fn check_not_quarantined(&self, verb: &str) -> Result<()> {
        if self.is_quarantined() { Err(State::Quarantined.refuses(verb, self.name())) } else { Ok(()) }
    }

    /// The first mark stands.
    pub fn quarantine(&self, event: &Event) -> Result<()> {
        if self.is_quarantined() {
            return Ok(());
        }
        // An empty file is a mark too, and a full disk may have room for one.
        let marked = self
            .write(MARK, event)
            .or_else(|error| File::create(self.path().join(MARK)).map(drop).map_err(|_| error));
        marked.map(|()| _ = self.log_event(event))
    }

    pub fn release(&self, event: &Event) -> Result<()> {
        match fs::remove_file(self.path().join(MARK)).and_then(|()| File::open(self.path())?.sync_all()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let message = format!("{} is not quarantined", self.name());
                Err(Error::new(ErrorKind::Conflict, message, "Nothing needs releasing."))
            }
            lifted => lifted.cannot("lift the quarantine").and_then(|()| self.log_event(event)),
        }
    }

    /// The event that gives the state which callers see.
    pub fn standing(&self, record: &Record) -> Event {
        match self.is_quarantined() {
            true => self
                .read(MARK)
                .ok()
                .flatten()
                .unwrap_or(Event { state: State::Quarantined, ..record.event.clone() }),
            false => record.event.clone(),
        }
    }
}
