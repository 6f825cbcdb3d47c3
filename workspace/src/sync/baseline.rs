//! A folder as the host and the guest last agreed on it.
//!
//! ```text
//! volumeN.ext4     the copy. We wrote it, and the guest writes only to the layers over it
//! volumeN.json     what is in that, and where each file's bytes are
//! volumeN.synced   what `sync` has changed since: the bytes, their index, and the offset of that
//! volumeN.bundled  the commits that bundles have saved
//! ```
//!
//! Each is replaced and never written to, so snapshots and forks share them by hard links.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use atomic_write_file::AtomicWriteFile;
use base::versioned;
use protocol::folder::Mark;
use serde::{Deserialize, Serialize};

use super::item::{Content, Edit, Item, Place};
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
}

/// This is a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Bundled {
    /// The object that each reference of each bundle was at.
    tips: BTreeSet<String>,
}

pub struct Known {
    pub item: Item,
    /// The guest's file is unchanged if it still has this mark. A file that has been synced has none.
    pub mark: Option<Mark>,
}

pub struct Baseline {
    pub volume: StoredVolume,
    pub index: usize,
    pub known: BTreeMap<Place, Known>,
    pub withheld: BTreeSet<Place>,
    pub heads: Vec<(Place, String)>,
    /// The lengths of the files that were copied in, and that a sync has since deleted on the host.
    pub deleted_lengths: BTreeSet<u64>,
    /// The most bytes that the folder's disk can hold.
    pub capacity: u64,
    /// Whether a new symlink is a conflict, as it is from the callers of a server.
    pub refuses_links: bool,
    synced: BTreeMap<Place, Option<Item>>,
    synced_path: PathBuf,
    bundled_path: PathBuf,
}

impl Original {
    pub fn write(&self, folder: &WorkspaceDir, index: usize) -> Result<()> {
        Ok(versioned::write_lightly(&folder.path().join(&baseline_names(index)[0]), self)?)
    }
}

impl Baseline {
    pub fn read(folder: &WorkspaceDir, index: usize, volume: &StoredVolume) -> Result<Self> {
        let [original_path, synced_path, bundled_path] =
            baseline_names(index).map(|name| folder.path().join(name));
        let lost = || {
            let message = format!("the record of what was copied, {}, is missing", original_path.display());
            Error::invalid(message, "Get the files with `microagent cp`.")
        };
        let Original { second, entries, withheld, heads } =
            versioned::read(&original_path)?.ok_or_else(lost)?;

        let disk = Arc::new(File::open(folder.bundle(index)).cannot("open the folder's disk")?);
        let to_known = |((place, item), number): ((Text, Item), u32)| {
            (place.bytes(), Known { item: stored_in(item, &disk), mark: Some((second, number)) })
        };
        let mut known: BTreeMap<_, _> = entries.into_iter().zip(0..).map(to_known).collect();

        let synced = read_synced(&synced_path).cannot(format_args!("read {}", synced_path.display()))?;
        let mut deleted_lengths = BTreeSet::new();
        for (place, item) in synced.clone() {
            if let Some(item) = item {
                known.insert(place, Known { item, mark: None });
            } else if let Some(Known { item: Item::File { content, .. }, .. }) = known.remove(&place) {
                deleted_lengths.insert(content.len());
            }
        }

        Ok(Self {
            volume: volume.clone(),
            index,
            known,
            deleted_lengths,
            withheld: withheld.iter().map(Text::bytes).collect(),
            heads: heads.into_iter().map(|(place, head)| (place.bytes(), head)).collect(),
            capacity: folder.disks().volume_size(index)?,
            refuses_links: folder.is_caller_owned(),
            synced,
            synced_path,
            bundled_path,
        })
    }

    /// Whether the workspace has a writable copy of any folder, going by its files alone.
    pub fn is_any_in(folder: &WorkspaceDir) -> bool {
        (0..MAX_VOLUMES).any(|index| folder.path().join(&baseline_names(index)[0]).exists())
    }

    /// The commits that the caller has been given in a bundle.
    pub fn bundled(&self) -> Result<BTreeSet<String>> {
        Ok(versioned::read::<Bundled>(&self.bundled_path)?.unwrap_or_default().tips)
    }

    pub fn record_bundled(&self, tips: impl Iterator<Item = String>) -> Result<()> {
        let tips = self.bundled()?.into_iter().chain(tips).collect();
        Ok(versioned::replace(&self.bundled_path, &Bundled { tips })?)
    }

    /// Blocks other syncs of this copy, including those of its forks, until the returned file is dropped.
    pub fn lock(folder: &WorkspaceDir, index: usize) -> Result<File> {
        let path = folder.path().join(&baseline_names(index)[0]);
        let file = File::open(path).cannot("lock the record of what was copied")?;
        file.lock().cannot("lock the record of what was copied")?;
        Ok(file)
    }

    /// Records that `edits` have been applied on the host.
    pub fn advance<'a>(&self, edits: impl Iterator<Item = &'a Edit>) -> Result<()> {
        let write = || {
            let mut synced = self.synced.clone();
            synced.extend(edits.map(|edit| (edit.place.clone(), edit.new.clone())));

            let mut file = BufWriter::new(AtomicWriteFile::open(&self.synced_path)?);
            let mut end = 0u64;
            for item in synced.values_mut() {
                if let Some(Item::File { content, .. }) = item {
                    let len = io::copy(&mut content.reader(), &mut file)?;
                    content.extents = vec![(end, len)];
                    end += len;
                }
            }

            let index: Vec<_> = synced.into_iter().map(|(place, item)| (Text::of(place), item)).collect();
            serde_json::to_writer(&mut file, &index)?;
            file.write_all(&end.to_le_bytes())?;
            file.into_inner().map_err(io::IntoInnerError::into_error)?.commit()
        };
        write().cannot("record what was synced")
    }
}

fn stored_in(item: Item, store: &Arc<File>) -> Item {
    match item {
        Item::File { mode, content } => {
            Item::File { mode, content: Content { store: Some(store.clone()), ..content } }
        }
        other => other,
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
        .map(|(place, item)| (place.bytes(), item.map(|item| stored_in(item, &file))))
        .collect())
}
