//! The part of a survey that tells the guest's own commits from those that the host has, with no git in the guest.

use std::collections::BTreeSet;
use std::io::Read;

use protocol::folder::Look;

use super::{BATCH, Findings, Survey};
use crate::Result;
use crate::error::Cannot;
use crate::sync::baseline::Baseline;
use crate::sync::git::{object_ids_in, repository_of_reference, saved_tips};
use crate::sync::spool::Spool;

const MAX_REFERENCE_FILE: u64 = 1 << 20;

impl Survey<'_> {
    pub(super) fn read_references(&mut self, spool: &Spool) -> Result<()> {
        let moved = std::mem::take(&mut self.moved_references);
        let is_text = |place: &Vec<u8>| repository_of_reference(place).is_some() && !place.ends_with(b".ref");
        self.findings.has_new_commits = !moved.is_empty();
        if moved.is_empty() || moved.len() > BATCH || !moved.iter().all(is_text) {
            return Ok(());
        }

        self.request(moved.iter().cloned().map(Look::Read).collect())?;
        let mut tips = Some(BTreeSet::new());
        for _ in &moved {
            let mut bytes = Vec::new();
            // A reference that git has just replaced, or that is no file, counts as moved.
            match self.fetch_or_failure(spool)? {
                Ok(Some(content)) if content.len() <= MAX_REFERENCE_FILE => {
                    content.reader().read_to_end(&mut bytes).cannot("read a reference")?;
                }
                _ => tips = None,
            }
            let is_understood = bytes.is_empty() || bytes.starts_with(b"ref: ") || bytes.starts_with(b"#");
            tips.take_if(|_| !is_understood && object_ids_in(&bytes).is_empty());
            tips.iter_mut().for_each(|tips| tips.extend(object_ids_in(&bytes)));
            tips.take_if(|tips| tips.len() > 64 * BATCH);
        }
        self.findings.tips = tips;
        self.findings.forget_saved_commits(self.baseline)
    }
}

impl Findings {
    /// Clears `has_new_commits` if every reference is at a commit that came from the host, or has gone to it.
    pub fn forget_saved_commits(&mut self, baseline: &Baseline) -> Result<()> {
        if let Some(tips) = &self.tips {
            self.has_new_commits = !tips.is_subset(&saved_tips(baseline, &baseline.ledger()?)?);
        }
        Ok(())
    }
}
