//! Work that is only in a workspace. No command discards it unless the caller says to.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use base::Digest;

use super::baseline::Baseline;
use super::changes::HostFolder;
use super::git::{GuestGit, unsaved_commits};
use super::guest_changes::Survey;
use super::item::as_path;
use super::report::summarize_paths;
use crate::guest::{Agent, Guest};
use crate::state::{Definition, WorkspaceDir};
use crate::{Error, ErrorKind, Result};

/// The most repositories that git is asked about. Any others whose references have moved count as unsaved.
const MAX_REPOSITORIES: usize = 64;

/// The changes and commits that are not on the host. The paths are the guest's.
#[derive(Default)]
pub struct Unsynced {
    /// Each changed path, and the fingerprint of its change.
    changes: Vec<(PathBuf, Digest)>,
    /// Each git directory that has commits of its own, and those commits if git could list them.
    repositories: Vec<(PathBuf, Option<BTreeSet<String>>)>,
}

impl Unsynced {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.repositories.is_empty()
    }

    /// Removes the work that `other` holds too.
    pub fn without(mut self, other: Self) -> Self {
        let changes: HashSet<_> = other.changes.into_iter().map(|(_, fingerprint)| fingerprint).collect();
        let commits: BTreeSet<_> =
            other.repositories.into_iter().filter_map(|(_, commits)| commits).flatten().collect();
        self.changes.retain(|(_, fingerprint)| !changes.contains(fingerprint));
        self.repositories.retain(|(_, own)| !own.as_ref().is_some_and(|own| own.is_subset(&commits)));
        self
    }
}

/// Whether the workspace has a writable copy of a folder. A damaged definition is an error only if a baseline exists.
pub fn has_writable_folder(folder: &WorkspaceDir) -> Result<bool> {
    match folder.definition() {
        Ok(definition) => Ok(definition.writable_folders().next().is_some()),
        Err(error) if Baseline::is_any_in(folder) => Err(error),
        Err(_) => Ok(false),
    }
}

pub fn find_unsynced(
    guest: Arc<dyn Guest>,
    folder: &WorkspaceDir,
    definition: &Definition,
) -> Result<Unsynced> {
    let mut unsynced = Unsynced::default();
    let everything = [Vec::new()];
    for (index, volume) in definition.writable_folders() {
        let baseline = Baseline::read(folder, index, volume)?;
        let findings = Survey::take(&Agent(&*guest), &baseline, &everything)?.finish(folder, false)?;
        let in_guest = |place: &[u8]| volume.in_guest(as_path(place));

        // A folder's path says less than those of the files in it, so it comes after them.
        let mut edits: Vec<_> = findings.edits.iter().zip(findings.fingerprints(&baseline)?).collect();
        edits.sort_by_key(|(edit, _)| edit.is_folder());
        let on_host = HostFolder::of(&baseline);
        let missing = edits.into_iter().filter(|(edit, _)| !on_host.has_result_of(edit));
        unsynced.changes.extend(missing.map(|(edit, fingerprint)| (in_guest(&edit.place), fingerprint)));
        unsynced
            .changes
            .extend(findings.maybe_renamed.iter().map(|place| (in_guest(place), Digest::of(place))));

        for (number, place) in findings.moved_repositories.iter().enumerate() {
            let git = GuestGit {
                guest: guest.clone(),
                workspace: folder.name(),
                definition,
                baseline: &baseline,
                place,
            };
            let commits = if number < MAX_REPOSITORIES { unsaved_commits(&git)? } else { None };
            if !commits.as_ref().is_some_and(BTreeSet::is_empty) {
                unsynced.repositories.push((in_guest(place), commits));
            }
        }
    }
    Ok(unsynced)
}

/// Fails with a conflict that names the work, if any was found.
pub fn refuse_if_unsynced(name: &str, found: Result<Unsynced>) -> Result<()> {
    let Unsynced { changes, repositories } = found.map_err(|error| {
        let message = format!("cannot tell whether {name} holds work that is not on the host: {error}");
        let remedy =
            format!("{} --force skips the check, and discards any unsynced work.", error.remediation());
        Error::new(error.kind(), message, remedy)
    })?;

    let mut held = Vec::new();
    let mut remedies = Vec::new();
    if let Some(paths) = summarize_paths(changes.iter().map(|(path, _)| path.as_path())) {
        held.push(format!("unsynced changes to {paths}"));
        remedies.push(format!("`microagent sync {name} [PATH]`"));
    }
    if let Some(paths) = summarize_paths(repositories.iter().map(|(path, _)| path.as_path())) {
        held.push(format!("unfetched commits in {paths}"));
        remedies.push(format!(
            "`microagent sync {name} --commits` or `microagent diff {name} --bundle FILE PATH`"
        ));
    }
    if held.is_empty() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Conflict,
        format!("{name} holds {}", held.join(", and ")),
        format!("Save them with {}, or discard them with --force.", remedies.join(" and ")),
    ))
}
