//! Reaches a workspace's files, whether or not it is running.

use std::sync::Arc;

use super::workspace::Workspace;
use crate::Result;
use crate::guest::Guest;
use crate::launch::MaintenanceDisks;
use crate::state::{Definition, State, WorkspaceDir};

impl Workspace {
    /// Does `work` in the guest if it is running, and otherwise in a maintenance VM.
    pub(crate) fn with_guest<T>(
        &self,
        (verb, writes): (&'static str, bool),
        work: impl FnOnce(Arc<dyn Guest>, &WorkspaceDir, &Definition) -> Result<T>,
    ) -> Result<T> {
        let remote = self.remote(verb)?;
        match remote.folder.state()? {
            State::Running => work(remote.clone(), &remote.folder, &remote.folder.definition()?),
            _ => self.with_maintenance_vm((verb, writes), work),
        }
    }

    /// Boots the workspace's disks for `work` alone, since the host never reads what a guest wrote.
    /// None of its own commands starts, and its state does not change.
    pub(crate) fn with_maintenance_vm<T>(
        &self,
        (verb, writes): (&str, bool),
        work: impl FnOnce(Arc<dyn Guest>, &WorkspaceDir, &Definition) -> Result<T>,
    ) -> Result<T> {
        let folder = &self.folder()?;
        let is_frozen = !writes && folder.quarantine().is_set();
        let owner = (!is_frozen)
            .then(|| folder.quarantine().check_allows(verb).and_then(|()| folder.locks().own(verb)))
            .transpose()?;
        self.context.maintain(
            folder,
            owner.as_ref().map_or(MaintenanceDisks::Shielded, MaintenanceDisks::Owned),
            (verb, writes),
            work,
        )
    }
}
