//! What a workspace has printed, and what has happened to it.

use std::io::Read;

use super::workspace::Workspace;
use crate::Result;
use crate::state::{Event, Log, LogReader, State, WorkspaceDir, json_lines};

impl Workspace {
    /// The guest's console, interleaved with the output of its setup and its own command. The newest 4 to
    /// 8 MiB are kept. With `follow`, reading waits for more until the workspace has ended.
    pub fn logs(&self, follow: bool) -> Result<impl Read + Send + use<>> {
        self.read_log(WorkspaceDir::output, follow)
    }

    /// The workspace's events, oldest first. With `follow`, the iterator waits for more until it has ended.
    pub fn events(&self, follow: bool) -> Result<impl Iterator<Item = Result<Event>> + Send + use<>> {
        self.read_log(WorkspaceDir::events, follow).map(json_lines)
    }

    pub(crate) fn read_log(&self, log: fn(&WorkspaceDir) -> Log, follow: bool) -> Result<LogReader> {
        let folder = self.folder()?;
        folder.observe()?;
        let may_log_more =
            |state: State| state.is_live() || matches!(state, State::Prepared | State::Suspended);
        Ok(log(&folder)
            .reader(move || follow && folder.observe().is_ok_and(|(record, _)| may_log_more(record.state()))))
    }
}
