//! Brings the host's changes to a copied folder into the guest.

use std::sync::Arc;

use super::baseline::Baseline;
use super::changes::{check_same_branch, open_host_folder};
use super::git::{GuestGit, Repository, send_commits};
use super::guest_changes::Findings;
use super::guest_tree::GuestTree;
use super::host_changes::{HostChanges, HostSurvey};
use super::item::{Place, as_path};
use super::merge::Side;
use super::options::PushOptions;
use super::report::FolderDiff;
use super::select_files::CopyRules;
use super::spool::Spool;
use super::transfer::{Interruption, Outcome, Transfer};
use crate::guest::{Agent, Guest};
use crate::state::{Definition, WorkspaceDir};
use crate::{Error, Result};

/// One copied folder, and how it is pushed. Its caller holds the baseline's lock for each call.
pub struct Pusher<'a> {
    pub folder: &'a WorkspaceDir,
    pub definition: &'a Definition,
    pub rules: &'a CopyRules,
    pub options: &'a PushOptions,
    pub baseline: Baseline,
    /// Whether edits are pushed as they are saved, with nobody reading of a conflict first.
    pub is_watching: bool,
}

impl Pusher<'_> {
    /// Finds the host's changes. Their contents are kept in the spool.
    pub fn survey<T>(&self, spool: &Spool, look: impl FnOnce(&HostSurvey<'_>) -> Result<T>) -> Result<T> {
        let tree = open_host_folder(&self.baseline, self.folder.name())?;
        look(&HostSurvey { baseline: &self.baseline, rules: self.rules, tree: &tree, spool })
    }

    /// Makes `changes` in the guest, and then sends the host's new commits if `wanted` is all of the folder.
    pub fn push(
        &mut self,
        guest: &Arc<dyn Guest>,
        spool: &Spool,
        changes: HostChanges,
        wanted: &[Place],
    ) -> Result<FolderDiff> {
        let HostChanges { edits, skipped, .. } = changes;
        let sends_commits = wanted.iter().any(Vec::is_empty) && !self.options.dry_run;
        if !self.options.allow_branch_change {
            check_same_branch(&self.baseline, &edits, "pushed")?;
        }

        let agent = Agent(&**guest);
        let tree = GuestTree::open(&agent, &self.baseline, spool)?;
        let transfer = Transfer {
            tree: &tree,
            to: Side::Guest,
            winner: self.options.winner.side(),
            is_dry_run: self.options.dry_run,
            remembers_conflicts: !self.is_watching,
            refused_links: Default::default(),
            spool,
        };
        let outcome: Outcome = transfer.run(&mut self.baseline, &edits)?.map_err(explain)?;

        for index in
            (0..self.baseline.heads.len()).filter(|_| sends_commits && self.options.allow_branch_change)
        {
            let (place, old) = &self.baseline.heads[index];
            let repository = Repository::holding(&self.baseline.volume.top().join(as_path(place)));
            if let Some(head) = repository.and_then(|repository| repository.head()).filter(|head| head != old)
            {
                self.baseline.record_head(index, head)?;
            }
        }

        let mut branches = Vec::new();
        for (place, repository) in if sends_commits { self.baseline.repositories() } else { Vec::new() } {
            let (workspace, definition, baseline) = (self.folder.name(), self.definition, &self.baseline);
            let git = GuestGit { guest: guest.clone(), workspace, definition, baseline, place: &place };
            branches.extend(send_commits(&git, &tree, &repository, outcome.conflicts.is_empty())?);
        }
        FolderDiff::new(
            &self.baseline,
            Findings { edits, skipped, ..Findings::default() },
            &outcome,
            branches,
        )
    }
}

fn explain(Interruption { place, error, .. }: Interruption<'_>) -> Error {
    let error =
        error.downcast::<Error>().unwrap_or_else(|error| Error::io("cannot keep a file's contents", &error));
    let remedy = format!("{} Nothing is lost on either side, and another push goes on.", error.remediation());
    Error::new(error.kind(), format!("the push stopped at {:?}: {error}", as_path(&place)), remedy)
}
