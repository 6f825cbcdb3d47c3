//! Gives the guest's repository the host's new commits. The object files that it lacks are copied, as they were when
//! the workspace was made, and the guest's own git then moves its references.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use walkdir::WalkDir;

use super::commits::{GuestGit, is_object_id, saved_tips};
use super::repository::Repository;
use crate::sync::guest_tree::GuestTree;
use crate::sync::host_tree::HostTree;
use crate::sync::item::{Place, as_path};
use crate::sync::report::Branch;
use crate::sync::tree::{Entry, Found, Tree};
use crate::{Error, ErrorKind, Result};

/// The remote whose branches, in the guest, are the host's.
const REMOTE: &str = "host";

/// The guest's branch moves only if it `has_files`, which means that no conflict kept any from it.
pub fn send_commits(
    git: &GuestGit<'_>,
    tree: &GuestTree<'_>,
    repository: &Repository,
    has_files: bool,
) -> Result<Option<Branch>> {
    let unreadable = |error: io::Error| {
        error.downcast::<Error>().unwrap_or_else(|error| {
            Error::io(format_args!("cannot copy the commits of {:?}", repository.root), &error)
        })
    };
    let Some(head) = repository.head_commit() else { return Ok(None) };
    let mut branches = repository.branches().map_err(unreadable)?;
    let current = repository.current_branch().unwrap_or_else(|| "detached".into());
    branches.insert(current.clone(), head.clone());

    let ledger = git.baseline.ledger()?;
    let known = saved_tips(git.baseline, &ledger)?;
    let has_moved = git
        .baseline
        .reached_commit(&ledger, git.place)
        .map_or(!known.contains(&head), |reached| *reached != head);
    if !has_moved && branches.values().all(|tip| known.contains(tip)) {
        return Ok(None);
    }

    let mut branch = Branch::new(git.place, format!("{REMOTE}/{current}"), head.clone());
    let guest_head = match git
        .text(&["for-each-ref", "--format=delete %(refname)", &format!("refs/remotes/{REMOTE}/")], "")
    {
        Ok(deletions) => {
            copy_objects(git, tree, repository).map_err(unreadable)?;
            // They are deleted first, since a branch called `a` cannot be there beside one called `a/b`.
            git.text(&["update-ref", "--stdin"], &deletions)?;
            let updates =
                branches.iter().map(|(name, tip)| format!("update refs/remotes/{REMOTE}/{name} {tip}\n"));
            git.text(&["update-ref", "--stdin"], &updates.collect::<String>())?;
            git.head()
        }
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            return Ok(Some(branch.left("its commits were not sent, because the image has no git")));
        }
        Err(error) => return Err(error),
    };

    let is_ahead =
        |guest_head: &String| git.text(&["merge-base", "--is-ancestor", &head, guest_head], "").is_ok();
    if has_moved && !guest_head.as_ref().is_some_and(is_ahead) {
        let moved =
            if has_files { fast_forward(git, guest_head, &head) } else { Err("a file is in conflict") };
        branch = match moved {
            Ok(()) => {
                hide_unsent_files(git, repository).map(|()| Branch { fast_forwarded: true, ..branch })?
            }
            Err(reason) => branch.left(reason),
        };
    }
    git.sync_disks()?;
    git.baseline.record_pushed(git.place, branches.into_values(), branch.reason.is_none().then_some(head))?;
    Ok(Some(branch))
}

/// A new commit may track a file that the rules leave out. As in the first copy, the guest's git must see no deletion.
fn hide_unsent_files(git: &GuestGit<'_>, repository: &Repository) -> Result<()> {
    // The index is asked first, so that a guest learns nothing of the host's other paths.
    let index = repository.index().ok();
    let is_tracked = |path: &str| {
        let path = repository.root.join(path);
        index.as_ref().is_some_and(|index| index.tracks(&path)) && path.symlink_metadata().is_ok()
    };
    let is_unsent = |path: &&str| {
        let place = as_path(git.place).join(path).into_os_string().into_encoded_bytes();
        !git.baseline.known.contains_key(&place) && is_tracked(path)
    };
    let missing = git.text(&["ls-files", "-z", "--deleted"], "")?;
    let unsent: String =
        missing.split_terminator('\0').filter(is_unsent).flat_map(|path| [path, "\0"]).collect();
    git.text(&["update-index", "--skip-worktree", "-z", "--stdin"], &unsent).map(drop)
}

/// The files are already as they should be, so only the index and the branch move. The error is the reason why not.
fn fast_forward(git: &GuestGit<'_>, old: Option<String>, new: &str) -> Result<(), &'static str> {
    let run = |arguments: &[&str], reason| git.text(arguments, "").map(drop).map_err(|_| reason);
    run(&["symbolic-ref", "--quiet", "HEAD"], "the workspace is not on a branch")?;
    let old = old.unwrap_or_default();
    let mut read_tree = vec!["read-tree", "-m", "-i"];
    if !old.is_empty() {
        run(&["merge-base", "--is-ancestor", &old, new], "the workspace has commits of its own")?;
        read_tree.push(&old);
    }
    read_tree.push(new);
    run(&read_tree, "the workspace has staged changes to the same files")?;
    run(
        &["update-ref", "-m", "microagent push: Fast-forward", "HEAD", new, &old],
        "the workspace has just committed",
    )
}

fn copy_objects(git: &GuestGit<'_>, tree: &GuestTree<'_>, repository: &Repository) -> io::Result<()> {
    let objects = repository.common_dir.join("objects");
    let in_guest = |path: &Path| -> Place {
        as_path(git.place).join(".git/objects").join(path).into_os_string().into_encoded_bytes()
    };

    let mut missing = BTreeMap::<_, Vec<_>>::new();
    for entry in
        WalkDir::new(&objects).follow_root_links(false).min_depth(2).max_depth(2).into_iter().flatten()
    {
        let path = entry.path().strip_prefix(&objects).unwrap_or(entry.path());
        if is_object_file(path) && !git.baseline.known.contains_key(&in_guest(path)) {
            missing.entry(path.parent().unwrap_or(path).to_owned()).or_default().push(path.to_owned());
        }
    }

    let source = HostTree::open(&objects, "")?;
    for (folder, mut paths) in missing {
        let present = BTreeSet::from_iter(tree.names(&in_guest(&folder))?);
        paths.retain(|path| path.file_name().is_some_and(|name| !present.contains(name.as_bytes())));
        // Git takes a pack to be there once its index is.
        paths.sort_by_key(|path| path.extension().is_some_and(|extension| extension == "idx"));
        for path in paths {
            if let Found::Item(file) = source.entry(path.as_os_str().as_bytes(), false)?.read_item()? {
                tree.change(&in_guest(&path), &Found::Nothing, Some(&file))?;
            }
        }
    }
    tree.flush(&[])
}

/// Whether `path`, from the top of `objects`, is a loose object or a part of a pack.
fn is_object_file(path: &Path) -> bool {
    let text = path.to_string_lossy();
    match text.strip_prefix("pack/pack-").and_then(|name| name.split_once('.')) {
        Some((_, extension)) => matches!(extension, "pack" | "idx" | "promisor"),
        None => is_object_id(&text.replacen('/', "", 1)),
    }
}
