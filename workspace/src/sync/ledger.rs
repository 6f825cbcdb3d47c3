//! The part of a baseline that is about git: which commits each side has been given, and what has been ignored.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use base::versioned;
use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::item::as_path;
use crate::Result;
use crate::config::Text;

/// This is a stored format. Each list of pairs is by a repository's path in the folder.
#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The commits that the caller has been given, in a bundle or by a sync.
    pub tips: BTreeSet<String>,
    /// The commits that the host's branches were at when they were pushed.
    #[serde(default)]
    pub pushed: BTreeSet<String>,
    /// What the host had checked out at a push that was allowed a change of branch.
    #[serde(default)]
    pub heads: Vec<(Text, String)>,
    /// The host's last commit that the guest's branch was brought up to.
    #[serde(default)]
    commits: Vec<(Text, String)>,
    /// What the host ignored before a sync changed a `.gitignore`.
    #[serde(default)]
    ignored: Vec<Text>,
}

fn set(pairs: &mut Vec<(Text, String)>, place: &[u8], value: String) {
    pairs.retain(|(other, _)| other.bytes() != place);
    pairs.push((Text::of(place.into()), value));
}

impl Baseline {
    pub fn ledger(&self) -> Result<Ledger> {
        Ok(versioned::read(&self.ledger_path)?.unwrap_or_default())
    }

    fn change_ledger(&self, change: impl FnOnce(&mut Ledger)) -> Result<()> {
        let mut ledger = self.ledger()?;
        change(&mut ledger);
        Ok(versioned::replace(&self.ledger_path, &ledger)?)
    }

    pub fn record_bundled(&self, tips: impl Iterator<Item = String>) -> Result<()> {
        self.change_ledger(|ledger| ledger.tips.extend(tips))
    }

    /// `reached` is the host's current commit, if the guest's branch now has it.
    pub fn record_pushed(
        &self,
        place: &[u8],
        tips: impl Iterator<Item = String>,
        reached: Option<String>,
    ) -> Result<()> {
        self.change_ledger(|ledger| {
            ledger.pushed.extend(tips.filter(|tip| !ledger.tips.contains(tip)));
            reached.into_iter().for_each(|commit| set(&mut ledger.commits, place, commit));
        })
    }

    /// The host's last commit that the guest's branch had. The first release did not record that.
    pub fn reached_commit<'a>(&'a self, ledger: &'a Ledger, place: &[u8]) -> Option<&'a String> {
        let mut all = ledger.commits.iter().chain(&self.commits_at_copy);
        all.find(|(other, _)| other.bytes() == place).map(|(_, commit)| commit)
    }

    /// Records that the guest's files are now those of the host's `head`.
    pub fn record_head(&mut self, index: usize, head: String) -> Result<()> {
        self.change_ledger(|ledger| set(&mut ledger.heads, &self.heads[index].0, head.clone()))?;
        self.heads[index].1 = head;
        Ok(())
    }

    /// The paths that a push takes as ignored, whatever the `.gitignore` files say now. A guest can have changed those.
    pub fn once_ignored(&self) -> Result<HashSet<PathBuf>> {
        let ledger = self.ledger()?;
        Ok(ledger
            .ignored
            .iter()
            .chain(&self.ignored_at_copy)
            .map(|place| as_path(&place.bytes()).into())
            .collect())
    }

    pub fn record_ignored(&self, mut paths: Vec<PathBuf>) -> Result<()> {
        let known = self.once_ignored()?;
        paths.retain(|path| !known.contains(path));
        if paths.is_empty() {
            return Ok(());
        }
        self.change_ledger(|ledger| ledger.ignored.extend(paths.into_iter().map(Text::from)))
    }
}
