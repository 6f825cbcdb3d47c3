//! Moves the host's current branch and its index to a guest's commit. The sync has already written the files, so
//! whatever was uncommitted on either side stays so.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;

use gix_hash::ObjectId;
use gix_index::entry::{Flags, Mode, Stage, Stat};
use gix_object::bstr::{BStr, ByteSlice};

use super::objects::Objects;
use super::repository::{Repository, git_error};
use crate::sync::baseline::Baseline;
use crate::sync::changes::HostFolder;
use crate::sync::item::{Edit, Place, as_path};
use crate::sync::rules::is_dotenv;

/// The most commits that are searched, and the most entries of trees that are compared. A tree can name another
/// many times over.
const MAX_STEPS: usize = 1_000_000;

const MAX_PATH: usize = 4095;

/// The files that show an operation which has yet to be finished.
const UNFINISHED: [&str; 6] =
    ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_LOG", "rebase-merge", "rebase-apply"];

/// A file, a symlink or a submodule in a commit.
type Leaf = (Mode, ObjectId);

/// The paths that two commits differ at, with what each has there.
type Differences = BTreeMap<Place, [Option<Leaf>; 2]>;

pub struct FastForward<'a> {
    pub repository: &'a Repository,
    pub objects: &'a Objects,
    pub baseline: &'a Baseline,
    /// The repository, from the top of the folder.
    pub place: &'a [u8],
}

/// Whether `new` has `old` among its ancestors. The search does not go past the commits in `ends`.
pub fn descends_from(objects: &Objects, new: ObjectId, old: ObjectId, ends: &BTreeSet<String>) -> bool {
    let (mut pending, mut seen) = (std::collections::VecDeque::from([new]), HashSet::from([new]));
    while let Some(commit) = pending.pop_front().filter(|_| seen.len() < MAX_STEPS) {
        if commit == old {
            return true;
        }
        if !ends.contains(&commit.to_string()) {
            let parents = objects.commit(commit).into_iter().flat_map(|(_, parents)| parents);
            pending.extend(parents.filter(|parent| seen.insert(*parent)));
        }
    }
    false
}

impl FastForward<'_> {
    /// The inner error is the reason why that is not safe.
    pub fn to(&self, new: ObjectId, host_tips: &BTreeSet<String>) -> io::Result<Result<(), String>> {
        let Self { repository, objects, .. } = self;
        let unsafe_because = |reason: &str| Ok(Err(reason.into()));
        let Some(branch) = repository.current_branch() else {
            return unsafe_because("the host is not on a branch");
        };
        if UNFINISHED.iter().any(|name| repository.git_dir.join(name).exists()) {
            return unsafe_because("the host is in the middle of a merge, a rebase or a bisection");
        }
        let old = repository.head_commit().and_then(|old| objects.parse_id(&old));
        if old.is_some_and(|old| !descends_from(objects, new, old, host_tips)) {
            return unsafe_because("the host has commits of its own");
        }

        let old_tree = old.map(|old| objects.commit(old)).transpose()?.map(|(tree, _)| tree);
        let Some(differences) = self.compare([old_tree, Some(objects.commit(new)?.0)])? else {
            return unsafe_because("the commits change too many files");
        };
        let mut added = differences.iter().filter(|(_, [old, _])| old.is_none()).map(|(path, _)| path);
        if let Some(path) = added.find(|path| !self.was_synced(path)) {
            return unsafe_because(&format!("the commits add {:?}, which was not synced", as_path(path)));
        }

        let index_path = repository.git_dir.join("index");
        let Ok(mut lock) = gix_lock::File::acquire_to_update_resource(
            index_path,
            gix_lock::acquire::Fail::Immediately,
            None,
            0,
        ) else {
            return unsafe_because("another git command has locked the index");
        };
        let mut index = repository.index()?.into_file();
        if let Err(reason) = update_index(&mut index, &differences) {
            return unsafe_because(reason);
        }
        let options =
            gix_index::write::Options { extensions: gix_index::write::Extensions::None, skip_hash: false };
        index.write_to(&mut lock, options).map_err(git_error)?;
        lock.with_mut(|file| file.sync_all())?;
        lock.commit().map_err(|failed| failed.error)?;

        // If this is never reached, the commits' changes are staged, and another sync moves the branch.
        repository
            .set_reference("HEAD", old, new)
            .map_err(|error| io::Error::new(error.kind(), format!("{branch}: {error}")))?;
        Ok(Ok(()))
    }

    /// A commit that added any other path would make git track a file that was left out of the copy, such as one with
    /// keys, and the next push would bring that to the guest.
    fn was_synced(&self, path: &[u8]) -> bool {
        let place = as_path(self.place).join(as_path(path)).into_os_string().into_encoded_bytes();
        let Some(known) = self.baseline.known.get(&place) else { return false };
        let may_hold_keys = is_dotenv(as_path(path).file_name().unwrap_or_default().as_encoded_bytes());
        !may_hold_keys
            || HostFolder::of(self.baseline).has_result_of(&Edit {
                place,
                old: None,
                new: Some(known.item.clone()),
            })
    }

    /// Returns `None` if the trees differ in too much.
    fn compare(&self, trees: [Option<ObjectId>; 2]) -> io::Result<Option<Differences>> {
        let (mut differences, mut steps) = (Differences::new(), 0);
        let mut pending = vec![(Place::new(), trees)];
        while let Some((prefix, trees)) = pending.pop() {
            let mut subtrees = BTreeMap::<Place, [Option<ObjectId>; 2]>::new();
            let mut leaves = Differences::new();
            for (side, tree) in trees.into_iter().enumerate() {
                for entry in tree
                    .map(|tree| self.objects.tree(tree))
                    .transpose()?
                    .into_iter()
                    .flat_map(|tree| tree.entries)
                {
                    let path = [&prefix[..], &entry.filename].concat();
                    // Long paths count for more, since they are held in memory.
                    steps += 1 + path.len() / 128;
                    if steps > MAX_STEPS || path.len() > MAX_PATH {
                        return Ok(None);
                    }
                    if entry.mode.is_tree() {
                        subtrees.entry([&path[..], b"/"].concat()).or_default()[side] = Some(entry.oid);
                    } else {
                        let mode = gix_object::tree::EntryMode::from(entry.mode.kind());
                        leaves.entry(path).or_default()[side] = Some((mode.into(), entry.oid));
                    }
                }
            }
            pending.extend(subtrees.into_iter().filter(|(_, [old, new])| old != new));
            differences.extend(leaves.into_iter().filter(|(_, [old, new])| old != new));
        }
        Ok(Some(differences))
    }
}

/// The new entries have no times, so git reads their files the next time that it looks.
fn update_index(index: &mut gix_index::State, differences: &Differences) -> Result<(), &'static str> {
    const STAGED: &str = "the host has staged changes to the same files";
    if index.is_sparse() || index.entries().iter().any(|entry| entry.stage() != Stage::Unconflicted) {
        return Err("the host's index is sparse, or has conflicts");
    }
    for (path, sides) in differences {
        let entry = index.entry_by_path(path.as_bstr());
        if entry.is_some_and(|entry| entry.flags.intersects(Flags::SKIP_WORKTREE | Flags::ASSUME_VALID)) {
            return Err("the commits change a file that the host's git is told to skip");
        }
        if !sides.contains(&entry.map(|entry| (entry.mode, entry.id))) {
            return Err(STAGED);
        }
    }

    index.remove_entries(|_, path, _| differences.contains_key(path.as_bytes()));
    for (path, [_, new]) in differences {
        if let Some((mode, id)) = new {
            index.dangerously_push_entry(Stat::default(), *id, Flags::empty(), *mode, path.as_bstr());
        }
    }
    index.sort_entries();

    // A staged file may be where the commits have a folder, or the other way round.
    let paths: HashSet<&BStr> = index.entries().iter().map(|entry| entry.path(index)).collect();
    let is_under_a_file =
        |path: &&BStr| path.find_iter("/").any(|slash| paths.contains(path[..slash].as_bstr()));
    if paths.iter().any(is_under_a_file) { Err(STAGED) } else { Ok(()) }
}
