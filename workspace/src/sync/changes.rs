//! Finds what a guest has changed in the chosen parts of its folders, and applies that.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, PathBuf};
use std::sync::Arc;

use base::Digest;

use super::baseline::Baseline;
use super::git::{GuestGit, Repository, receive_commits};
use super::guest_changes::{Findings, Survey};
use super::host_tree::HostTree;
use super::item::{Edit, Item, as_path, is_within};
use super::links::Links;
use super::merge::Side;
use super::options::SyncOptions;
use super::report::{Diff, FolderDiff, SkipReason};
use super::select_files::{CopyRules, select_changes};
use super::spool::Spool;
use super::transfer::{Interruption, Outcome, Transfer};
use super::tree::{Entry, is_not_found};
use crate::config::StoredVolume;
use crate::guest::{Agent, Guest};
use crate::state::{Definition, WorkspaceDir};
use crate::{Error, ErrorKind, Result};

const MAX_PATHS: usize = 4096;

/// A volume, with its index and the paths in it that were asked for.
type Choice<'a> = (usize, &'a StoredVolume, Vec<Vec<u8>>);

pub fn choose_folders<'a>(
    folder: &WorkspaceDir,
    definition: &'a Definition,
    paths: &[PathBuf],
) -> Result<Vec<Choice<'a>>> {
    let mut all: Vec<_> =
        definition.writable_folders().map(|(index, volume)| (index, volume, Vec::new())).collect();
    if all.is_empty() {
        let message = format!("{} has no writable copy of a folder", folder.name());
        return Err(Error::new(
            ErrorKind::NotFound,
            message,
            "Create one with -v FOLDER:/path, or use `microagent cp`.",
        ));
    }
    if paths.len() > MAX_PATHS {
        return Err(Error::invalid(format!("more than {MAX_PATHS} paths were given"), "Name their folders."));
    }

    let whole = [PathBuf::from(".")];
    for path in if paths.is_empty() { &whole } else { paths } {
        let place = |volume: &StoredVolume| {
            let tops = [volume.mountpoint.as_ref(), volume.source.as_path()];
            let inside = tops.iter().find_map(|top| path.strip_prefix(top).ok()).unwrap_or(path);
            let inside: PathBuf = inside.components().filter(|part| *part != Component::CurDir).collect();
            let is_plain = inside.components().all(|part| matches!(part, Component::Normal(_)));
            (is_plain && !path.as_os_str().is_empty()).then(|| inside.as_os_str().as_bytes().to_vec())
        };

        let mut is_found = false;
        for (_, volume, wanted) in all.iter_mut().rev() {
            let Some(place) = place(volume) else { continue };
            wanted.push(place);
            is_found = true;
            // Volumes are in the order of mounting, so the last that holds an absolute path is the visible one.
            if path.is_absolute() {
                break;
            }
        }
        if !is_found {
            let remedy = "Give a path from the top of a folder, with no `..`, or its path in the guest.";
            return Err(Error::invalid(format!("{path:?} is not in a folder that was copied"), remedy));
        }
    }
    all.retain(|(.., wanted)| !wanted.is_empty());
    Ok(all)
}

/// The changes that were found in the chosen folders.
struct Examined {
    folders: Vec<(Baseline, Findings)>,
    /// One for each edit in all the folders.
    fingerprints: Vec<Digest>,
}

impl Examined {
    fn digest(&self) -> String {
        let bytes: Vec<_> =
            self.fingerprints.iter().flat_map(|fingerprint| *fingerprint.as_bytes()).collect();
        Digest::of(bytes).to_string()
    }
}

impl Agent<'_> {
    fn examine(
        &self,
        folder: &WorkspaceDir,
        definition: &Definition,
        rules: &CopyRules,
        options: &SyncOptions,
    ) -> Result<Examined> {
        let mut examined = Examined { folders: Vec::new(), fingerprints: Vec::new() };
        let choices = choose_folders(folder, definition, &options.paths)?;
        let mut found = HashSet::new();
        for (index, volume, wanted) in &choices {
            let baseline = Baseline::read(folder, *index, volume)?;
            let mut findings = Survey::take(self, &baseline, wanted)?.finish(folder, !options.dry_run)?;
            // The baseline's own list may have come with an import, or be from before these were put there.
            let mut is_withheld = rules.withheld_test();
            for edit in
                findings.edits.extract_if(.., |edit| is_withheld(&volume.top().join(as_path(&edit.place))))
            {
                findings.skipped.insert(edit.place, SkipReason::Excluded);
            }
            found.extend(wanted.iter().filter(|place| !findings.unknown.contains(place)));
            examined.fingerprints.extend(findings.fingerprints(&baseline)?);
            examined.folders.push((baseline, findings));
        }

        let mut wanted = choices.iter().flat_map(|(.., wanted)| wanted);
        if let Some(place) = wanted.find(|place| !found.contains(place)) {
            let message = format!("there is nothing to sync at {:?}", String::from_utf8_lossy(place));
            let remedy = "Give a path from the top of the folder, as `microagent diff` lists it.";
            return Err(Error::new(ErrorKind::NotFound, message, remedy));
        }
        Ok(examined)
    }

    /// Whether `examined` is a subset of all the changes, and `expected` is the digest of all the changes.
    fn is_subset_of_expected(
        &self,
        folder: &WorkspaceDir,
        definition: &Definition,
        rules: &CopyRules,
        examined: &Examined,
        expected: &str,
    ) -> Result<bool> {
        let whole = self.examine(folder, definition, rules, &SyncOptions::default())?;
        if !is_digest(expected, &whole.digest()) {
            return Ok(false);
        }
        let seen: HashSet<_> = whole.fingerprints.into_iter().collect();
        Ok(examined.fingerprints.iter().all(|fingerprint| seen.contains(fingerprint)))
    }

    /// Whether deleting the workspace would lose an edit or a commit.
    pub(crate) fn has_changes(&self, folder: &WorkspaceDir, definition: &Definition) -> Result<bool> {
        for (index, volume, wanted) in choose_folders(folder, definition, &[])? {
            if Survey::take(self, &Baseline::read(folder, index, volume)?, &wanted)?.has_changes(folder)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Applies the guest's changes on the host. `is_trusted` is false for the callers of a server.
pub fn sync(
    guest: &Arc<dyn Guest>,
    folder: &WorkspaceDir,
    definition: &Definition,
    rules: &CopyRules,
    options: &SyncOptions,
    is_trusted: bool,
) -> Result<Diff> {
    let agent = Agent(&**guest);
    let writes = definition.writable_folders().filter(|_| !options.dry_run);
    let _locks = writes.map(|(index, _)| Baseline::lock(folder, index)).collect::<Result<Vec<_>>>()?;
    let examined = agent.examine(folder, definition, rules, options)?;
    let digest = examined.digest();

    if let Some(expected) = &options.expect
        && !is_digest(expected, &digest)
    {
        // A caller may look at all the changes, and then take some.
        if options.paths.is_empty()
            || !agent.is_subset_of_expected(folder, definition, rules, &examined, expected)?
        {
            let remedy =
                "Nothing was synced. Look again with `microagent diff`, and give the digest that it prints.";
            return Err(Error::new(
                ErrorKind::Conflict,
                "the changes no longer match the --expect digest",
                remedy,
            ));
        }
    }
    if !options.allow_branch_change {
        for (baseline, findings) in &examined.folders {
            check_same_branch(baseline, &findings.edits, "synced")?;
        }
    }

    let mut folders = Vec::new();
    for (mut baseline, mut findings) in examined.folders {
        if !options.dry_run && findings.edits.iter().any(|edit| as_path(&edit.place).ends_with(".gitignore"))
        {
            // Without this record, the guest's rules could uncover a file for a later push.
            let selection = select_changes(&baseline.volume, rules, &[PathBuf::new()], &HashSet::new())?;
            baseline.record_ignored(selection.ignored)?;
        }
        let outcome = apply(&mut baseline, &findings.edits, folder, options)?;
        let obstacle = [
            (!outcome.conflicts.is_empty(), "a file is in conflict"),
            (options.expect.is_some(), "--expect covers the files, and not the commits"),
            (!is_trusted, "only the server's operator may move it"),
        ];
        let obstacle = obstacle.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason);

        let mut branches = Vec::new();
        if options.commits && !options.dry_run && !findings.moved_repositories.is_empty() {
            for (place, repository) in baseline.repositories() {
                let (guest, workspace) = (guest.clone(), folder.name());
                let git = GuestGit { guest, workspace, definition, baseline: &baseline, place: &place };
                branches.extend(receive_commits(&git, folder, &repository, obstacle)?);
            }
            findings.forget_saved_commits(&baseline)?;
        }
        folders.push(FolderDiff::new(&baseline, findings, &outcome, branches)?);
    }
    Ok(Diff { digest, folders })
}

/// Makes `edits` on the host, or in a dry run finds what would become of them.
fn apply(
    baseline: &mut Baseline,
    edits: &[Edit],
    folder: &WorkspaceDir,
    options: &SyncOptions,
) -> Result<Outcome> {
    let tree = match open_host_folder(baseline, folder.name()) {
        Err(_) if options.dry_run => {
            return Ok(Outcome {
                conflicts: edits.iter().map(|edit| edit.place.clone()).collect(),
                ..Outcome::default()
            });
        }
        tree => tree?,
    };
    let top = baseline.volume.top().to_owned();
    let links = Links::after(&top, edits);
    let is_refused = |edit: &&Edit| match &edit.new {
        Some(Item::Symlink(target)) => {
            baseline.refuses_links || !links.stays_inside(&edit.place, &target.bytes())
        }
        _ => false,
    };
    let transfer = Transfer {
        tree: &tree,
        to: Side::Host,
        winner: options.winner.side(),
        is_dry_run: options.dry_run,
        remembers_conflicts: true,
        refused_links: edits.iter().filter(is_refused).map(|edit| as_path(&edit.place)).collect(),
        spool: &Spool::new(folder)?,
    };

    transfer.run(baseline, edits)?.map_err(|Interruption { place, error, done }| {
        let (path, name) = (top.join(as_path(&place)), folder.name());
        if options.dry_run {
            return Error::io(format_args!("cannot read {path:?}"), &error);
        }
        let files = done.iter().filter(|edit| !(edit.is_folder() || edit.was_folder() && edit.new.is_none()));
        let (written, deleted): (Vec<&&Edit>, Vec<_>) = files.partition(|edit| edit.new.is_some());
        let (written, deleted) = (written.len(), deleted.len());
        let action = format!(
            "the sync stopped after writing {written} files and deleting {deleted}: cannot change {path:?}"
        );
        let error = Error::users_file(action, &top, &error);
        let remedy =
            format!("{} The rest is still in {name}: `microagent sync {name}` goes on.", error.remediation());
        Error::new(error.kind(), error, remedy)
    })
}

pub fn open_host_folder(baseline: &Baseline, workspace: &str) -> Result<HostTree> {
    let top = baseline.volume.top();
    HostTree::open(top, workspace).map_err(|error| {
        let message = format!("{} is no longer the folder that was copied: {error}", top.display());
        Error::new(
            ErrorKind::Conflict,
            message,
            "Put it back, or get the changes with `microagent diff --patch`.",
        )
    })
}

/// The host's folder, to be compared with edits. If it is gone, no edit counts as applied.
pub struct HostFolder(Option<HostTree>);

impl HostFolder {
    pub fn of(baseline: &Baseline) -> Self {
        Self(HostTree::open(baseline.volume.top(), "").ok())
    }

    pub fn has_result_of(&self, edit: &Edit) -> bool {
        match self.0.as_ref().map(|tree| tree.entry(&edit.place, false)) {
            // A deleted folder stays on the host if it holds files that only the host has.
            _ if edit.was_folder() && edit.new.is_none() => true,
            Some(Ok(entry)) => entry.read_item().and_then(|found| found.matches(&edit.new)).unwrap_or(false),
            Some(Err(error)) => edit.new.is_none() && is_not_found(&error),
            None => false,
        }
    }
}

/// Refuses if the host has checked out something else since the copy, in a repository that `edits` would change.
pub fn check_same_branch(baseline: &Baseline, edits: &[Edit], done: &str) -> Result<()> {
    for (place, copied_head) in &baseline.heads {
        let folder = baseline.volume.top().join(as_path(place));
        let is_edited = edits.iter().any(|edit| is_within(&edit.place, place));
        if is_edited
            && let Some(current_head) = Repository::holding(&folder).and_then(|repository| repository.head())
            && current_head != *copied_head
        {
            let folder = folder.components().as_path().display();
            return Err(Error::new(
                ErrorKind::Conflict,
                format!(
                    "{folder} was copied on {copied_head}, and the host has since switched to {current_head}"
                ),
                format!("Nothing was {done}. Switch back, or add --allow-branch-change to go ahead."),
            ));
        }
    }
    Ok(())
}

fn is_digest(typed: &str, digest: &str) -> bool {
    [digest, digest.trim_start_matches("sha256:")].iter().any(|form| form.eq_ignore_ascii_case(typed.trim()))
}
