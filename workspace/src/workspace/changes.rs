//! Seeing what a workspace has changed in its folders, and taking that back to the host.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use base::Digest;

use super::Agent;
use crate::bounds::Access;
use crate::folders::{self, Baseline, Diff, Findings, FolderDiff, GuestGit, Survey};
use crate::setters::setters;
use crate::state::{Definition, Folder, Volume};
use crate::{Error, ErrorKind, Result, Workspace};

const MAX_PATHS: usize = 4096;

/// Settings for [`Workspace::sync`]. The default takes every change.
#[derive(Debug, Clone, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct SyncOptions {
    /// Take only these, even if they are ignored; each from the top of its folder, or absolute
    #[cfg_attr(feature = "clap", arg(value_name = "PATH"))]
    paths: Vec<PathBuf>,

    /// Say what would be done, and change nothing
    #[cfg_attr(feature = "clap", arg(long))]
    dry_run: bool,

    /// Refuse unless the changes are still those for which `diff` printed this
    #[cfg_attr(feature = "clap", arg(long, value_name = "DIGEST"))]
    expect: Option<String>,

    /// Make the changes even if the host has switched branch since the copy
    #[cfg_attr(feature = "clap", arg(long))]
    allow_branch_change: bool,
}

impl SyncOptions {
    setters! {
        /// Refuses unless the changes are those that had this [digest](Diff::digest), or some of them.
        expect => expect: impl Into<String>;
    }

    /// Takes only the paths that are given, as [`Workspace::diff`] reads them.
    pub fn path(mut self, path: impl Into<PathBuf>) -> Self {
        self.paths.push(path.into());
        self
    }

    /// Changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Makes the changes even if the host has switched branch since the copy.
    pub fn allow_branch_change(self, allow_branch_change: bool) -> Self {
        Self { allow_branch_change, ..self }
    }

    /// Whether it changes nothing.
    #[doc(hidden)]
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}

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
        (!options.dry_run).then(|| folder.check_not_quarantined(verb)).transpose()?;
        for (_, volume, _) in chosen(&folder, &folder.definition()?, &options.paths)? {
            (!options.dry_run).then(|| self.host.check_path(&volume.source, Access::Sync)).transpose()?;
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
        self.host.check_path(target.as_ref(), Access::Write)?;
        let (home, paths) = (self.folder()?, Vec::from_iter(folder.map(PathBuf::from)));
        let definition = home.definition()?;
        let [(index, volume, wanted)] = &chosen(&home, &definition, &paths)?[..] else {
            return Err(Error::invalid("a bundle is for one folder", "Name one, by its path in the guest."));
        };
        let baseline = Baseline::read(&home, *index, volume)?;
        self.with_guest(("diff", false), |guest, _, definition| {
            let git =
                GuestGit { guest, workspace: &self.name, definition, baseline: &baseline, place: &wanted[0] };
            folders::write_bundle(&git, &home, target.as_ref())
        })
    }
}

/// A volume's index, and the places in it that were asked for.
type Choice<'a> = (usize, &'a Volume, Vec<Vec<u8>>);

fn chosen<'a>(folder: &Folder, definition: &'a Definition, paths: &[PathBuf]) -> Result<Vec<Choice<'a>>> {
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
        let place = |volume: &Volume| {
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
    fn examine(&self, folder: &Folder, definition: &Definition, options: &SyncOptions) -> Result<Examined> {
        let (mut examined, choices) =
            (Examined(Vec::new(), Vec::new()), chosen(folder, definition, &options.paths)?);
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
        folder: &Folder,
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
                folders::check_same_branch(baseline, &findings.edits)?;
            }
        }
        let conclude = |(baseline, findings): (Baseline, Findings)| {
            let conflicts = match options.dry_run {
                true => folders::find_conflicts(&baseline, &findings.edits),
                false => folders::apply(&baseline, &findings.edits, folder.name()),
            };
            FolderDiff::new(&baseline, findings, &conflicts?)
        };
        Ok(Diff { digest, folders: examined.0.into_iter().map(conclude).collect::<Result<_>>()? })
    }

    /// Whether deleting the workspace would lose an edit or a commit.
    pub(crate) fn has_changes(&self, folder: &Folder, definition: &Definition) -> Result<bool> {
        for (index, volume, wanted) in chosen(folder, definition, &[])? {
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
