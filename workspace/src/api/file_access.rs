//! Reaches a workspace's files, whether or not it is running.

use std::sync::Arc;

use super::workspace::Workspace;
use crate::Result;
use crate::guest::Guest;
use crate::launch::MaintenanceDisks;
use crate::state::{Definition, State, WorkspaceDir};

impl Workspace {
    /// Does `work` in the guest if it is running or suspended, and otherwise in a maintenance VM.
    pub(crate) fn with_guest<T>(
        &self,
        (verb, writes): (&'static str, bool),
        work: impl FnOnce(Arc<dyn Guest>, &WorkspaceDir, &Definition) -> Result<T>,
    ) -> Result<T> {
        let control = self.running_guest(verb)?;
        match control.folder.state()? {
            State::Running => work(control.clone(), &control.folder, &control.folder.definition()?),
            _ => self.with_maintenance_vm((verb, writes), work),
        }
    }

    /// Boots a VM on the workspace's disks only to do `work`, since the host never parses a guest's filesystem.
    /// None of its own commands starts, and its state does not change.
    pub(crate) fn with_maintenance_vm<T>(
        &self,
        (verb, writes): (&str, bool),
        work: impl FnOnce(Arc<dyn Guest>, &WorkspaceDir, &Definition) -> Result<T>,
    ) -> Result<T> {
        let folder = &self.folder()?;
        let reads_quarantined = !writes && folder.quarantine().is_set();
        let owner = if reads_quarantined {
            None
        } else {
            folder.quarantine().check_allows(verb)?;
            Some(folder.locks().own(verb)?)
        };
        let disks = owner.as_ref().map_or(MaintenanceDisks::Overlaid, MaintenanceDisks::Owned);
        self.context.maintain(folder, disks, (verb, writes), work)
    }
}
