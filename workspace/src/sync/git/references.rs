//! The branches of a repository on the host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use gix_hash::ObjectId;
use gix_lock::acquire::Fail;
use gix_ref::Target;
use gix_ref::transaction::{LogChange, PreviousValue, RefEdit};

use super::contents::references;
use super::reftable;
use super::repository::{MAX_LINE_FILE, Repository, git_error, read_file};

const BRANCHES: &str = "refs/heads/";

/// How long to wait for another git command to unlock a reference.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

impl Repository {
    fn store(&self) -> gix_ref::file::Store {
        gix_ref::file::Store::for_linked_worktree(
            self.git_dir.clone(),
            self.common_dir.clone(),
            self.hash_kind(),
        )
    }

    /// What `HEAD` holds in this repository's git directory `git_dir`: `ref: NAME`, or a commit's ID.
    fn head_in(&self, git_dir: &Path) -> Option<String> {
        let head = match self.uses_reftable() {
            true => reftable::read_stack(git_dir).ok()?.remove(&b"HEAD"[..])?,
            false => read_file(&git_dir.join("HEAD"), MAX_LINE_FILE).ok()??,
        };
        Some(String::from_utf8_lossy(head.trim_ascii()).into())
    }

    fn branch_in(&self, git_dir: &Path) -> Option<String> {
        Some(self.head_in(git_dir)?.strip_prefix("ref: ")?.strip_prefix(BRANCHES)?.into())
    }

    /// What is checked out, as `the branch NAME` or `the commit ID`.
    pub fn head(&self) -> Option<String> {
        let head = self.head_in(&self.git_dir)?;
        Some(match head.strip_prefix("ref: ") {
            Some(name) => format!("the branch {}", name.strip_prefix(BRANCHES).unwrap_or(name)),
            None => format!("the commit {head:.12}"),
        })
    }

    pub fn current_branch(&self) -> Option<String> {
        self.branch_in(&self.git_dir)
    }

    /// The ID of the commit that is checked out, if there is one yet.
    pub fn head_commit(&self) -> Option<String> {
        let head = self.head_in(&self.git_dir)?;
        match head.strip_prefix("ref: ") {
            None => Some(head),
            Some(name) if self.uses_reftable() => self.branches().ok()?.remove(name.strip_prefix(BRANCHES)?),
            Some(name) => Some(self.store().try_find(name).ok()??.target.try_id()?.to_string()),
        }
    }

    /// The branches that any of its working trees is on.
    pub fn checked_out_branches(&self) -> BTreeSet<String> {
        let linked = self.common_dir.join("worktrees").read_dir().into_iter().flatten().flatten();
        let git_dirs = linked.map(|entry| entry.path()).chain([self.common_dir.clone()]);
        git_dirs.filter_map(|git_dir| self.branch_in(&git_dir)).collect()
    }

    /// The commit of each branch whose name is UTF-8.
    pub fn branches(&self) -> io::Result<BTreeMap<String, String>> {
        let all = if self.uses_reftable() {
            references(self)?
        } else {
            let store = self.store();
            let listing = store.iter().map_err(git_error)?;
            let direct = |found: gix_ref::Reference| {
                Some((found.name.as_bstr().to_vec(), found.target.try_id()?.to_string().into()))
            };
            listing.all().map_err(git_error)?.flatten().filter_map(direct).collect()
        };
        let branch = |(name, tip): (Vec<u8>, Vec<u8>)| {
            let tip = String::from_utf8(tip).ok().filter(|tip| !tip.starts_with("ref: "))?;
            Some((str::from_utf8(&name).ok()?.strip_prefix(BRANCHES)?.to_owned(), tip))
        };
        Ok(all.into_iter().filter_map(branch).collect())
    }

    /// Durably moves a reference that is at `old`, or makes one, and adds that to its log.
    pub fn set_reference(&self, name: &str, old: Option<ObjectId>, new: ObjectId) -> io::Result<()> {
        let expected = old
            .map_or(PreviousValue::MustNotExist, |old| PreviousValue::MustExistAndMatch(Target::Object(old)));
        let log = LogChange { message: "microagent sync".into(), ..LogChange::default() };
        let edit = RefEdit::update_with_log(name.try_into().map_err(git_error)?, new, expected, log)
            .with_deref(name == "HEAD");

        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let signature = format!("microagent <> {now} +0000");
        let committer = gix_actor::SignatureRef::from_bytes(signature.as_bytes()).map_err(git_error)?;
        let (store, wait) = (self.store(), Fail::AfterDurationWithBackoff(LOCK_TIMEOUT));
        let made = store.transaction().prepare([edit], wait, wait).and_then(|ready| ready.commit(committer));

        for edit in made.map_err(git_error)? {
            let path = self.common_dir.join(edit.name.as_bstr().to_string());
            for path in
                path.ancestors().take_while(|path| *path != self.common_dir).filter(|path| path.exists())
            {
                File::open(path)?.sync_all()?;
            }
        }
        Ok(())
    }
}
