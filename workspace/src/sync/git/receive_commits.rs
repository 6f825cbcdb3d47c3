//! Brings a guest's branches to the host, under `microagent/NAME/`. Only objects arrive, and nothing of the guest's
//! hooks or settings.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use gix_hash::ObjectId;

use super::commits::{GuestGit, TRANSFER_TIMEOUT, host_tips};
use super::fast_forward::{FastForward, descends_from};
use super::objects::{Objects, Received};
use super::repository::Repository;
use crate::error::Cannot;
use crate::state::WorkspaceDir;
use crate::sync::report::Branch;
use crate::{Error, ErrorKind, Result};

const MAX_BRANCHES: usize = 256;
const MAX_BRANCH_NAME: usize = 200;

/// Objects come uncompressed, so they may be this many times as large as the disk that holds them.
const MAX_EXPANSION: u64 = 4;

/// `obstacle` is a reason not to move the host's current branch.
pub fn receive_commits(
    git: &GuestGit<'_>,
    folder: &WorkspaceDir,
    repository: &Repository,
    obstacle: Option<&str>,
) -> Result<Vec<Branch>> {
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidData => Error::new(
            ErrorKind::PolicyDenied,
            format!("the guest's commits were refused: {error}"),
            "None was taken, and its files are synced. `git fsck` in the workspace may say more.",
        ),
        _ => Error::users_file(
            format_args!("cannot add commits to {:?}", repository.root),
            &repository.common_dir,
            &error,
        ),
    };
    if repository.uses_reftable() {
        let message =
            format!("{:?} keeps its references in reftables, which only git can write", repository.root);
        return Err(Error::new(
            ErrorKind::Unsupported,
            message,
            "Use `microagent diff --bundle FILE`, and fetch that.",
        ));
    }

    let objects = Objects::of(repository).map_err(failed)?;
    let from_host = host_tips(git.baseline)?;
    let (mut branches, current) = guest_branches(git)?;
    branches.retain(|_, tip| !from_host.contains(tip));
    let branches: BTreeMap<_, _> =
        branches.into_iter().filter_map(|(name, tip)| Some((name, objects.parse_id(&tip)?))).collect();
    if branches.is_empty() {
        return Ok(Vec::new());
    }

    let brought = git.baseline.ledger()?.tips;
    let tips: Vec<_> = branches.values().copied().collect();
    let shared = from_host
        .iter()
        .chain(&brought)
        .filter_map(|tip| objects.parse_id(tip))
        .filter(|tip| objects.has(*tip));
    let received = download(git, folder, &tips, shared)?;
    Received::index(received).and_then(|received| objects.add(&received, &tips)).map_err(failed)?;

    let own = repository.branches().map_err(failed)?;
    let checked_out = repository.checked_out_branches();
    let mut results = Vec::new();
    for (name, tip) in branches {
        let mut branch =
            Branch::new(git.place, format!("microagent/{}/{name}", git.workspace), tip.to_string());
        let tip_of = |name: &str| own.get(name).and_then(|old| objects.parse_id(old));
        let mut old = tip_of(&branch.name);
        let is_replaceable = |old: ObjectId| {
            brought.contains(&old.to_string()) || descends_from(&objects, tip, old, &from_host)
        };
        // Commits that the user has made there must stay on a branch.
        let is_taken = checked_out.contains(&branch.name) || !old.is_none_or(is_replaceable);
        // Git cannot have a branch called `a` beside one called `a/b`.
        let is_under =
            |one: &str, other: &str| one.strip_prefix(other).is_some_and(|rest| rest.starts_with('/'));
        let clashes = own.keys().any(|other| is_under(other, &branch.name) || is_under(&branch.name, other));
        if old != Some(tip) && (is_taken || clashes) {
            branch.name =
                format!("microagent/{}/{}-{:.7}", git.workspace, name.replace('/', "-"), branch.commit);
            old = tip_of(&branch.name).filter(|old| *old == tip);
        }
        if old != Some(tip) {
            repository.set_reference(&format!("refs/heads/{}", branch.name), old, tip).map_err(failed)?;
        }
        git.baseline.record_bundled([tip.to_string()].into_iter())?;

        if Some(name) == current && repository.head_commit() != Some(tip.to_string()) {
            let fast_forward =
                FastForward { repository, objects: &objects, baseline: git.baseline, place: git.place };
            branch = match obstacle
                .map_or_else(|| fast_forward.to(tip, &from_host), |reason| Ok(Err(reason.into())))
                .map_err(failed)?
            {
                Ok(()) => Branch { fast_forwarded: true, ..branch },
                Err(reason) => branch.left(&reason),
            };
        }
        results.push(branch);
    }
    Ok(results)
}

/// The commit of each of the guest's branches, and the one that is checked out. A detached `HEAD` counts as a branch,
/// but never as that one, since it may be halfway through a rebase.
fn guest_branches(git: &GuestGit<'_>) -> Result<(BTreeMap<String, String>, Option<String>)> {
    let listed =
        git.text(&["for-each-ref", "--format=%(HEAD)%(objectname) %(refname)", "refs/heads/"], "")?;
    let (mut branches, mut current) = (BTreeMap::new(), None);
    for line in listed.lines() {
        let Some((tip, name)) = line.get(1..).and_then(|rest| rest.split_once(" refs/heads/")) else {
            continue;
        };
        let is_valid = gix_validate::reference::name(format!("refs/heads/{name}").as_str().into()).is_ok();
        if !is_valid || name.len() > MAX_BRANCH_NAME || name.contains(base::text::is_terminal_control) {
            let message = format!("the guest's branch {name:.100?} has a name that the host does not take");
            return Err(Error::new(ErrorKind::PolicyDenied, message, "Rename it in the workspace."));
        }
        branches.insert(name.to_owned(), tip.to_owned());
        current = current.or(line.starts_with('*').then(|| name.to_owned()));
    }
    if current.is_none()
        && let Some(head) = git.head()
    {
        branches.insert(format!("detached-{head:.7}"), head);
    }

    let from_host = host_tips(git.baseline)?;
    if branches.values().filter(|tip| !from_host.contains(*tip)).count() > MAX_BRANCHES {
        let message = format!("the guest has new commits on more than {MAX_BRANCHES} branches");
        return Err(Error::new(
            ErrorKind::Unsupported,
            message,
            "Use `microagent diff --bundle FILE`, and fetch that.",
        ));
    }
    Ok((branches, current))
}

/// Has the guest's git print the objects that `tips` reach and `shared` do not, into a scratch file.
fn download(
    git: &GuestGit<'_>,
    folder: &WorkspaceDir,
    tips: &[ObjectId],
    shared: impl Iterator<Item = ObjectId>,
) -> Result<std::fs::File> {
    let range: String =
        tips.iter().map(|tip| format!("{tip}\n")).chain(shared.map(|tip| format!("^{tip}\n"))).collect();
    let listed = git.text(&["rev-list", "--objects", "--ignore-missing", "--stdin"], &range)?;
    let ids: BTreeSet<_> = listed.lines().filter_map(|line| line.split(' ').next()).collect();
    let ids: String = ids.into_iter().flat_map(|id| [id, "\n"]).collect();

    let mut spool = tempfile::tempfile_in(folder.path()).cannot("make a scratch file")?;
    let limit = git.baseline.capacity.saturating_mul(MAX_EXPANSION);
    git.run(&["--no-replace-objects", "cat-file", "--batch"], &ids, TRANSFER_TIMEOUT, &mut spool, limit)?;
    Ok(spool)
}
