//! Finds what a guest has changed in the chosen parts of its folders, and applies that.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, PathBuf};

use base::Digest;

use super::apply::{apply, check_same_branch, find_conflicts};
use super::baseline::Baseline;
use super::guest_changes::{Findings, Survey};
use super::options::SyncOptions;
use super::report::{Diff, FolderDiff};
use crate::config::StoredVolume;
use crate::guest::Agent;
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
        options: &SyncOptions,
    ) -> Result<Examined> {
        let mut examined = Examined { folders: Vec::new(), fingerprints: Vec::new() };
        let choices = choose_folders(folder, definition, &options.paths)?;
        let mut found = HashSet::new();
        for (index, volume, wanted) in &choices {
            let baseline = Baseline::read(folder, *index, volume)?;
            let findings = Survey::take(self, &baseline, wanted)?.finish(folder, !options.dry_run)?;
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
        examined: &Examined,
        expected: &str,
    ) -> Result<bool> {
        let whole = self.examine(folder, definition, &SyncOptions::default())?;
        if !is_digest(expected, &whole.digest()) {
            return Ok(false);
        }
        let seen: HashSet<_> = whole.fingerprints.into_iter().collect();
        Ok(examined.fingerprints.iter().all(|fingerprint| seen.contains(fingerprint)))
    }

    pub(crate) fn sync(
        &self,
        folder: &WorkspaceDir,
        definition: &Definition,
        options: &SyncOptions,
    ) -> Result<Diff> {
        let writes = definition.writable_folders().filter(|_| !options.dry_run);
        let _locks = writes.map(|(index, _)| Baseline::lock(folder, index)).collect::<Result<Vec<_>>>()?;
        let examined = self.examine(folder, definition, options)?;
        let digest = examined.digest();

        if let Some(expected) = &options.expect
            && !is_digest(expected, &digest)
        {
            // A caller may look at all the changes, and then take some.
            if options.paths.is_empty()
                || !self.is_subset_of_expected(folder, definition, &examined, expected)?
            {
                let remedy = "Nothing was synced. Look again with `microagent diff`, and give the digest that it prints.";
                return Err(Error::new(
                    ErrorKind::Conflict,
                    "the changes no longer match the --expect digest",
                    remedy,
                ));
            }
        }
        if !options.allow_branch_change {
            for (baseline, findings) in &examined.folders {
                check_same_branch(baseline, &findings.edits)?;
            }
        }

        let sync_folder = |(baseline, findings): (Baseline, Findings)| {
            let conflicts = match options.dry_run {
                true => find_conflicts(&baseline, &findings.edits),
                false => apply(&baseline, &findings.edits, folder.name()),
            };
            FolderDiff::new(&baseline, findings, &conflicts?)
        };
        Ok(Diff { digest, folders: examined.folders.into_iter().map(sync_folder).collect::<Result<_>>()? })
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

fn is_digest(typed: &str, digest: &str) -> bool {
    [digest, digest.trim_start_matches("sha256:")].iter().any(|form| form.eq_ignore_ascii_case(typed.trim()))
}
