//! Seeing what a workspace has changed in its folders, and taking that back to the host.

use std::path::{Path, PathBuf};

use super::workspace::Workspace;
use crate::policy::Access;
use crate::sync::{Baseline, Diff, GuestGit, SyncOptions, choose_folders, sync, write_bundle};
use crate::{Error, Result};

impl Workspace {
    /// What the workspace has changed in the folders that were copied into it. It need not be running.
    ///
    /// With `paths`, only changes under those paths count. Each is relative to the top of a folder, or is absolute
    /// in the guest or on the host. A new file that git ignores counts only if it is named.
    pub fn diff(&self, paths: &[PathBuf]) -> Result<Diff> {
        self.sync(&SyncOptions {
            paths: paths.into(),
            dry_run: true,
            allow_branch_change: true,
            ..SyncOptions::default()
        })
    }

    /// Applies the workspace's changes to the folders on the host, and returns them. Changes that the host has made
    /// to other lines are kept. A change that [conflicts](Diff::conflicts) is left out, which is not an error. If interrupted, this can be called again.
    pub fn sync(&self, options: &SyncOptions) -> Result<Diff> {
        let folder = self.folder()?;
        let verb = if options.dry_run { "diff" } else { "sync" };
        let is_trusted = self.context.policy.limits().is_none();
        self.caller.check()?;
        if !options.dry_run {
            folder.quarantine().check_allows(verb)?;
        }
        if options.commits && !options.paths.is_empty() {
            return Err(Error::invalid(
                "--commits is for whole folders, and a path was given",
                "Give one or the other.",
            ));
        }
        for (index, volume, _) in choose_folders(&folder, &folder.definition()?, &options.paths)? {
            if !options.dry_run {
                self.context.policy.check_path(&volume.source, Access::Sync)?;
            }
            // A worktree's repository may be somewhere else.
            if options.commits && !is_trusted {
                for (_, repository) in Baseline::read(&folder, index, volume)?.repositories() {
                    self.context.policy.check_path(&repository.common_dir, Access::Sync)?;
                }
            }
        }

        let diff = self.with_guest((verb, false), |guest, folder, definition| {
            sync(&guest, folder, definition, &self.context.copy_in_rules(definition)?, options, is_trusted)
        })?;

        let changes: usize = diff.folders.iter().map(|folder| folder.changes.len()).sum();
        let conflicts = diff.conflicts().count();
        if !options.dry_run && changes > conflicts {
            // The files are already on the host, so a failure to log the event is ignored.
            let detail = format!("{} of its changes were synced to the host", changes - conflicts);
            let _ = self.control_client(verb).and_then(|client| self.record_event(&client, &detail));
        }
        Ok(diff)
    }

    /// Writes the commits that were made in a folder since it was copied as a git bundle, and returns their
    /// number. With none, it writes no file. The image must have git. `folder` chooses
    /// among several, or names a repository inside one.
    pub fn bundle(&self, folder: Option<&Path>, target: impl AsRef<Path>) -> Result<u64> {
        self.context.policy.check_path(target.as_ref(), Access::Write)?;
        let workspace_dir = self.folder()?;
        let paths = Vec::from_iter(folder.map(PathBuf::from));
        let definition = workspace_dir.definition()?;
        let [(index, volume, wanted)] = &choose_folders(&workspace_dir, &definition, &paths)?[..] else {
            return Err(Error::invalid("a bundle is for one folder", "Name one, by its path in the guest."));
        };

        let baseline = Baseline::read(&workspace_dir, *index, volume)?;
        self.with_guest(("diff", false), |guest, _, definition| {
            let git =
                GuestGit { guest, workspace: &self.name, definition, baseline: &baseline, place: &wanted[0] };
            write_bundle(&git, &workspace_dir, target.as_ref())
        })
    }
}
