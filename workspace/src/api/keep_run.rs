//! Decides whether a run's workspace is kept after the run. A run with a copied folder is made durable before
//! its command starts, and is deleted only once it is known to hold no changes, so a crash cannot lose any.

use std::sync::Arc;

use protocol::agent::AgentRequest;

use super::host::Host;
use super::workspace::Workspace;
use crate::config::Identity;
use crate::guest::{AGENT_TIMEOUT, Agent, Guest};
use crate::policy::Access;
use crate::spec::Plan;
use crate::state::{Definition, WorkspaceDir};
use crate::sync::{ChangeKind, Diff, FolderDiff, SyncOptions, sync};
use crate::vm::{Remains, StopRequest, SupervisorHandle};
use crate::{Error, Result};

pub struct Retention {
    workspace: Workspace,
    /// What the caller asked for, if anything.
    keep: Option<bool>,
    sync: bool,
    /// Whether it writes to a disk of the user's, which outlasts it.
    writes_host_disk: bool,
}

/// The state of a run's copied folders after its command has ended.
pub struct FolderOutcome {
    /// Whether the workspace may hold the only copy of an edit or a commit.
    holds_work: bool,
    synced: Result<Option<Diff>>,
}

impl Retention {
    /// Returns `None` for a run whose files are always thrown away.
    pub fn of(
        host: &Host,
        plan: &Plan,
        definition: &Definition,
        identity: &Identity,
    ) -> Result<Option<Self>> {
        if plan.spec.sync && definition.writable_folders().next().is_none() {
            return Err(Error::invalid("--sync was given, but no writable folder", "Add -v FOLDER:/path."));
        }
        if plan.spec.sync {
            for (_, volume) in definition.writable_folders() {
                host.context.policy.check_path(&volume.source, Access::Sync)?;
            }
        }

        // With --sync, --rm is ignored, so that changes which could not be synced are kept.
        let keep = plan.spec.keep.filter(|keep| *keep || !plan.spec.sync);
        let workspace = host.workspace(&plan.name)?.caller(plan.spec.caller.clone().id(&identity.request_id));
        let writes_host_disk = definition.volumes.iter().any(|volume| volume.is_writable_disk());
        Ok(plan.may_keep(definition).then_some(Self {
            workspace,
            keep,
            sync: plan.spec.sync,
            writes_host_disk,
        }))
    }

    /// Removes the workspace of a run whose guest did not boot, unless the caller asked to keep it.
    pub fn discard_unless_asked_to_keep(&self) {
        if self.keep != Some(true) {
            self.discard();
        }
    }

    /// Removes the workspace of a run whose command never started.
    pub fn discard(&self) {
        let _ = self.remove();
    }

    /// Removes the workspace without checking for unsynced work. A quarantined one stays.
    fn remove(&self) -> Result<bool> {
        self.workspace.remove(false, true)
    }

    /// Syncs the copied folders if that was asked for, and checks for changes that remain. `guest` is `None` if
    /// the connection to it was lost.
    pub fn sync_and_check(&self, guest: Option<Arc<dyn Guest>>, folder: &WorkspaceDir) -> FolderOutcome {
        let Some(guest) = guest.filter(|_| self.sync || self.keep.is_none()) else {
            return FolderOutcome { holds_work: true, synced: Ok(None) };
        };

        let agent = Agent(&*guest);
        // What the command left running must not edit a file after it has been looked at.
        let definition = agent
            .ask::<()>(&AgentRequest::Freeze { turn: u64::MAX, sync: false }, AGENT_TIMEOUT)
            .and(folder.definition());
        if !self.sync {
            let holds_work = definition.and_then(|definition| agent.has_changes(folder, &definition));
            return FolderOutcome { holds_work: holds_work.unwrap_or(true), synced: Ok(None) };
        }

        let synced = definition.clone().and_then(|definition| {
            let rules = self.workspace.context.copy_in_rules(&definition)?;
            sync(&guest, folder, &definition, &rules, &SyncOptions::default(), true)
        });
        // Files that the old .gitignore rules skipped may not be ignored by the new ones.
        let has_new_rules = |diff: &Diff| {
            diff.folders
                .iter()
                .flat_map(|folder| &folder.changes)
                .any(|change| change.path.ends_with(".gitignore"))
        };
        let has_more = || {
            definition
                .as_ref()
                .map_or(true, |definition| agent.has_changes(folder, definition).unwrap_or(true))
        };
        // A file may have been deleted only by being moved to where it is skipped.
        let may_hold_more = |folder: &FolderDiff| {
            folder.commits
                || !folder.skipped.is_empty()
                    && folder.changes.iter().any(|change| change.kind == ChangeKind::Deleted)
        };
        let is_fully_synced = |diff: &Diff| {
            diff.conflicts().next().is_none()
                && !diff.folders.iter().any(may_hold_more)
                && !(has_new_rules(diff) && has_more())
        };

        FolderOutcome { holds_work: !synced.as_ref().is_ok_and(is_fully_synced), synced: synced.map(Some) }
    }

    /// Shuts the guest down if any disk is wanted after the run. Otherwise it cuts the power, and removes the workspace.
    pub fn end_vm(
        &self,
        vm: &SupervisorHandle,
        request: StopRequest,
        outcome: &FolderOutcome,
    ) -> Result<Remains> {
        if self.writes_host_disk || self.keep.unwrap_or(outcome.holds_work) {
            return vm.finish(request);
        }
        vm.discard(StopRequest { grace: None, ..request }, self.workspace.context.state.scratch_path())
    }

    /// Call this once the VM has ended. Returns whether the workspace is kept, and what was synced.
    pub fn keep_or_remove(
        self,
        FolderOutcome { holds_work, synced }: FolderOutcome,
        is_removed: bool,
    ) -> Result<(bool, Option<Diff>)> {
        let Workspace { context, name, .. } = &self.workspace;
        let kept = !is_removed && (self.keep.unwrap_or(holds_work) || self.remove().is_err());
        if kept && self.keep.is_none() {
            context
                .progress
                .notice(&format!("kept the workspace {name} for its changes; see `microagent diff {name}`"));
        }
        synced.map(|synced| (kept, synced))
    }
}
