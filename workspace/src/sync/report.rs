//! A workspace's changes to its folders, as callers see them.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use base::Digest;
use base::text::escape_controls;
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::baseline::Baseline;
use super::git::working_tree;
use super::guest_changes::Findings;
use super::item::{Edit, Item, as_path};
use super::patch::{self, Hunks};
use super::transfer::Outcome;
use crate::error::Cannot;
use crate::{Error, Result};

/// After this long, lines are matched roughly. A patch is then longer, but still right.
const MATCHING_TIME: Duration = Duration::from_secs(10);

/// What a workspace has changed in the folders that were copied into it, since that or the last sync.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Diff {
    /// Identifies exactly these changes. See [`SyncOptions::expect`](crate::SyncOptions::expect).
    pub digest: String,
    /// Each writable folder.
    pub folders: Vec<FolderDiff>,
}

/// The changes to one folder.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct FolderDiff {
    /// Where it is on the host.
    pub source: PathBuf,
    /// Where its copy is in the guest.
    pub mountpoint: String,
    /// In order of path. A folder is listed only if nothing inside it is.
    pub changes: Vec<Change>,
    /// What the guest has made that a sync leaves alone, or what was named that a push does.
    pub skipped: Vec<Skipped>,
    /// Whether its git branches or tags have moved to commits that the host may lack.
    pub commits: bool,
    /// The branches that a push, or a sync with [commits](crate::SyncOptions::commits), has carried.
    pub branches: Vec<Branch>,
    #[serde(skip)]
    edits: Vec<Edit>,
    /// The host's folder that the paths start from.
    #[serde(skip)]
    top: PathBuf,
}

/// One file, symlink or empty folder that has changed. Its path is the guest's text: escape it for display.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Change {
    /// The path from the top of the copied folder. A folder's path ends in `/`.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// What happened to it.
    pub kind: ChangeKind,
    /// Whether the other side has changed the same lines, or forbids the change, so that it is left alone.
    pub conflict: bool,
    /// Whether it is merged with the other side's changes to the same file.
    pub merged: bool,
    /// Whether it is dropped, because a conflict was settled with the other side's version.
    pub discarded: bool,
    /// The lines that it gained. Absent if a patch would give it as binary.
    pub insertions: Option<usize>,
    /// The lines that it lost.
    pub deletions: Option<usize>,
}

/// What a push has changed in a workspace.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Pushed {
    /// Whether there was no conflict.
    pub ok: bool,
    /// Whether nothing was really changed.
    pub dry_run: bool,
    /// The host's changes to each folder.
    pub folders: Vec<FolderDiff>,
}

/// A branch that was carried from one side to the other.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Branch {
    /// Its repository, from the top of the copied folder.
    #[serde(serialize_with = "lossy")]
    pub repository: PathBuf,
    /// Its name on the side that received it.
    pub name: String,
    /// The commit that it is at.
    pub commit: String,
    /// Whether the receiver's current branch was moved to that commit.
    pub fast_forwarded: bool,
    /// Why that was not safe, if this is the sender's current branch.
    pub reason: Option<String>,
}

impl Branch {
    pub(crate) fn new(repository: &[u8], name: String, commit: String) -> Self {
        let repository = if repository.is_empty() { ".".into() } else { as_path(repository).into() };
        Self { repository, name, commit, fast_forwarded: false, reason: None }
    }

    pub(crate) fn left(self, reason: &str) -> Self {
        Self { reason: Some(base::text::printable(reason)), ..self }
    }
}

impl Pushed {
    pub(crate) fn new(folders: Vec<FolderDiff>, dry_run: bool) -> Self {
        Self {
            ok: folders.iter().flat_map(|folder| &folder.changes).all(|change| !change.conflict),
            dry_run,
            folders,
        }
    }
}

/// What happened at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ChangeKind {
    /// The path is new.
    Added,
    /// Its content, mode or type is new.
    Modified,
    /// The path no longer exists.
    Deleted,
}

/// A path that a sync leaves alone, with all that is in it.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Skipped {
    /// The path from the top of the copied folder.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// Why it is not synced.
    pub reason: SkipReason,
    /// How many files are there, if it is ignored only by a `.gitignore` that the guest wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub files: Option<u64>,
}

/// Why a path is not synced.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkipReason {
    /// It is new, and git ignores it, on the host or in the guest. It is synced if it is named.
    Ignored,
    /// It was excluded from the copy, or is a secret's source or a `.env` file that was left out.
    Excluded,
    /// It is git's own folder.
    Git,
    /// It is a device, a pipe or a socket.
    Special,
}

/// The first few of `paths`, and how many more there are, as text that is safe to print. `None` if there are none.
pub fn summarize_paths<'a>(mut paths: impl Iterator<Item = &'a Path>) -> Option<String> {
    const NAMED: usize = 5;
    let named: Vec<_> =
        paths.by_ref().take(NAMED).map(|path| escape_controls(&path.to_string_lossy(), "")).collect();
    let more = match paths.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    (!named.is_empty()).then(|| named.join(", ") + &more)
}

fn lossy<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
}

impl Findings {
    /// A digest of each edit. Two edits have the same digest only if they make the same change.
    pub fn fingerprints(&self, baseline: &Baseline) -> Result<Vec<Digest>> {
        let fingerprint = |edit: &Edit| {
            let parts = (
                &baseline.volume.mountpoint,
                &edit.place,
                Item::describe(&edit.old)?,
                Item::describe(&edit.new)?,
            );
            Ok(Digest::of(serde_json::to_vec(&parts)?))
        };
        self.edits.iter().map(fingerprint).collect::<io::Result<_>>().cannot("read the changes")
    }
}

impl FolderDiff {
    pub(crate) fn new(
        baseline: &Baseline,
        findings: Findings,
        outcome: &Outcome,
        branches: Vec<Branch>,
    ) -> Result<Self> {
        let Findings { edits, skipped, hidden_files, has_new_commits, .. } = findings;
        let Outcome { conflicts, merged, discarded } = outcome;
        let deadline = Instant::now() + MATCHING_TIME;

        let parents: BTreeSet<_> = edits.iter().filter_map(|edit| as_path(&edit.place).parent()).collect();
        let is_only_folder = |edit: &Edit| patch::sides(edit).iter().all(Option::is_none);
        let is_implied = |edit: &&Edit| {
            is_only_folder(edit) && parents.contains(as_path(&edit.place)) && !conflicts.contains(&edit.place)
        };

        let change = |edit: &Edit| {
            let hunks = Hunks::between(patch::sides(edit), deadline)?;
            let path = as_path(&edit.place);
            Ok(Change {
                path: if is_only_folder(edit) { path.join("") } else { path.into() },
                kind: match (&edit.old, &edit.new) {
                    (None, _) => ChangeKind::Added,
                    (_, None) => ChangeKind::Deleted,
                    _ => ChangeKind::Modified,
                },
                conflict: conflicts.contains(&edit.place),
                merged: merged.contains(&edit.place),
                discarded: discarded.contains(&edit.place),
                insertions: hunks.as_ref().map(|hunks| hunks.count('+')),
                deletions: hunks.as_ref().map(|hunks| hunks.count('-')),
            })
        };

        let changes = edits.iter().filter(|edit| !is_implied(edit)).map(change).collect::<io::Result<_>>();
        Ok(Self {
            source: baseline.volume.source.clone(),
            mountpoint: baseline.volume.mountpoint.clone(),
            changes: changes.cannot("read the changes")?,
            skipped: skipped
                .into_iter()
                .map(|(place, reason)| Skipped {
                    path: as_path(&place).into(),
                    reason,
                    files: hidden_files.get(&place).copied(),
                })
                .collect(),
            commits: has_new_commits,
            branches,
            edits,
            top: baseline.volume.top().into(),
        })
    }
}

impl Diff {
    /// At most `limit` bytes of its patch, and whether there is more.
    #[doc(hidden)]
    pub fn truncated_patch(&self, limit: usize) -> Result<(String, bool)> {
        let mut patch = io::Cursor::new(vec![0; limit].into_boxed_slice());
        let written = self.write_patch(&mut patch);
        let len = patch.position() as usize;
        let is_cut = match written {
            Ok(()) => false,
            Err(_) if len == limit => true,
            Err(error) => return Err(error),
        };
        Ok((String::from_utf8_lossy(&patch.get_ref()[..len]).into(), is_cut))
    }

    /// The changes that a sync leaves, or left, because the host changed the same lines.
    pub fn conflicts(&self) -> impl Iterator<Item = &Change> {
        self.folders.iter().flat_map(|folder| &folder.changes).filter(|change| change.conflict)
    }

    /// Writes a patch for `git apply`, to be run in the folder. It is UTF-8, and holds nothing that a terminal
    /// would interpret: a file with such text is given as binary. It is an error if several folders have changes.
    pub fn write_patch(&self, mut sink: impl Write) -> Result<()> {
        let changed: Vec<_> = self.folders.iter().filter(|folder| !folder.edits.is_empty()).collect();
        if let [one, other, ..] = changed[..] {
            let message = format!(
                "a patch is for one folder, and both {} and {} have changed",
                one.mountpoint, other.mountpoint
            );
            return Err(Error::invalid(
                message,
                format!("Name one, as in `microagent diff NAME --patch {}`.", one.mountpoint),
            ));
        }

        let deadline = Instant::now() + MATCHING_TIME;
        let written = changed.iter().try_for_each(|folder| {
            // Git reads a patch's paths from the top of the working tree, and silently skips any others.
            let top = working_tree(&folder.top).and_then(|top| folder.top.strip_prefix(top).ok());
            folder
                .edits
                .iter()
                .try_for_each(|edit| patch::write(top.unwrap_or("".as_ref()), edit, deadline, &mut sink))
        });
        match written.and_then(|()| sink.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written
                .map_err(|error| Error::users_file("cannot write the patch", "the output".as_ref(), &error)),
        }
    }
}
