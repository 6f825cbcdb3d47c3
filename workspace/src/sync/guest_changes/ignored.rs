//! The part of a survey that finds which new files are ignored, by the host's rules or the guest's.

use std::io;

use protocol::folder::Seen;
use protocol::frame::Frame;

use super::{Findings, MEMORY_PER_ENTRY, PendingFolder, Survey, refusal};
use crate::Result;
use crate::sync::git::Repository;
use crate::sync::item::{Item, Place, as_path};
use crate::sync::report::SkipReason;
use crate::sync::rules::Ignores;

/// The most bytes that are used of one of the guest's `.gitignore` files, and of all of them together.
const MAX_GUEST_IGNORE_FILE: usize = 64 << 10;
const MAX_GUEST_IGNORES: usize = 1 << 20;

impl Survey<'_> {
    /// Adds the host's `.gitignore` of a folder, and the guest's, which must already have been requested.
    pub(super) fn add_ignores(&mut self, folder: &mut PendingFolder) -> Result<()> {
        let path = self.baseline.volume.top().join(as_path(&folder.place));
        if folder.depth > 0 {
            let is_repository = self.baseline.known.contains_key(&folder.place_of(b".git"));
            if is_repository && let Ok(repository) = Repository::at(&path) {
                folder.ignores = Ignores::of_repository(&repository);
                folder.guest_ignores = Ignores::default();
            }
            folder.ignores = folder.ignores.inside(&path);
        }

        let Some(bytes) = self.receive_ignore_file()? else { return Ok(()) };
        self.guest_ignores_len += bytes.len() + MEMORY_PER_ENTRY;
        if self.guest_ignores_len <= MAX_GUEST_IGNORES {
            let ignores = folder.guest_ignores.with_text(&path, &encoding_rs::UTF_8.decode(&bytes).0);
            if folder.depth > 0 || !ignores.matches_all_in(&path) {
                folder.guest_ignores = ignores;
            }
        }
        Ok(())
    }

    /// Receives the guest's `.gitignore`. Returns `None` if it is absent, too long or not a regular file.
    fn receive_ignore_file(&mut self) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        loop {
            match self.frames.receive::<Seen>().map_err(|error| self.agent.connection_error(&error))? {
                Some(Frame::Data(_)) if !self.frames.data().is_empty() => {
                    self.ignore_bytes_received += self.frames.data().len() as u64;
                    self.check_size(self.ignore_bytes_received)?;
                    if bytes.len() <= MAX_GUEST_IGNORE_FILE {
                        bytes.extend(self.frames.data());
                    }
                }
                Some(Frame::Message(Seen::End)) => {
                    return Ok((bytes.len() <= MAX_GUEST_IGNORE_FILE).then_some(bytes));
                }
                Some(Frame::Message(Seen::Gone | Seen::Failed(_))) => return Ok(None),
                Some(_) => return Err(refusal("expected a file's data")),
                None => return Err(self.agent.connection_error(&io::ErrorKind::UnexpectedEof.into())),
            }
        }
    }

    /// Adds `entry`, and in time all that is in it, to the files that are hidden at `skipped`.
    pub(super) fn count_hidden(
        &mut self,
        skipped: &Place,
        entry: PendingFolder,
        is_folder: bool,
    ) -> Result<()> {
        *self.findings.hidden_files.entry(skipped.clone()).or_default() += u64::from(!is_folder);
        if is_folder { self.enqueue(entry) } else { Ok(()) }
    }

    /// A new folder that holds only ignored files, such as a cache that ignores itself, is skipped as a whole.
    pub(super) fn skip_folders_of_ignored_files(&mut self) {
        let is_new_folder = |(place, new): &(&Place, &Option<Item>)| {
            matches!(new, Some(Item::Folder)) && !self.baseline.known.contains_key(*place)
        };
        let folders: Vec<_> =
            self.edits.iter().filter(is_new_folder).map(|(place, _)| place.clone()).collect();
        for folder in folders.into_iter().rev() {
            // `0` is the byte after `/`.
            let inside = [&folder[..], b"/"].concat()..[&folder[..], b"0"].concat();
            let Findings { skipped, hidden_files, .. } = &mut self.findings;
            let reasons = || skipped.range(inside.clone()).map(|(_, reason)| *reason);
            let is_all_ignored =
                reasons().next().is_some() && reasons().all(|reason| reason == SkipReason::Ignored);
            if !is_all_ignored || self.edits.range(inside.clone()).next().is_some() {
                continue;
            }

            skipped.extract_if(inside.clone(), |_, _| true).for_each(drop);
            let files =
                hidden_files.extract_if(inside, |_, _| true).map(|(_, files)| files).reduce(|a, b| a + b);
            if let Some(files) = files {
                hidden_files.insert(folder.clone(), files);
            }
            self.edits.remove(&folder);
            skipped.insert(folder, SkipReason::Ignored);
        }
    }
}
