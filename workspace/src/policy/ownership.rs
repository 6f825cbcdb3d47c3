//! Which workspaces belong to callers. The rest are the operator's, and a bounded host does not see them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;

use base::ScratchFolder;

use super::Policy;
use crate::error::Cannot;
use crate::state::{StateDir, WorkspaceDir};
use crate::{Error, ErrorKind, Result};

fn operators_name(kind: ErrorKind, name: &str) -> Error {
    let message = format!("{name} is a workspace of this server's operator, which callers cannot use");
    Error::new(
        kind,
        message,
        "Choose another name. Callers have only the workspaces that were made through a server.",
    )
}

impl Policy {
    /// The error for a new workspace whose name is in use.
    pub fn name_taken(&self, state: &StateDir, name: &str) -> Error {
        if state.locate(name).is_ok_and(|folder| !self.sees(&folder)) {
            return operators_name(ErrorKind::Conflict, name);
        }
        let remedy =
            format!("Choose another name, or use that workspace: `microagent status {name}` shows it.");
        Error::new(ErrorKind::Conflict, format!("there is already a workspace named {name}"), remedy)
    }

    /// Marks a new folder as a caller's, if there is room for one more.
    pub fn claim_for_caller(&self, state: &StateDir, folder: &WorkspaceDir) -> Result<()> {
        let Some(limits) = &self.0 else { return Ok(()) };
        let counted = match limits.max_workspaces {
            Some(_) => Some(Self::count_served(state).cannot("count the workspaces")?),
            None => None,
        };
        if let Some((_lock, count)) = &counted
            && let Some(limit) = limits.max_workspaces
            && *count >= limit
        {
            let message = format!("this server allows {limit} workspaces, and has {count}");
            let remedy = "Delete one, or ask the server's operator to raise --max-workspaces.";
            return Err(Error::new(ErrorKind::ResourceExhausted, message, remedy));
        }
        folder.mark_served()
    }

    /// Counts callers' workspaces. The count stays true for as long as the returned lock file is open.
    fn count_served(state: &StateDir) -> io::Result<(File, u64)> {
        let lock = File::open(state.runs_dir())?;
        lock.lock()?;
        ScratchFolder::collect_abandoned(&state.runs_dir());

        // In this order, a workspace that is moved into place meanwhile is seen at least once.
        let mut names = HashSet::new();
        for parent in [state.runs_dir(), state.kept_dir()] {
            let entries = fs::read_dir(parent).into_iter().flatten().flatten();
            let served = entries.filter(|entry| WorkspaceDir::at(entry.path()).is_caller_owned());
            names.extend(
                served.map(|entry| entry.file_name()).filter(|name| name.as_encoded_bytes()[0] != b'.'),
            );
        }
        Ok((lock, names.len() as u64))
    }

    pub fn sees(&self, folder: &WorkspaceDir) -> bool {
        self.0.is_none() || folder.is_caller_owned()
    }

    /// The folder of a workspace that this host may act on.
    pub fn find(&self, state: &StateDir, name: &str) -> Result<WorkspaceDir> {
        let folder = state.locate(name)?;
        let Some(limits) = &self.0 else { return Ok(folder) };
        if !folder.is_caller_owned() {
            return Err(operators_name(ErrorKind::NotFound, name));
        }
        let mut definition = folder.definition()?;
        definition.connectivity.forwards = folder.requested_ports(&definition)?;
        match limits.check_definition(&definition) {
            Ok(()) => Ok(folder),
            Err(error) => Err(error.about(format_args!("{name} was made under wider limits"))),
        }
    }
}
