//! Finding what a guest has changed in a folder.
//!
//! The host walks the folder, and the guest only answers for one path at a time. So every path is made
//! here, from single names that have been checked, and only a file whose mark has moved is read.

mod ignored;
mod references;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io;
use std::sync::Arc;

use protocol::agent::{AgentRequest, Failure};
use protocol::folder::{Entry, Kind, Look, Seen, TEMP_PREFIX};
use protocol::frame::{self, Frame, Receiver};
use protocol::tree::MAX_DEPTH;

use super::baseline::Baseline;
use super::git::{self, Repository, is_in_git, is_named_git, repository_of_reference};
use super::item::{Content, Edit, Item, Place, as_path, is_within};
use super::report::SkipReason;
use super::rules::{Ignores, Patterns};
use super::spool::Spool;
use crate::config::Text;
use crate::error::Cannot;
use crate::guest::{AGENT_TIMEOUT, Agent, TimedReader, guest_error};
use crate::state::{WorkspaceDir, volume_serial};
use crate::{Error, ErrorKind, Result};

/// The most that a guest may list.
pub const MAX_ENTRIES: usize = 2_000_000;

/// The most memory that is used for a guest's changes, which is enough for about 400,000 files.
const MAX_MEMORY: usize = 128 << 20;
const MEMORY_PER_ENTRY: usize = 256;

/// Linux's `NAME_MAX` and `PATH_MAX`.
pub const MAX_NAME: usize = 255;
pub const MAX_PATH: usize = 4095;

/// Paths in one request, which then always fits a frame.
const BATCH: usize = 512;

/// How a folder differs from its baseline.
#[derive(Default)]
pub struct Findings {
    /// Sorted by path.
    pub edits: Vec<Edit>,
    pub skipped: BTreeMap<Place, SkipReason>,
    /// How many files are under each skipped path that only the guest's own rules ignore.
    pub hidden_files: BTreeMap<Place, u64>,
    /// Ignored files that are as long as one that a sync has deleted, and so may be that under a new name.
    pub maybe_renamed: Vec<Place>,
    /// The git directories in which a branch, a tag or `HEAD` may have moved.
    pub moved_repositories: BTreeSet<Place>,
    /// The commits that the moved references are at. `None` if they were not all read.
    pub tips: Option<BTreeSet<String>>,
    /// Whether a reference has moved to a commit that the host may lack.
    pub has_new_commits: bool,
    /// The paths that were asked for at which neither side has anything.
    pub unknown: Vec<Place>,
}

/// A folder that has yet to be listed, and the rules that apply to all that is in it.
#[derive(Clone)]
struct PendingFolder {
    place: Place,
    depth: usize,
    ignores: Ignores,
    /// The `.gitignore` files as the guest has them. They can only ignore more.
    guest_ignores: Ignores,
    /// The skipped path that it is in, if its files are only being counted.
    counts_for: Option<Arc<Place>>,
    is_ignored: bool,
    /// It is ignored, but was asked for by name.
    is_forced: bool,
    /// An `--include` brought it into the copy, so what is new in it comes back.
    is_included: bool,
    is_in_git_dir: bool,
}

impl PendingFolder {
    fn place_of(&self, name: &[u8]) -> Place {
        if self.depth == 0 { name.into() } else { [&self.place[..], name].join(&b'/') }
    }

    fn uses_ignores(&self) -> bool {
        !self.is_in_git_dir && self.counts_for.is_none()
    }
}

pub struct Survey<'a> {
    agent: &'a Agent<'a>,
    frames: Receiver<TimedReader>,
    baseline: &'a Baseline,
    patterns: Patterns,
    /// The paths that were asked for. The empty path is all of the folder.
    wanted: &'a [Place],
    pending: Vec<PendingFolder>,
    umask: u32,
    listed: usize,
    memory_used: usize,
    guest_ignores_len: usize,
    ignore_bytes_received: u64,
    /// The part of the baseline that the guest still has.
    present: HashSet<&'a [u8]>,
    /// A file's content is not yet fetched, and has only the length that the guest gave.
    edits: BTreeMap<Place, Option<Item>>,
    /// The files of the references that may have moved.
    moved_references: Vec<Place>,
    findings: Findings,
}

pub fn refusal(why: impl std::fmt::Display) -> Error {
    let remedy = "Name only the paths that you want, or ignore the rest in the host's .gitignore.";
    Error::new(ErrorKind::PolicyDenied, format!("what the guest sent was refused: {why}"), remedy)
}

impl<'a> Survey<'a> {
    /// Lists the folder, and reads no file.
    pub fn take(agent: &'a Agent<'a>, baseline: &'a Baseline, wanted: &'a [Place]) -> Result<Self> {
        let path = baseline.volume.top();
        let top = PendingFolder {
            place: Place::new(),
            depth: 0,
            ignores: Ignores::of_source(path, Repository::holding(path).as_ref()),
            guest_ignores: Ignores::default(),
            counts_for: None,
            is_ignored: false,
            is_forced: false,
            is_included: false,
            is_in_git_dir: false,
        };
        let unknown = wanted.iter().filter(|place| !baseline.known.contains_key(*place)).cloned().collect();
        let mut survey = Self {
            agent,
            frames: agent
                .begin(&AgentRequest::Browse { disk: volume_serial(baseline.index) }, AGENT_TIMEOUT)?,
            baseline,
            patterns: Patterns::of(&baseline.volume)?,
            wanted,
            pending: vec![top],
            umask: base::os::files::umask().unwrap_or(0o022),
            listed: 0,
            memory_used: 0,
            guest_ignores_len: 0,
            ignore_bytes_received: 0,
            present: HashSet::from([&b""[..]]),
            edits: BTreeMap::new(),
            moved_references: Vec::new(),
            findings: Findings { unknown, ..Findings::default() },
        };

        while !survey.pending.is_empty() {
            let batch = survey.pending.split_off(survey.pending.len().saturating_sub(BATCH / 2));
            let looks = |folder: &PendingFolder| {
                let rules = folder.uses_ignores().then(|| Look::Read(folder.place_of(b".gitignore")));
                rules.into_iter().chain([Look::List(folder.place.clone())])
            };
            survey.request(batch.iter().flat_map(looks).collect())?;
            batch.into_iter().try_for_each(|folder| survey.list(folder))?;
        }

        survey.add_deletions();
        survey.skip_folders_of_ignored_files();
        for place in git::remove_git_edits(path, &mut survey.edits) {
            survey.findings.moved_repositories.insert(place.clone());
            survey.moved_references.push(place.clone());
            let place = if place.is_empty() { b".".into() } else { place };
            survey.findings.skipped.insert(place, SkipReason::Git);
        }
        Ok(survey)
    }

    fn request(&self, looks: Vec<Look>) -> Result<()> {
        frame::send(&*self.frames.source().stream, &looks)
            .map_err(|error| self.agent.connection_error(&error))
    }

    fn receive(&mut self) -> Result<Frame<Seen>> {
        match self.receive_any()? {
            Frame::Message(Seen::Failed(failure)) => Err(guest_error(failure)),
            frame => Ok(frame),
        }
    }

    fn receive_any(&mut self) -> Result<Frame<Seen>> {
        let frame = self.frames.receive().and_then(|frame| frame.ok_or(io::ErrorKind::UnexpectedEof.into()));
        frame.map_err(|error| self.agent.connection_error(&error))
    }

    fn list(&mut self, mut folder: PendingFolder) -> Result<()> {
        if folder.uses_ignores() {
            self.add_ignores(&mut folder)?;
        }

        let mut last = Vec::new();
        loop {
            let entry = match self.receive()? {
                Frame::Message(Seen::Entry(entry)) => entry,
                Frame::Message(Seen::End | Seen::Gone) => return Ok(()),
                _ => return Err(refusal("expected a folder listing")),
            };
            self.listed += 1;
            if self.listed > MAX_ENTRIES {
                return Err(refusal(format_args!("it lists more than {MAX_ENTRIES} entries")));
            }

            let refuse = |why: &str| {
                let name = as_path(&entry.name[..entry.name.len().min(MAX_NAME)]);
                refusal(format_args!("{name:?} {why}"))
            };
            check_entry(&entry, &folder).map_err(refuse)?;
            // Names must be in order, so that none can come twice, as a folder and as a symlink.
            if entry.name <= last {
                return Err(refuse("is out of order"));
            }

            last.clone_from(&entry.name);
            self.compare_entry(entry, &folder)?;
        }
    }

    fn compare_entry(&mut self, entry: Entry, parent: &PendingFolder) -> Result<()> {
        let place = parent.place_of(&entry.name);
        let baseline = self.baseline;
        let is_folder = matches!(entry.kind, Kind::Folder);
        // The rest of a single file's disk stands for the host's folder, in which nothing else was given.
        let is_the_file = baseline.volume.source.file_name() == Some(as_path(&place).as_os_str());
        if baseline.volume.is_file && !(is_the_file && matches!(entry.kind, Kind::File(_))) {
            return self.skip(place, SkipReason::Excluded);
        }
        if let Some(skipped) = &parent.counts_for {
            let inner = PendingFolder { place, depth: parent.depth + 1, ..parent.clone() };
            return self.count_hidden(skipped, inner, is_folder);
        }

        let is_wanted = self.is_wanted(&place);
        let leads_to_wanted = self.wanted.iter().any(|wanted| is_within(wanted, &place));
        if !(is_wanted || leads_to_wanted && is_folder) {
            return Ok(());
        }

        self.findings.unknown.retain(|wanted| *wanted != place);
        let known = baseline.known.get_key_value(&place);
        if let Some((place, _)) = known {
            self.present.insert(place);
        }
        let is_untouched = known.is_some_and(|(_, known)| known.mark == Some(entry.mark));
        let mut inner = PendingFolder { place: place.clone(), depth: parent.depth + 1, ..parent.clone() };

        if parent.is_in_git_dir || is_named_git(&entry.name) {
            if !is_folder
                && !is_untouched
                && let Some(git_dir) = repository_of_reference(&place)
            {
                self.charge_memory(git_dir.len() + place.len())?;
                self.moved_references.push(place.clone());
                self.findings.moved_repositories.insert(git_dir);
            }
            if known.is_none() && !parent.is_in_git_dir {
                self.skip(place, SkipReason::Git)?;
            }
            inner.is_in_git_dir = true;
            return if is_folder && entry.name != b"objects" { self.enqueue(inner) } else { Ok(()) };
        }
        if is_untouched && !is_folder {
            return Ok(());
        }

        let path = baseline.volume.top().join(as_path(&place));
        if self.patterns.excludes(&path, is_folder)
            || baseline.withheld.contains(&place)
            || entry.name.starts_with(TEMP_PREFIX.as_bytes())
        {
            return self.skip(place, SkipReason::Excluded);
        }

        let is_ignored_by_host = parent.ignores.matches(&path, is_folder);
        inner.is_ignored |= is_ignored_by_host || parent.guest_ignores.matches(&path, is_folder);
        inner.is_forced |= inner.is_ignored && self.wanted.contains(&place);
        inner.is_included = self.patterns.includes(&path, is_folder).unwrap_or(parent.is_included);
        if known.is_none() && inner.is_ignored && !(inner.is_forced || inner.is_included || leads_to_wanted) {
            if matches!(entry.kind, Kind::File(len @ 1..) if baseline.deleted_lengths.contains(&len)) {
                self.findings.maybe_renamed.push(place.clone());
            }
            self.skip(place.clone(), SkipReason::Ignored)?;
            if is_ignored_by_host || parent.is_ignored {
                return Ok(());
            }
            // The guest could hide anything this way, so the reviewer is told how much there is.
            let skipped = Arc::new(place);
            inner.counts_for = Some(skipped.clone());
            return self.count_hidden(&skipped, inner, is_folder);
        }

        let old = known.map(|(_, known)| &known.item);
        let new = match entry.kind {
            Kind::Special => return self.skip(place, SkipReason::Special),
            Kind::Folder => {
                self.enqueue(inner)?;
                Item::Folder
            }
            Kind::Symlink(target) => {
                self.charge_memory(target.len())?;
                Item::Symlink(Text::of(target))
            }
            Kind::File(len) => Item::File {
                mode: mode_on_host(entry.mode, old.and_then(Item::mode), self.umask),
                content: Content { extents: vec![(0, len)], store: None },
            },
        };
        if matches!(new, Item::File { .. }) || !old.is_some_and(|old| old.is_same(&new).unwrap_or(false)) {
            self.charge_memory(place.len())?;
            self.edits.insert(place, Some(new));
        }
        Ok(())
    }

    fn is_wanted(&self, place: &[u8]) -> bool {
        self.wanted.iter().any(|wanted| is_within(place, wanted))
    }

    fn enqueue(&mut self, folder: PendingFolder) -> Result<()> {
        if !self.baseline.known.contains_key(&folder.place) {
            self.charge_memory(folder.place.len())?;
        }
        self.pending.push(folder);
        Ok(())
    }

    fn skip(&mut self, place: Place, reason: SkipReason) -> Result<()> {
        self.charge_memory(place.len())?;
        self.findings.skipped.insert(place, reason);
        Ok(())
    }

    /// Counts one more entry of `len` bytes against `MAX_MEMORY`.
    fn charge_memory(&mut self, len: usize) -> Result<()> {
        self.memory_used += len + MEMORY_PER_ENTRY;
        if self.memory_used > MAX_MEMORY {
            Err(refusal("it has changed more than about 400,000 files"))
        } else {
            Ok(())
        }
    }

    fn add_deletions(&mut self) {
        let baseline = self.baseline;
        for place in baseline.known.keys().filter(|place| !self.present.contains(&place[..])) {
            if self.is_wanted(place) && !is_in_git(place) {
                self.edits.insert(place.clone(), None);
            }
        }
    }

    /// Whether anything has changed that a sync or a bundle would take. It reads files only if it must.
    pub fn has_changes(self, folder: &WorkspaceDir) -> Result<bool> {
        let has_same_length = |(place, new): (&Place, &Option<Item>)| {
            let old = self.baseline.known.get(place).map(|known| &known.item);
            match (old, new) {
                (Some(Item::File { content: old, .. }), Some(Item::File { content, .. })) => {
                    old.len() == content.len()
                }
                _ => false,
            }
        };
        if !self.findings.moved_repositories.is_empty() || !self.edits.iter().all(has_same_length) {
            return Ok(true);
        }
        Ok(!self.finish(folder, false)?.edits.is_empty())
    }

    /// Fetches the files that may have changed, into a temporary file in `folder`. They must be made `durable` in
    /// the guest before a baseline takes them, or after a power cut their loss would be synced too.
    pub fn finish(mut self, folder: &WorkspaceDir, durable: bool) -> Result<Findings> {
        let spool = Spool::new(folder)?;
        self.read_references(&spool)?;
        let mut edits: Vec<_> = std::mem::take(&mut self.edits).into_iter().collect();
        let claimed = |new: &Option<Item>| {
            if let Some(Item::File { content, .. }) = new { Some(content.len()) } else { None }
        };
        self.check_size(edits.iter().filter_map(|(_, new)| claimed(new)).fold(0, u64::saturating_add))?;

        let mut files: Vec<_> = edits.iter_mut().filter(|(_, new)| claimed(new).is_some()).collect();
        for batch in files.chunks_mut(BATCH) {
            self.request(batch.iter().map(|(place, _)| Look::Read(place.clone())).collect())?;
            for (_, new) in batch.iter_mut().map(|edit| &mut **edit) {
                match (self.fetch(&spool)?, &mut *new) {
                    (Some(fetched), Some(Item::File { content, .. })) => *content = fetched,
                    _ => *new = None,
                }
            }
        }

        if durable {
            self.request(vec![Look::Flush])?;
            let Frame::Message(Seen::End) = self.receive()? else {
                return Err(refusal("expected the reply to a flush"));
            };
        }

        for (place, new) in edits {
            let old = self.baseline.known.get(&place).map(|known| known.item.clone());
            let is_same = match (&old, &new) {
                (Some(old), Some(new)) => old.is_same(new).cannot("read the folder's disk")?,
                (old, new) => old.is_none() && new.is_none(),
            };
            if !is_same {
                self.findings.edits.push(Edit { place, old, new });
            }
        }
        Ok(self.findings)
    }

    /// Receives a file's content into `spool`. Returns `None` if the file has gone since it was listed.
    fn fetch(&mut self, spool: &Spool) -> Result<Option<Content>> {
        self.fetch_or_failure(spool)?.map_err(guest_error)
    }

    /// The inner error is the guest's, after which the connection is still in step.
    fn fetch_or_failure(&mut self, spool: &Spool) -> Result<Result<Option<Content>, Failure>> {
        let start = spool.len().cannot("keep the guest's changes")?;
        let mut end = start;
        loop {
            match self.receive_any()? {
                Frame::Message(Seen::Failed(failure)) => return Ok(Err(failure)),
                Frame::Data(_) if !self.frames.data().is_empty() => end += self.frames.data().len() as u64,
                Frame::Message(Seen::End) => {
                    return spool
                        .since(start)
                        .map(|content| Ok(Some(content)))
                        .cannot("keep the guest's changes");
                }
                Frame::Message(Seen::Gone) => return Ok(Ok(None)),
                _ => return Err(refusal("expected a file's data")),
            }
            self.check_size(end)?;
            spool.add(self.frames.data()).cannot("keep the guest's changes")?;
        }
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        if bytes > self.baseline.capacity {
            let mib = self.baseline.capacity >> 20;
            return Err(refusal(format_args!("its changed files are larger than their disk of {mib} MiB")));
        }
        Ok(())
    }
}

fn check_entry(entry: &Entry, parent: &PendingFolder) -> Result<(), &'static str> {
    let name = &entry.name[..];
    if matches!(name, b"" | b"." | b"..")
        || name.len() > MAX_NAME
        || name.contains(&b'/')
        || name.contains(&0)
    {
        Err("is not a file's name")
    } else if parent.depth >= MAX_DEPTH || parent.place.len() + name.len() >= MAX_PATH {
        Err("is too deep")
    } else if matches!(&entry.kind, Kind::Symlink(to) if !(1..=MAX_PATH).contains(&to.len()) || to.contains(&0))
    {
        Err("is a symlink with an invalid target")
    } else {
        Ok(())
    }
}

/// The mode for the host's file, which had the `old` one. Tools that replace a file give it their own default, so a
/// guest can make one executable, read-only or private, and can never open one to others or make it setuid.
pub fn mode_on_host(guest_mode: u32, old: Option<u32>, umask: u32) -> u32 {
    let Some(old) = old else { return guest_mode & 0o755 & !umask | 0o400 };
    let shared = [0o070, 0o007].iter().filter(|class| guest_mode & old & 0o444 & *class != 0).sum::<u32>();
    if guest_mode == old {
        old
    } else {
        guest_mode & 0o700 | 0o400 | (old & 0o066 | guest_mode & 0o011) & shared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_changes_a_mode_only_in_ways_that_it_can_have_meant() {
        for (guest_mode, old, expected) in [
            (0o755, Some(0o644), 0o755),
            (0o644, Some(0o775), 0o664),
            (0o600, Some(0o664), 0o600),
            (0o444, Some(0o644), 0o444),
            (0o644, Some(0o664), 0o664),
            (0o6777, Some(0o600), 0o700),
            (0o711, Some(0o711), 0o711),
            (0o6777, None, 0o750),
            (0, None, 0o400),
        ] {
            assert_eq!(mode_on_host(guest_mode, old, 0o027), expected, "{guest_mode:o} over {old:?}");
        }
    }
}
