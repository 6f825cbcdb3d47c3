//! `diff` and `sync`.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use base::text::escape_controls;
use microagent::frontend::{SyncRequest, Target, success};
use microagent::{
    Change, ChangeKind, Diff, Error, ErrorKind, FolderDiff, Host, Result, SkipReason, Workspace,
    summarize_paths,
};
use serde_json::json;

use crate::render::{Format, notice, table};

const MAX_PATCH_IN_JSON: usize = 64 << 20;

#[derive(clap::Args)]
pub struct DiffArgs {
    #[command(flatten)]
    target: Target,
    /// Show only these paths, even if ignored; each relative to the top of its folder, or absolute
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// List the changed files, which is the default
    #[arg(long, group = "form")]
    stat: bool,
    /// Print a patch for `git apply`
    #[arg(long, group = "form")]
    patch: bool,
    /// Write the new commits to a file for `git fetch`
    #[arg(long, group = "form", value_name = "FILE")]
    bundle: Option<PathBuf>,
}

pub fn diff(host: &Host, args: DiffArgs, format: Format) -> Result<u8> {
    let workspace = args.target.open(host)?;
    if let Some(file) = &args.bundle {
        return bundle(&workspace, &args.paths, file, format);
    }

    let diff = workspace.diff(&args.paths)?;
    if args.patch && format == Format::Text {
        diff.write_patch(BufWriter::new(io::stdout().lock()))?;
        notice(&format!("digest {}", diff.digest));
        return Ok(0);
    }
    let mut document = success(&diff);
    if args.patch {
        document["patch"] = patch_in_memory(&diff)?.into();
    }
    format.print(&document, || format!("{}\nDigest {}", describe(&diff, workspace.name()), diff.digest))?;
    Ok(0)
}

/// `diff --bundle`.
fn bundle(workspace: &Workspace, paths: &[PathBuf], file: &Path, format: Format) -> Result<u8> {
    const NO_COMMITS: &str =
        "That repository has no new commits, so no bundle was written. For one inside it, add its path";
    if paths.len() > 1 {
        return Err(Error::new(
            ErrorKind::Permanent,
            "a bundle is for one folder",
            "Give at most one PATH with --bundle.",
        ));
    }
    let commits = workspace.bundle(paths.first().map(PathBuf::as_path), file)?;

    let text = || match commits {
        0 => NO_COMMITS.into(),
        _ => format!(
            "Wrote {}; get them with `{}`",
            count(commits as usize, "commit"),
            fetch_command(file, workspace.name())
        ),
    };
    let bundle = (commits > 0).then(|| file.to_string_lossy());
    format.print(&json!({ "ok": true, "commits": commits, "bundle": bundle }), text)?;
    Ok(0)
}

/// The git command that fetches a bundle. `+` lets a later bundle replace commits that the guest has amended.
fn fetch_command(bundle: &Path, name: &str) -> String {
    let path = std::path::absolute(bundle).unwrap_or(bundle.into());
    let path =
        shlex::try_quote(&path.to_string_lossy()).map(|path| escape_controls(&path, "")).unwrap_or_default();
    format!("git fetch {path} '+refs/heads/*:refs/remotes/{name}/*'")
}

fn patch_in_memory(diff: &Diff) -> Result<String> {
    let message = format!("the patch is over {} MiB, which is too long for JSON", MAX_PATCH_IN_JSON >> 20);
    match diff.truncated_patch(MAX_PATCH_IN_JSON)? {
        (_, true) => Err(Error::new(ErrorKind::Permanent, message, "Name fewer paths, or ask for text.")),
        (patch, false) => Ok(patch),
    }
}

pub fn sync(host: &Host, args: SyncRequest, format: Format) -> Result<u8> {
    let workspace = args.target.open(host)?;
    let is_dry_run = args.options.is_dry_run();
    let diff = workspace.sync(&args.options)?;
    let conflict_check = check_conflicts(&diff, workspace.name());

    let mut document = success(&diff);
    document["ok"] = conflict_check.is_ok().into();
    document["dry_run"] = is_dry_run.into();
    let verb = if is_dry_run { "Would sync" } else { "Synced" };
    format.print(&document, || format!("{}\n{verb} {}", describe(&diff, workspace.name()), synced(&diff)))?;
    conflict_check.map(|()| 0)
}

/// Prints the notice of what `run --sync` has synced.
pub fn report_synced(diff: &Diff) {
    let skipped = diff.folders.iter().flat_map(|folder| &folder.skipped).map(|skipped| &*skipped.path);
    let skipped = summarize_paths(skipped).map_or(String::new(), |paths| format!(", and skipped {paths}"));
    notice(&format!("synced {}{skipped}", synced(diff)));
}

fn synced(diff: &Diff) -> String {
    let changes = diff.folders.iter().flat_map(|folder| &folder.changes);
    count(changes.filter(|change| !change.conflict).count(), "change")
}

pub fn check_conflicts(diff: &Diff, name: &str) -> Result<()> {
    let Some(paths) = summarize_paths(diff.conflicts().map(|change| &*change.path)) else { return Ok(()) };
    let remedy = format!(
        "Merge `microagent diff {name} --patch` by hand, or undo the host's change and sync again. A symlink that leads out of the folder comes only by that patch."
    );
    Err(Error::new(
        ErrorKind::Conflict,
        format!("changed or protected on the host, and left alone: {paths}"),
        remedy,
    ))
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn describe(diff: &Diff, name: &str) -> String {
    diff.folders.iter().map(|folder| describe_folder(folder, name)).collect::<Vec<_>>().join("\n\n")
}

fn describe_folder(folder: &FolderDiff, name: &str) -> String {
    let row = |change: &Change| {
        let kind = match change.kind {
            _ if change.conflict => "CONFLICT",
            ChangeKind::Added => "added",
            ChangeKind::Deleted => "deleted",
            _ => "modified",
        };
        let lines = match (change.insertions, change.deletions) {
            (Some(insertions), Some(deletions)) => format!("+{insertions} -{deletions}"),
            _ => "binary".into(),
        };
        [kind.into(), lines, change.path.to_string_lossy().into()]
    };
    let mut lines =
        vec![escape_controls(&format!("{}, from {}", folder.mountpoint, folder.source.display()), "")];
    if folder.changes.is_empty() {
        lines.push("No changes".into());
    } else {
        lines.push(table(["CHANGE", "LINES", "PATH"], folder.changes.iter().map(row)));
    }

    for (reason, label) in [
        (SkipReason::Ignored, "Ignored, unless named"),
        (SkipReason::Excluded, "Excluded"),
        (SkipReason::Git, "Git's own, and never synced"),
        (SkipReason::Special, "Not files"),
    ] {
        let skipped =
            folder.skipped.iter().filter(|skipped| skipped.reason == reason && skipped.files.is_none());
        if let Some(paths) = summarize_paths(skipped.map(|skipped| &*skipped.path)) {
            lines.push(format!("{label}: {paths}"));
        }
    }

    let hidden = folder.skipped.iter().filter(|skipped| skipped.files.is_some());
    let files = count(hidden.clone().filter_map(|skipped| skipped.files).sum::<u64>() as usize, "file");
    if let Some(paths) = summarize_paths(hidden.map(|skipped| &*skipped.path)) {
        lines.push(format!("Ignored by the guest's own rules, unless named: {files} in {paths}"));
    }
    if folder.commits {
        lines.push(format!(
            "It has new git commits: `microagent diff {name} --bundle FILE` saves new commits"
        ));
    }
    lines.join("\n")
}
