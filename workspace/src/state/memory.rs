//! A saved machine, as files in a folder.
//!
//! ```text
//! machine.json   its vCPUs and devices, and where each page of its memory is
//! memory.ID      a layer of that memory, which ends with its own name
//! memory.json    the hash of the first, and how every other file that it needs looked
//! ```
//!
//! The large files are never hashed. They are known by their names, lengths and times.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base::text::random_id;
use base::{Digest, versioned};
use serde::{Deserialize, Serialize};

use super::disks::link;
use crate::error::{Cannot, DISKS_STILL_OPEN};
use crate::{Error, ErrorKind, Result};

const MACHINE: &str = "machine.json";
const INDEX: &str = "memory.json";

/// How a file looked. Its inode and its time of change are left out, since a link or a backup moves them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stamped {
    pub name: String,
    len: u64,
    modified: (i64, i64),
}

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct Index {
    sha256: Digest,
    /// The version of the messages that its init speaks.
    protocol: u32,
    layers: Vec<Stamped>,
    /// The files that the guest has cached parts of.
    disks: Vec<Stamped>,
}

/// A saved machine whose files are as they were written.
pub struct SavedMachine {
    pub state: String,
    /// The lowest first.
    pub layers: Vec<Stamped>,
    pub files: Vec<File>,
}

/// Dates a file that will not change again to a whole second in the past. Any write then shows, however
/// soon it comes, and any backup can keep the date exactly.
pub fn seal(path: &Path) -> io::Result<()> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    File::open(path)?.set_modified(UNIX_EPOCH + Duration::from_secs(now.saturating_sub(2) & !1))
}

impl Stamped {
    pub fn of(folder: &Path, name: &str) -> io::Result<Self> {
        let found = folder.join(name).metadata()?;
        Ok(Self { name: name.into(), len: found.len(), modified: (found.mtime(), found.mtime_nsec()) })
    }

    /// How the file now differs, if it does. Only a `strict` look includes its time.
    pub fn fault(&self, folder: &Path, strict: bool) -> Option<String> {
        match Self::of(folder, &self.name) {
            Ok(found) if found.len < self.len => Some("is cut short".into()),
            Ok(found) => (found.len > self.len || strict && found != *self).then(|| "has changed".into()),
            Err(error) => Some(format!("cannot be read: {error}")),
        }
    }

    fn check(&self, folder: &Path) -> Result<()> {
        self.fault(folder, true).map_or(Ok(()), |fault| Err(refusal(folder, &self.name, &fault)))
    }
}

fn refusal(folder: &Path, name: &str, fault: &str) -> Error {
    Error::invalid(
        format!("the saved memory cannot be restored: {} {fault}", folder.join(name).display()),
        DISKS_STILL_OPEN,
    )
}

fn digest(state: &str, layers: &[Stamped]) -> Digest {
    Digest::of(layers.iter().fold(state.to_owned(), |text, layer| text + &layer.name))
}

impl SavedMachine {
    /// Stores a machine in `folder`, which already has the layers `kept` and the `disks`. `save` fills
    /// a new layer and returns the state. Nothing is synced.
    pub fn write<'a>(
        folder: &Path,
        kept: &[Stamped],
        disks: impl IntoIterator<Item = &'a str>,
        save: impl FnOnce(File) -> Result<String>,
    ) -> Result<()> {
        let name = format!("memory.{}", random_id());
        let mut layer = File::create_new(folder.join(&name)).cannot("save the guest's memory")?;
        let state = save(layer.try_clone().cannot("save the guest's memory")?)?;
        let index = || {
            layer.write_all(name.as_bytes())?;
            seal(&folder.join(&name))?;
            fs::write(folder.join(MACHINE), &state)?;
            let layers = [kept, &[Stamped::of(folder, &name)?]].concat();
            let disks = disks.into_iter().map(|name| Stamped::of(folder, name)).collect::<io::Result<_>>()?;
            Ok::<_, io::Error>(Index {
                sha256: digest(&state, &layers),
                protocol: protocol::VERSION,
                layers,
                disks,
            })
        };
        Ok(versioned::write_lightly(&folder.join(INDEX), &{ index }().cannot("save the guest's memory")?)?)
    }

    /// Its disks are to be used from the folder `disks`.
    pub fn open(folder: &Path, disks: &Path) -> Result<Self> {
        let index = Self::index(folder)?;
        if index.protocol != protocol::VERSION {
            let message = "the saved memory cannot be restored: it is from a later release";
            return Err(Error::new(ErrorKind::Unsupported, message, DISKS_STILL_OPEN));
        }
        let state = fs::read_to_string(folder.join(MACHINE)).unwrap_or_default();
        if digest(&state, &index.layers) != index.sha256 {
            return Err(refusal(folder, MACHINE, "does not have the hash that was recorded"));
        }
        index.disks.iter().try_for_each(|disk| disk.check(disks))?;
        let open = |layer: &Stamped| {
            layer.check(folder)?;
            let (file, mut name) = (
                File::open(folder.join(&layer.name)).cannot("open the saved memory")?,
                vec![0; layer.name.len()],
            );
            let read = file.read_exact_at(&mut name, layer.len.saturating_sub(layer.name.len() as u64));
            let is_itself = read.is_ok() && name == layer.name.as_bytes();
            is_itself.then_some(file).ok_or_else(|| refusal(folder, &layer.name, "is another snapshot's"))
        };
        Ok(Self { state, files: index.layers.iter().map(open).collect::<Result<_>>()?, layers: index.layers })
    }

    /// Gives the folder `to` a share in the one at `from`.
    pub fn link(from: &Path, to: &Path) -> Result<()> {
        fs::create_dir(to).cannot(format_args!("create {}", to.display()))?;
        link(Self::index(from)?.layers.iter().map(|layer| &*layer.name).chain([MACHINE, INDEX]), from, to)
    }

    fn index(folder: &Path) -> Result<Index> {
        match versioned::read(&folder.join(INDEX)) {
            Ok(Some(index)) => Ok(index),
            Ok(None) | Err(versioned::Error::Damaged(..)) => {
                Err(refusal(folder, INDEX, "is missing or damaged"))
            }
            Err(error) => Err(error.into()),
        }
    }
}
