//! Refuses to drop work that is only in a workspace.

use std::sync::Arc;

use super::workspace::Workspace;
use crate::Result;
use crate::sync::{find_unsynced, has_writable_folder, refuse_if_unsynced};
use crate::vm::ControlClient;

impl Workspace {
    /// Fails with a `Conflict` if the workspace's copied folders hold changes that are not on the host, or commits
    /// that have been neither bundled nor pushed. The error names them. Nothing is changed.
    pub fn check_no_unsynced_work(&self) -> Result<()> {
        if !has_writable_folder(&self.folder()?)? {
            return Ok(());
        }
        refuse_if_unsynced(&self.name, self.with_guest(("diff", false), find_unsynced))
    }

    /// Fails only if the running guest reports unsynced work. A guest that cannot be asked passes.
    pub(crate) fn check_no_unsynced_work_while_running(&self, control: &Arc<ControlClient>) -> Result<()> {
        // A temporary run removes itself as it ends, with whatever its caller chose to discard.
        let Ok(definition) = control.folder.definition() else { return Ok(()) };
        if control.folder.is_temporary() {
            return Ok(());
        }

        match find_unsynced(control.clone(), &control.folder, &definition) {
            Ok(found) => refuse_if_unsynced(&self.name, Ok(found)),
            Err(_) => Ok(()),
        }
    }
}
