//! Seeing what a workspace has changed in its folders, and taking that back to the host.

use std::path::{Path, PathBuf};

use super::workspace::Workspace;
use crate::guest::Agent;
use crate::policy::Access;
use crate::sync::{Baseline, Diff, GuestGit, SyncOptions, choose_folders, write_bundle};
use crate::{Error, Result};

impl Workspace {
    /// What it has changed in the folders that were copied into it, running or not.
    ///
    /// With `paths`, only what is at those. Each is from the top of a folder, or is absolute in the guest or
    /// on the host. A new file that git ignores counts only if it is named.
    pub fn diff(&self, paths: &[PathBuf]) -> Result<Diff> {
        self.sync(&SyncOptions {
            paths: paths.into(),
            dry_run: true,
            expect: None,
            allow_branch_change: true,
        })
    }

    /// Makes those changes on the host, and returns them. One that [conflicts](Diff::conflicts) is left
    /// out, which is no error. If this is interrupted, it can be called again.
    pub fn sync(&self, options: &SyncOptions) -> Result<Diff> {
        let (folder, verb) = (self.folder()?, if options.dry_run { "diff" } else { "sync" });
        self.caller.check()?;
        (!options.dry_run).then(|| folder.quarantine().check_allows(verb)).transpose()?;
        for (_, volume, _) in choose_folders(&folder, &folder.definition()?, &options.paths)? {
            (!options.dry_run)
                .then(|| self.context.policy.check_path(&volume.source, Access::Sync))
                .transpose()?;
        }
        let diff = self.with_guest((verb, false), |guest, folder, definition| {
            Agent(&*guest).sync(folder, definition, options)
        })?;
        let (all, left) =
            (diff.folders.iter().map(|folder| folder.changes.len()).sum::<usize>(), diff.conflicts().count());
        if !options.dry_run && all > left {
            // The files are on the host, whether or not there is room to say so.
            let _ = self.note_event(
                &*self.remote(verb)?,
                &format!("{} of its changes were synced to the host", all - left),
            );
        }
        Ok(diff)
    }

    /// Writes the commits that were made in a folder since it was copied as a git bundle, and returns their
    /// number. With none, it writes no file. The image must have git. `folder` chooses
    /// among several, or names a repository inside one.
    pub fn bundle(&self, folder: Option<&Path>, target: impl AsRef<Path>) -> Result<u64> {
        self.context.policy.check_path(target.as_ref(), Access::Write)?;
        let (home, paths) = (self.folder()?, Vec::from_iter(folder.map(PathBuf::from)));
        let definition = home.definition()?;
        let [(index, volume, wanted)] = &choose_folders(&home, &definition, &paths)?[..] else {
            return Err(Error::invalid("a bundle is for one folder", "Name one, by its path in the guest."));
        };
        let baseline = Baseline::read(&home, *index, volume)?;
        self.with_guest(("diff", false), |guest, _, definition| {
            let git =
                GuestGit { guest, workspace: &self.name, definition, baseline: &baseline, place: &wanted[0] };
            write_bundle(&git, &home, target.as_ref())
        })
    }
}
