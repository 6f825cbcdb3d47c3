//! `push`, `diff` and `sync`.

use std::io::{self, BufWriter};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use base::text::escape_controls;
use microagent::frontend::{PushRequest, SyncRequest, Target, success};
use microagent::{
    Change, ChangeKind, Diff, Error, ErrorKind, FolderDiff, Host, Pushed, Result, SkipReason, Workspace,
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
    format.print(&document, || {
        format!("{}\nDigest {}", describe(&diff.folders, workspace.name()), diff.digest)
    })?;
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
    format.print(&document, || {
        format!("{}\n{verb} {}", describe(&diff.folders, workspace.name()), applied(&diff.folders))
    })?;
    conflict_check.map(|()| 0)
}

pub fn push(host: &Host, args: PushRequest, format: Format) -> Result<u8> {
    let workspace = args.target.open(host)?;
    let name = workspace.name();
    let text = |pushed: &Pushed| {
        let verb = if pushed.dry_run { "Would push" } else { "Pushed" };
        format!("{}\n{verb} {}", describe(&pushed.folders, name), applied(&pushed.folders))
            .trim_start()
            .to_owned()
    };
    if !args.watch {
        let pushed = workspace.push(&args.options)?;
        format.print(&pushed, || text(&pushed))?;
        return conflicts(&pushed.folders, "push", name).map(|()| 0);
    }

    let mut printed = Ok(true);
    workspace.watch(&args.options, |pushed| {
        printed = format.print_next(pushed, || text(pushed));
        if let Err(error) = conflicts(&pushed.folders, "push", name) {
            notice(&format!("{error}. {}", error.remediation()));
        }
        if matches!(printed, Ok(true)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    printed.map(|_| 0)
}

/// Prints the notice of what `run --sync` has synced.
pub fn report_synced(diff: &Diff) {
    let skipped = diff.folders.iter().flat_map(|folder| &folder.skipped).map(|skipped| &*skipped.path);
    let skipped = summarize_paths(skipped).map_or(String::new(), |paths| format!(", and skipped {paths}"));
    notice(&format!("synced {}{skipped}", applied(&diff.folders)));
}

fn applied(folders: &[FolderDiff]) -> String {
    let changes = folders.iter().flat_map(|folder| &folder.changes);
    count(changes.filter(|change| !change.conflict && !change.discarded).count(), "change")
}

pub fn check_conflicts(diff: &Diff, name: &str) -> Result<()> {
    conflicts(&diff.folders, "sync", name)
}

fn conflicts(folders: &[FolderDiff], verb: &str, name: &str) -> Result<()> {
    let conflicts = folders.iter().flat_map(|folder| &folder.changes).filter(|change| change.conflict);
    let Some(paths) = summarize_paths(conflicts.map(|change| &*change.path)) else { return Ok(()) };
    let mut remedy = format!(
        "Edit the host's file by hand, or run `microagent {verb} {name}` with --ours for the host's version or --theirs for the workspace's."
    );
    let mut place = "in the workspace";
    if verb == "sync" {
        place = "on the host";
        remedy += " A symlink that leads out of the folder comes only by `microagent diff --patch`.";
    }
    Err(Error::new(
        ErrorKind::Conflict,
        format!("changed or protected {place}, and left alone: {paths}"),
        remedy,
    ))
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn describe(folders: &[FolderDiff], name: &str) -> String {
    folders.iter().map(|folder| describe_folder(folder, name)).collect::<Vec<_>>().join("\n\n")
}

fn describe_folder(folder: &FolderDiff, name: &str) -> String {
    let row = |change: &Change| {
        let kind = match change.kind {
            _ if change.conflict => "CONFLICT",
            _ if change.discarded => "discarded",
            _ if change.merged => "merged",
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
    for branch in &folder.branches {
        let current = match &branch.reason {
            Some(reason) => format!("; the current branch was not moved, because {reason}"),
            None if branch.fast_forwarded => "; the current branch was moved there".into(),
            None => String::new(),
        };
        let place = if branch.repository == Path::new(".") {
            String::new()
        } else {
            format!(" in {}", branch.repository.display())
        };
        lines.push(escape_controls(
            &format!("Branch {}{place} is at {:.12}{current}", branch.name, branch.commit),
            "",
        ));
    }
    if folder.commits && folder.branches.is_empty() {
        lines.push(format!("It has new git commits: `microagent sync {name} --commits` brings them"));
    }
    lines.join("\n")
}
