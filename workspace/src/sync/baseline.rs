//! A folder as the host and the guest last agreed on it.
//!
//! ```text
//! volumeN.ext4     the copy. We wrote it, and the guest writes only to the layers over it
//! volumeN.json     what is in that, and where each file's bytes are
//! volumeN.synced   what the first release's syncs changed: the bytes, their index, and the offset of that
//! volumeN.log      what syncs and pushes have changed since
//! volumeN.bundled  the [`Ledger`]: which commits and branches have gone each way
//! ```
//!
//! None is written to while it has another link, so snapshots and forks share them. `volumeN.conflicts` is not shared.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use base::versioned;
use protocol::folder::Mark;
use serde::{Deserialize, Serialize};

use super::baseline_log::BaselineLog;
use super::git::Repository;
use super::item::{Edit, Item, Place, as_path};
use super::ledger::Ledger;
use super::merge::Side;
use crate::config::{MAX_VOLUMES, StoredVolume, Text};
use crate::error::Cannot;
use crate::state::{WorkspaceDir, baseline_names};
use crate::{Error, Result};

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub struct Original {
    /// On the disk, each entry's time of change is this second, with the entry's index for nanoseconds.
    pub second: i64,
    pub entries: Vec<(Text, Item)>,
    /// What was left out although no pattern excludes it: secrets, and the state directory.
    pub withheld: Vec<Text>,
    /// What was checked out in the repository at each of these paths, or in the one that contains it.
    #[serde(default)]
    pub heads: Vec<(Text, String)>,
    /// The [stamp](super::select_files::Selection::stamps) of each entry on the host.
    #[serde(default)]
    pub stamps: Vec<Option<u64>>,
    /// What was left out because git ignored it.
    #[serde(default)]
    pub ignored: Vec<Text>,
    /// The commit that each of the `heads` was at.
    #[serde(default)]
    pub commits: Vec<(Text, String)>,
}

pub struct Known {
    pub item: Item,
    /// The guest's file is unchanged if it still has this mark. A file that has been synced has none.
    pub mark: Option<Mark>,
    /// The same for the host's file.
    pub host_stamp: Option<u64>,
}

pub struct Baseline {
    pub volume: StoredVolume,
    pub index: usize,
    pub known: BTreeMap<Place, Known>,
    pub withheld: BTreeSet<Place>,
    pub heads: Vec<(Place, String)>,
    pub(super) ignored_at_copy: Vec<Text>,
    pub(super) commits_at_copy: Vec<(Text, String)>,
    /// The lengths of the files that were copied in, and that a sync has since deleted on the host.
    pub deleted_lengths: BTreeSet<u64>,
    /// The most bytes that the folder's disk can hold.
    pub capacity: u64,
    /// Whether a new symlink is a conflict, as it is from the callers of a server.
    pub refuses_links: bool,
    log: BaselineLog,
    pub(super) ledger_path: PathBuf,
}

impl Known {
    fn changed(item: Item) -> Self {
        Self { item, mark: None, host_stamp: None }
    }
}

impl Original {
    pub fn write(&self, folder: &WorkspaceDir, index: usize) -> Result<()> {
        Ok(versioned::write_lightly(&folder.path().join(&baseline_names(index)[0]), self)?)
    }
}

impl Baseline {
    pub fn read(folder: &WorkspaceDir, index: usize, volume: &StoredVolume) -> Result<Self> {
        let [original_path, synced_path, ledger_path, log_path] =
            baseline_names(index).map(|name| folder.path().join(name));
        let lost = || {
            let message = format!("the record of what was copied, {}, is missing", original_path.display());
            Error::invalid(message, "Get the files with `microagent cp`.")
        };
        let Original { second, entries, withheld, mut heads, stamps, ignored, commits } =
            versioned::read(&original_path)?.ok_or_else(lost)?;

        let disk = Arc::new(File::open(folder.bundle(index)).cannot("open the folder's disk")?);
        let to_known = |((place, item), number): ((Text, Item), u32)| {
            let host_stamp = stamps.get(number as usize).copied().flatten();
            (place.bytes(), Known { item: item.stored_in(&disk), mark: Some((second, number)), host_stamp })
        };
        let mut known: BTreeMap<_, _> = entries.into_iter().zip(0..).map(to_known).collect();

        let synced = read_synced(&synced_path).cannot(format_args!("read {}", synced_path.display()))?;
        let log = BaselineLog::read(log_path.clone()).cannot(format_args!("read {}", log_path.display()))?;
        let mut deleted_lengths = BTreeSet::new();
        let synced = synced.into_iter().map(|(place, item)| (place, (item, Side::Host)));
        for (place, (item, side)) in synced.chain(log.entries.clone()) {
            if let Some(item) = item {
                known.insert(place, Known::changed(item));
            } else if let Some(Known { item: Item::File { content, .. }, .. }) = known.remove(&place) {
                deleted_lengths.extend((side == Side::Host).then(|| content.len()));
            }
        }

        let ledger: Ledger = versioned::read(&ledger_path)?.unwrap_or_default();
        for (place, head) in &mut heads {
            if let Some((_, switched)) = ledger.heads.iter().find(|(other, _)| other.bytes() == place.bytes())
            {
                head.clone_from(switched);
            }
        }

        // The record may have come with an import. Around a single file is a folder that was never given.
        if volume.is_file {
            heads.retain(|(place, _)| place.bytes().is_empty());
            known.retain(|place, _| {
                place.is_empty() || volume.source.file_name() == Some(as_path(place).as_os_str())
            });
        }
        let heads: Vec<_> = heads.into_iter().map(|(place, head)| (place.bytes(), head)).collect();
        let is_plain =
            |place: &Place| as_path(place).components().all(|part| matches!(part, Component::Normal(_)));
        if !known.keys().chain(heads.iter().map(|(place, _)| place)).all(is_plain) {
            return Err(Error::invalid(
                format!("{} names a path outside its folder", original_path.display()),
                "Get the files with `microagent cp`.",
            ));
        }

        Ok(Self {
            volume: volume.clone(),
            index,
            known,
            deleted_lengths,
            withheld: withheld.iter().map(Text::bytes).collect(),
            heads,
            ignored_at_copy: ignored,
            commits_at_copy: commits,
            capacity: folder.disks().volume_size(index)?,
            refuses_links: folder.is_caller_owned(),
            log,
            ledger_path,
        })
    }

    /// Whether the workspace has a writable copy of any folder, going by its files alone.
    pub fn is_any_in(folder: &WorkspaceDir) -> bool {
        (0..MAX_VOLUMES).any(|index| folder.path().join(&baseline_names(index)[0]).exists())
    }

    /// Whether no other process has advanced it since it was read.
    pub fn is_current(&self) -> bool {
        self.log.is_current()
    }

    pub fn conflicts_path(&self) -> PathBuf {
        self.ledger_path.with_extension("conflicts")
    }

    /// The host's repositories whose history was copied, each with its path from the top of the folder.
    pub fn repositories(&self) -> Vec<(Place, Repository)> {
        let top = self.volume.top();
        let open = |(place, _): &(Place, String)| {
            self.known.get(as_path(place).join(".git").as_os_str().as_encoded_bytes())?;
            let root = top.join(as_path(place)).components().collect::<PathBuf>();
            let repository =
                Repository::at(&root).ok().filter(|_| root.canonicalize().is_ok_and(|real| real == root))?;
            repository
                .belongs_to_root(|git_dir| git_dir.starts_with(top))
                .then(|| (place.clone(), repository))
        };
        self.heads.iter().filter_map(open).collect()
    }

    /// Blocks other syncs and pushes of this copy, including those of its forks, until the returned file is dropped.
    pub fn lock(folder: &WorkspaceDir, index: usize) -> Result<File> {
        let path = folder.path().join(&baseline_names(index)[0]);
        let file = File::open(path).cannot("lock the record of what was copied")?;
        file.lock().cannot("lock the record of what was copied")?;
        Ok(file)
    }

    /// Records that `edits` have been made on one `side`.
    pub fn advance(&mut self, edits: &[&Edit], side: Side) -> Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        let batch = edits.iter().map(|edit| (edit.place.clone(), (edit.new.clone(), side))).collect();
        self.log.append(batch).cannot("record what both sides now have")?;
        for Edit { place, .. } in edits {
            match self.log.entries.get(place).and_then(|(item, _)| item.clone()) {
                Some(item) => self.known.insert(place.clone(), Known::changed(item)),
                None => self.known.remove(place),
            };
        }
        Ok(())
    }
}

fn read_synced(path: &Path) -> io::Result<BTreeMap<Place, Option<Item>>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        file => Arc::new(file?),
    };

    let end = file.metadata()?.len().saturating_sub(8);
    let mut index_offset = [0; 8];
    file.read_exact_at(&mut index_offset, end)?;

    let start = (&*file).seek(SeekFrom::Start(u64::from_le_bytes(index_offset)))?;
    let index: Vec<(Text, Option<Item>)> =
        serde_json::from_reader(BufReader::new((&*file).take(end.saturating_sub(start))))?;
    Ok(index
        .into_iter()
        .map(|(place, item)| (place.bytes(), item.map(|item| item.stored_in(&file))))
        .collect())
}
