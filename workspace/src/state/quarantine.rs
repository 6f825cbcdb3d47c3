//! The marker file of a quarantined workspace. It is separate from `state.json`, so that it outlasts the VM
//! and can be written without the owner's lock.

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
    /// Whether the workspace is quarantined. An error in looking for the marker counts as yes.
    pub fn is_set(&self) -> bool {
        self.0.path().join(MARK).try_exists().unwrap_or(true)
    }

    pub fn check_allows(&self, verb: &str) -> Result<()> {
        if self.is_set() { Err(State::Quarantined.refuses(verb, self.0.name())) } else { Ok(()) }
    }

    /// Quarantines the workspace. If it already is, the earlier event is kept.
    pub fn set(&self, event: &Event) -> Result<()> {
        if self.is_set() {
            return Ok(());
        }

        // An empty marker counts too, and a full disk may have room for one.
        if let Err(error) = self.0.write(MARK, event)
            && File::create(self.0.path().join(MARK)).is_err()
        {
            return Err(error);
        }
        let _ = self.0.log_event(event);
        Ok(())
    }

    pub fn release(&self, event: &Event) -> Result<()> {
        match fs::remove_file(self.0.path().join(MARK)).and_then(|()| File::open(self.0.path())?.sync_all()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let message = format!("{} is not quarantined", self.0.name());
                Err(Error::new(ErrorKind::Conflict, message, "Nothing needs releasing."))
            }
            removed => removed.cannot("lift the quarantine").and_then(|()| self.0.log_event(event)),
        }
    }

    /// The event to show callers: the quarantine's if there is one, and otherwise the record's.
    pub fn visible_event(&self, record: &Record) -> Event {
        if !self.is_set() {
            return record.event.clone();
        }
        match self.0.read(MARK) {
            Ok(Some(event)) => event,
            _ => Event { state: State::Quarantined, ..record.event.clone() },
        }
    }
}
