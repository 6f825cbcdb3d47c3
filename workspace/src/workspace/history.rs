//! What a workspace has printed, and what has happened to it.

use std::io::{BufRead, BufReader, Read};

use serde::de::DeserializeOwned;

use crate::error::Cannot;
use crate::state::{Folder, Log, LogReader};
use crate::{Event, Result, State, Workspace};

/// A line that a kill tore is passed over.
pub(super) fn json_lines<T: DeserializeOwned>(log: LogReader) -> impl Iterator<Item = Result<T>> + Send {
    let lines = BufReader::new(log).split(b'\n');
    lines.filter_map(|line| {
        line.map(|line| serde_json::from_slice(&line).ok()).cannot("read the log").transpose()
    })
}

impl Workspace {
    /// Its console, and the output of its setup and its own command, as they came. The newest 4 to
    /// 8 MiB are kept. With `follow`, reading waits for more until the workspace has ended.
    pub fn logs(&self, follow: bool) -> Result<impl Read + Send + use<>> {
        self.read_log(Folder::output, follow)
    }

    /// Its events, oldest first. With `follow`, the iterator waits for more until the workspace has ended.
    pub fn events(&self, follow: bool) -> Result<impl Iterator<Item = Result<Event>> + Send + use<>> {
        self.read_log(Folder::events, follow).map(json_lines)
    }

    pub(super) fn read_log(&self, log: fn(&Folder) -> Log, follow: bool) -> Result<LogReader> {
        let folder = self.folder()?;
        folder.observe()?;
        let has_future = |state: State| state.is_live() || state == State::Prepared;
        Ok(log(&folder)
            .reader(move || follow && folder.observe().is_ok_and(|(record, _)| has_future(record.state()))))
    }
}
