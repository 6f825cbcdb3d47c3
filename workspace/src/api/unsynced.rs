//! Refuses to drop work that is only in a workspace.

use std::sync::Arc;

use super::workspace::Workspace;
use crate::Result;
use crate::sync::{find_unsynced, has_writable_folder, refuse_if_unsynced};
use crate::vm::ControlClient;

impl Workspace {
    /// Fails with a `Conflict` that names them, if its copied folders hold changes that are not on the host, or
    /// commits that have been neither bundled nor pushed. It changes nothing.
    pub fn check_no_unsynced_work(&self) -> Result<()> {
        if !has_writable_folder(&self.folder()?)? {
            return Ok(());
        }
        refuse_if_unsynced(&self.name, self.with_guest(("diff", false), find_unsynced))
    }

    /// The same, but it fails only if the running guest does show some.
    pub(crate) fn check_no_unsynced_work_while_running(&self, remote: &Arc<ControlClient>) -> Result<()> {
        // A run that is not kept removes itself as it ends, with whatever its caller chose to discard.
        let definition = remote.folder.definition().ok().filter(|_| !remote.folder.is_temporary());
        match definition.map(|definition| find_unsynced(remote.clone(), &remote.folder, &definition)) {
            Some(found @ Ok(_)) => refuse_if_unsynced(&self.name, found),
            _ => Ok(()),
        }
    }
}
