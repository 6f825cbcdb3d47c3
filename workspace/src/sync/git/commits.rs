//! Which of a guest's commits the host lacks. The guest's git is asked, since the host's must never run in a
//! repository that a guest has written.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use protocol::agent::AgentRequest;
use vmm::console::Tail;

use super::reserved::repository_of_reference;
use crate::config::{Exec, Stream, Text};
use crate::error::Cannot;
use crate::guest::{Agent, ExitStatus, Guest, Process};
use crate::state::Definition;
use crate::sync::baseline::Baseline;
use crate::sync::item::Item;
use crate::sync::ledger::Ledger;
use crate::{Error, ErrorKind, Result};

const MAX_STDERR: u64 = 1 << 20;
const MAX_LISTED_BYTES: u64 = 64 << 20;

/// Commits are named on git's command line, of which Linux allows 2 MiB. This many digits are enough to be unique.
const SHORT_ID_LEN: usize = 16;
const MAX_TIPS: usize = 64_000;

pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(600);
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

/// The guest's git, in one repository of a copied folder.
pub struct GuestGit<'a> {
    pub guest: Arc<dyn Guest>,
    pub workspace: &'a str,
    pub definition: &'a Definition,
    pub baseline: &'a Baseline,
    /// The repository, from the top of the folder.
    pub place: &'a [u8],
}

/// The commits that were neither copied in, nor bundled, nor pushed. `None` if the guest's git cannot list them.
pub fn unsaved_commits(git: &GuestGit<'_>) -> Result<Option<BTreeSet<String>>> {
    let saved = saved_tips(git.baseline, &git.baseline.ledger()?)?;
    let list = || {
        let stashes = git.stashes()?;
        let mut range = range_beyond(&stashes, &saved)?;
        range.push("--remotes");
        git.list_commits(&range)
    };
    Ok(list().ok())
}

/// The `rev-list` arguments for the commits that the references and `stashes` reach, and `tips` do not.
pub fn range_beyond<'a>(stashes: &'a BTreeSet<String>, tips: &'a BTreeSet<String>) -> Result<Vec<&'a str>> {
    if stashes.len() + tips.len() > MAX_TIPS {
        let message = format!("the repository's branches and tags are at more than {MAX_TIPS} commits");
        return Err(Error::new(
            ErrorKind::Unsupported,
            message,
            "Run `git bundle` in the guest, and get its file with `microagent cp`.",
        ));
    }
    let short = |ids: &'a BTreeSet<String>| ids.iter().filter_map(|id| id.get(..SHORT_ID_LEN));
    let mut arguments = vec!["--ignore-missing", "--all"];
    arguments.extend(short(stashes));
    arguments.push("--not");
    arguments.extend(short(tips));
    Ok(arguments)
}

pub fn is_object_id(word: &str) -> bool {
    matches!(word.len(), 40 | 64) && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn object_ids_in(bytes: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(bytes)
        .split_whitespace()
        .filter(|word| is_object_id(word))
        .map(String::from)
        .collect()
}

/// The commits that the host's branches, tags, stashes and `HEAD` were at when it was copied or pushed, in any repository.
pub fn host_tips(baseline: &Baseline) -> Result<BTreeSet<String>> {
    with_copied_tips(baseline, baseline.ledger()?.pushed)
}

/// Those, and the commits that the caller has been given.
pub fn saved_tips(baseline: &Baseline, ledger: &Ledger) -> Result<BTreeSet<String>> {
    with_copied_tips(baseline, &ledger.pushed | &ledger.tips)
}

fn with_copied_tips(baseline: &Baseline, mut tips: BTreeSet<String>) -> Result<BTreeSet<String>> {
    for (place, known) in &baseline.known {
        let holds_tips = repository_of_reference(place).is_some() || place.ends_with(b".git/logs/refs/stash");
        if holds_tips && let Item::File { content, .. } = &known.item {
            let mut bytes = Vec::new();
            content.reader().read_to_end(&mut bytes).cannot("read the folder's disk")?;
            tips.extend(object_ids_in(&bytes));
        }
    }
    Ok(tips)
}

impl GuestGit<'_> {
    /// Lists the stashes from the reflog, since only the latest has a reference.
    pub fn stashes(&self) -> Result<BTreeSet<String>> {
        self.list_commits(&["--walk-reflogs", "--ignore-missing", "refs/stash", "--"])
    }

    pub fn list_commits(&self, range: &[&str]) -> Result<BTreeSet<String>> {
        let listed = self.text(&[&["rev-list"], range].concat(), "")?;
        let not_git = || Error::invalid("the guest's git gave no list of commits", "Check that it is git.");
        listed.lines().map(|id| if is_object_id(id) { Ok(id.into()) } else { Err(not_git()) }).collect()
    }

    /// The commit that the guest has checked out, if it has one.
    pub fn head(&self) -> Option<String> {
        let head = self.text(&["rev-parse", "--verify", "HEAD"], "").ok()?;
        is_object_id(head.trim()).then(|| head.trim().into())
    }

    /// Makes what git has written durable.
    pub fn sync_disks(&self) -> Result<()> {
        Agent(&*self.guest).ask(&AgentRequest::Sync, TRANSFER_TIMEOUT)
    }

    /// Runs git in the guest with `input` as its stdin, and returns its stdout.
    pub fn text(&self, arguments: &[&str], input: &str) -> Result<String> {
        let mut printed = Vec::new();
        self.run(arguments, input, LIST_TIMEOUT, &mut printed, MAX_LISTED_BYTES)?;
        Ok(String::from_utf8_lossy(&printed).into())
    }

    /// Runs git in the guest, and writes its stdout to `sink`. More than `limit` bytes of that is an error.
    pub fn run(
        &self,
        arguments: &[&str],
        input: &str,
        timeout: Duration,
        sink: &mut dyn Write,
        limit: u64,
    ) -> Result<()> {
        let repository = [self.baseline.volume.mountpoint.as_bytes(), self.place].join(&b'/');
        let mut words = Vec::from(["git", "-c", "safe.directory=*", "-C"].map(Text::from));
        words.push(Text::of(repository));
        words.extend(arguments.iter().map(Text::from));

        let exec = Exec::default().timeout(timeout).stdin(!input.is_empty());
        let command = self.definition.command(self.workspace, &words, &exec, &base::Silent)?;
        let mut git = Process::start(self.guest.clone(), &command, &exec)?;
        std::thread::scope(|scope| {
            if let Some(mut stdin) = git.take_stdin() {
                let feed = move || stdin.write_all(input.as_bytes());
                std::thread::Builder::new().spawn_scoped(scope, feed).cannot("start a thread")?;
            }
            drain(git, sink, limit)
        })
    }
}

fn drain(mut git: Process, sink: &mut dyn Write, mut stdout_room: u64) -> Result<()> {
    let too_long =
        || Error::new(ErrorKind::PolicyDenied, "the guest's git printed too much", "Check that it is git.");
    let mut stderr = Tail::default();
    let mut stderr_room = MAX_STDERR;
    while let Some((stream, bytes)) = git.read() {
        let room = if stream == Stream::Stdout { &mut stdout_room } else { &mut stderr_room };
        *room = room.checked_sub(bytes.len() as u64).ok_or_else(too_long)?;
        match stream {
            Stream::Stdout => sink.write_all(bytes).cannot("keep what git printed")?,
            Stream::Stderr => stderr.push(bytes),
        }
    }

    match git.wait()?.status {
        ExitStatus::Exited(0) => Ok(()),
        ExitStatus::NotFound(_) => Err(Error::new(
            ErrorKind::Unsupported,
            "the image has no git",
            "Install it in the workspace, or use --patch.",
        )),
        status => Err(Error::invalid(
            format!("git ended with status {} in the guest: {}", status.code(), stderr.lines(5).join("; ")),
            "Check that the folder was copied with its .git.",
        )),
    }
}
