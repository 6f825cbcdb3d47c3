//! Finds what a guest has changed in the chosen parts of its folders, and applies that.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, PathBuf};

use base::Digest;

use super::apply::{apply, check_same_branch, find_conflicts};
use super::baseline::Baseline;
use super::options::SyncOptions;
use super::report::{Diff, FolderDiff};
use super::survey::{Findings, Survey};
use crate::config::StoredVolume;
use crate::guest::Agent;
use crate::state::{Definition, WorkspaceDir};
use crate::{Error, ErrorKind, Result};

const MAX_PATHS: usize = 4096;

/// A volume's index, and the places in it that were asked for.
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
        // Volumes are in the order of mounting, so the last that holds an absolute path is the one that shows there.
        let holders = all
            .iter_mut()
            .rev()
            .filter_map(|(_, volume, wanted)| place(volume).map(|place| wanted.push(place)));
        if holders.take(if path.is_absolute() { 1 } else { usize::MAX }).count() == 0 {
            let remedy = "Give a path from the top of a folder, with no `..`, or its path in the guest.";
            return Err(Error::invalid(format!("{path:?} is not in a folder that was copied"), remedy));
        }
    }
    all.retain(|(.., wanted)| !wanted.is_empty());
    Ok(all)
}

/// What was found in each folder, and a fingerprint for each edit in all of them.
struct Examined(Vec<(Baseline, Findings)>, Vec<Digest>);

impl Examined {
    fn digest(&self) -> String {
        Digest::of(self.1.iter().flat_map(|print| *print.as_bytes()).collect::<Vec<_>>()).to_string()
    }
}

impl Agent<'_> {
    fn examine(
        &self,
        folder: &WorkspaceDir,
        definition: &Definition,
        options: &SyncOptions,
    ) -> Result<Examined> {
        let (mut examined, choices) =
            (Examined(Vec::new(), Vec::new()), choose_folders(folder, definition, &options.paths)?);
        let mut found = HashSet::new();
        for (index, volume, wanted) in &choices {
            let baseline = Baseline::read(folder, *index, volume)?;
            let findings = Survey::take(self, &baseline, wanted)?.finish(folder, !options.dry_run)?;
            found.extend(wanted.iter().filter(|place| !findings.unknown.contains(place)));
            examined.1.extend(findings.fingerprints(&baseline)?);
            examined.0.push((baseline, findings));
        }
        choices.iter().flat_map(|(.., wanted)| wanted).find(|place| !found.contains(place)).map_or(
            Ok(examined),
            |place| {
                let message = format!("there is nothing to sync at {:?}", String::from_utf8_lossy(place));
                Err(Error::new(
                    ErrorKind::NotFound,
                    message,
                    "Give a path from the top of the folder, as `microagent diff` lists it.",
                ))
            },
        )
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
        if let Some(expected) = options.expect.as_ref().filter(|expected| !is_digest(expected, &digest)) {
            // A caller may look at all the changes, and then take some.
            let whole = (!options.paths.is_empty())
                .then(|| self.examine(folder, definition, &SyncOptions::default()))
                .transpose()?;
            let seen = whole
                .filter(|whole| is_digest(expected, &whole.digest()))
                .map(|whole| HashSet::<_>::from_iter(whole.1));
            if !seen.is_some_and(|seen| examined.1.iter().all(|print| seen.contains(print))) {
                let remedy = "Nothing was synced. Look again with `microagent diff`, and give the digest that it prints.";
                return Err(Error::new(
                    ErrorKind::Conflict,
                    "the changes are not those that --expect stands for",
                    remedy,
                ));
            }
        }
        if !options.allow_branch_change {
            for (baseline, findings) in &examined.0 {
                check_same_branch(baseline, &findings.edits)?;
            }
        }
        let conclude = |(baseline, findings): (Baseline, Findings)| {
            let conflicts = match options.dry_run {
                true => find_conflicts(&baseline, &findings.edits),
                false => apply(&baseline, &findings.edits, folder.name()),
            };
            FolderDiff::new(&baseline, findings, &conflicts?)
        };
        Ok(Diff { digest, folders: examined.0.into_iter().map(conclude).collect::<Result<_>>()? })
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
