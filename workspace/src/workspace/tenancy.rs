//! The workspace of a run that may outlast it. One with a folder is made durable before its command starts,
//! and is deleted only once it is known to hold no edit, so that no crash can lose one.

use std::fs::File;
use std::sync::Arc;

use protocol::agent::AgentRequest;

use super::{Agent, TIMEOUT};
use crate::bounds::Access;
use crate::process::{BootTimes, Supervisor, Tenure};
use crate::spec::Plan;
use crate::state::{Definition, Folder};
use crate::{ChangeKind, Diff, Error, FolderDiff, Host, Identity, Result, Start, SyncOptions, Workspace};

pub struct Tenancy {
    workspace: Workspace,
    /// What the caller asked for, if anything.
    keep: Option<bool>,
    sync: bool,
}

/// How a run's folders stand when its command has ended.
pub struct Settled {
    /// Whether an edit or a commit may be in the workspace alone.
    holds_work: bool,
    synced: Result<Option<Diff>>,
}

impl Tenancy {
    /// Nothing, for a run whose files are thrown away.
    pub fn of(
        host: &Host,
        plan: &Plan,
        definition: &Definition,
        identity: &Identity,
    ) -> Result<Option<Self>> {
        if plan.spec.sync && definition.writable_folders().next().is_none() {
            return Err(Error::invalid("--sync was given, but no writable folder", "Add -v FOLDER:/path."));
        }
        for (_, volume) in definition.writable_folders().filter(|_| plan.spec.sync) {
            host.check_path(&volume.source, Access::Sync)?;
        }
        // What could not be synced is kept, even so.
        let keep = plan.spec.keep.filter(|keep| *keep || !plan.spec.sync);
        let workspace = host.workspace(&plan.name)?.caller(plan.spec.caller.clone().id(&identity.request_id));
        Ok(plan.may_keep(definition).then_some(Self { workspace, keep, sync: plan.spec.sync }))
    }

    pub fn start(&self, folder: &Folder, owner: File, cold: bool) -> Result<(Arc<Supervisor>, BootTimes)> {
        let started = self.workspace.launch(
            folder,
            owner,
            &Start::default().cold(cold),
            Tenure::Attached,
            Default::default(),
        );
        started.inspect_err(|_| _ = (self.keep != Some(true)).then(|| self.discard()))
    }

    /// Removes the workspace of a run whose command never started.
    pub fn discard(&self) {
        let _ = self.remove();
    }

    /// Without looking for work in it. One that has been quarantined meanwhile stays.
    fn remove(&self) -> Result<bool> {
        self.workspace.remove(false, true)
    }

    /// `guest` is absent if it has been lost.
    pub fn settle(&self, guest: Option<&Supervisor>, folder: &Folder) -> Settled {
        let Some(guest) = guest.filter(|_| self.sync || self.keep.is_none()) else {
            return Settled { holds_work: true, synced: Ok(None) };
        };
        let errands = Agent(guest);
        // What the command left running must not edit a file after it has been looked at.
        let definition = errands
            .ask::<()>(&AgentRequest::Freeze { turn: u64::MAX, sync: false }, TIMEOUT)
            .and(folder.definition());
        if !self.sync {
            let holds_work = definition.and_then(|definition| errands.has_changes(folder, &definition));
            return Settled { holds_work: holds_work.unwrap_or(true), synced: Ok(None) };
        }
        let synced = definition
            .clone()
            .and_then(|definition| errands.sync(folder, &definition, &SyncOptions::default()));
        // What was skipped by the host's old rules may count by those that it has now.
        let has_new_rules = |diff: &Diff| {
            diff.folders
                .iter()
                .flat_map(|folder| &folder.changes)
                .any(|change| change.path.ends_with(".gitignore"))
        };
        let has_more = || {
            definition
                .as_ref()
                .map_or(true, |definition| errands.has_changes(folder, definition).unwrap_or(true))
        };
        // A file may have been deleted only by being moved to where it is skipped.
        let may_hold_more = |folder: &FolderDiff| {
            folder.commits
                || !folder.skipped.is_empty()
                    && folder.changes.iter().any(|change| change.kind == ChangeKind::Deleted)
        };
        let is_whole = |diff: &Diff| {
            diff.conflicts().next().is_none()
                && !diff.folders.iter().any(may_hold_more)
                && !(has_new_rules(diff) && has_more())
        };
        Settled { holds_work: !synced.as_ref().is_ok_and(is_whole), synced: synced.map(Some) }
    }

    /// Once the VM has ended. Returns whether the workspace is kept, and what was synced.
    pub fn conclude(self, Settled { holds_work, synced }: Settled) -> Result<(bool, Option<Diff>)> {
        let Workspace { host, name, .. } = &self.workspace;
        let kept = self.keep.unwrap_or(holds_work) || self.remove().is_err();
        if kept && self.keep.is_none() {
            host.progress
                .notice(&format!("kept the workspace {name} for its changes; see `microagent diff {name}`"));
        }
        synced.map(|synced| (kept, synced))
    }
}
