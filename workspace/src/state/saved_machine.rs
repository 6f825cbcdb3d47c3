//! A saved machine, as files in a folder.
//!
//! ```text
//! machine.json   its vCPUs and devices, and where each page of its memory is
//! memory.ID      a layer of that memory, which ends with its own name
//! memory.json    the hash of machine.json, and the length and mtime of every other file that it needs
//! ```
//!
//! The large files are never hashed. They are checked by name, length and mtime.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base::text::random_id;
use base::{Digest, versioned};
use serde::{Deserialize, Serialize};

use super::disks::link;
use crate::error::{COLD_BOOT_REMEDY, Cannot};
use crate::{Error, ErrorKind, Result};

const MACHINE: &str = "machine.json";
const INDEX: &str = "memory.json";

/// A file's name, length and mtime. Its inode and ctime are left out, since a link or a backup changes them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileIdentity {
    pub name: String,
    len: u64,
    modified: (i64, i64),
}

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct Index {
    sha256: Digest,
    /// The protocol version of the saved guest's init.
    protocol: u32,
    layers: Vec<FileIdentity>,
    /// The files that the guest has cached parts of.
    disks: Vec<FileIdentity>,
}

/// A saved machine whose files have been checked to be unchanged.
pub struct SavedMachine {
    pub state: String,
    /// The lowest first.
    pub layers: Vec<FileIdentity>,
    pub files: Vec<File>,
}

/// Sets the mtime of a file that will not change again to an even second in the past. Any write then changes
/// the mtime, however soon it comes, and any backup can preserve it exactly.
pub fn seal(path: &Path) -> io::Result<()> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    File::open(path)?.set_modified(UNIX_EPOCH + Duration::from_secs(now.saturating_sub(2) & !1))
}

impl FileIdentity {
    pub fn of(folder: &Path, name: &str) -> io::Result<Self> {
        let found = folder.join(name).metadata()?;
        Ok(Self { name: name.into(), len: found.len(), modified: (found.mtime(), found.mtime_nsec()) })
    }

    /// Describes how the file has changed, if it has. The mtime is compared only if `strict`.
    pub fn fault(&self, folder: &Path, strict: bool) -> Option<String> {
        match Self::of(folder, &self.name) {
            Ok(found) if found.len < self.len => Some("is cut short".into()),
            Ok(found) if found.len > self.len || (strict && found != *self) => Some("has changed".into()),
            Ok(_) => None,
            Err(error) => Some(format!("cannot be read: {error}")),
        }
    }

    fn check(&self, folder: &Path) -> Result<()> {
        match self.fault(folder, true) {
            Some(fault) => Err(cannot_restore(folder, &self.name, &fault)),
            None => Ok(()),
        }
    }
}

fn cannot_restore(folder: &Path, name: &str, fault: &str) -> Error {
    Error::invalid(
        format!("the saved memory cannot be restored: {} {fault}", folder.join(name).display()),
        COLD_BOOT_REMEDY,
    )
}

fn digest(state: &str, layers: &[FileIdentity]) -> Digest {
    Digest::of(layers.iter().fold(state.to_owned(), |text, layer| text + &layer.name))
}

/// The file that takes a machine's memory as it is saved.
pub struct NewMemory {
    name: String,
    file: File,
}

impl NewMemory {
    pub fn create(folder: &Path) -> Result<Self> {
        let name = Self::new_name();
        Ok(Self { file: File::create_new(folder.join(&name)).cannot("save the guest's memory")?, name })
    }

    fn new_name() -> String {
        format!("memory.{}", random_id())
    }

    /// Ends it with its own name, and seals it.
    fn finish(mut self, folder: &Path) -> io::Result<FileIdentity> {
        self.file.write_all(self.name.as_bytes())?;
        seal(&folder.join(&self.name))?;
        FileIdentity::of(folder, &self.name)
    }

    /// A descriptor for the machine to write to.
    pub fn share(&self) -> Result<File> {
        self.file.try_clone().cannot("save the guest's memory")
    }
}

impl SavedMachine {
    /// Stores a machine in `folder`, which already has the layers `kept` and the filled layer `top`. The `disks` are in
    /// `disks_folder`. Nothing is synced.
    pub fn write<'a>(
        folder: &Path,
        kept: &[FileIdentity],
        top: NewMemory,
        disks: impl IntoIterator<Item = &'a str>,
        disks_folder: &Path,
        state: &str,
    ) -> Result<()> {
        let layers = [kept, &[top.finish(folder).cannot("save the guest's memory")?]].concat();
        Self::write_index(folder, layers, disks, disks_folder, state, protocol::VERSION)
    }

    /// Stores a machine from elsewhere in `folder`, which has its `disks`. Its `layers` are moved in.
    pub fn assemble<'a>(
        folder: &Path,
        layers: &[PathBuf],
        disks: impl IntoIterator<Item = &'a str>,
        state: &str,
        protocol: u32,
    ) -> Result<()> {
        let move_in = |path: &PathBuf| {
            let name = NewMemory::new_name();
            fs::rename(path, folder.join(&name))?;
            NewMemory { file: File::options().append(true).open(folder.join(&name))?, name }.finish(folder)
        };
        let layers =
            layers.iter().map(move_in).collect::<io::Result<_>>().cannot("store the guest's memory")?;
        Self::write_index(folder, layers, disks, folder, state, protocol)
    }

    fn write_index<'a>(
        folder: &Path,
        layers: Vec<FileIdentity>,
        disks: impl IntoIterator<Item = &'a str>,
        disks_folder: &Path,
        state: &str,
        protocol: u32,
    ) -> Result<()> {
        let disks =
            disks.into_iter().map(|name| FileIdentity::of(disks_folder, name)).collect::<io::Result<_>>();
        let disks = fs::write(folder.join(MACHINE), state).and(disks).cannot("save the guest's memory")?;
        let index = Index { sha256: digest(state, &layers), protocol, layers, disks };
        Ok(versioned::write_lightly(&folder.join(INDEX), &index)?)
    }

    /// Checks and opens the machine saved in `folder`. Its disk files are checked in the folder `disks`.
    pub fn open(folder: &Path, disks: &Path) -> Result<Self> {
        let index = Self::index(folder)?;
        if index.protocol != protocol::VERSION {
            let message = "the saved memory cannot be restored: its init speaks another protocol";
            return Err(Error::new(ErrorKind::Unsupported, message, COLD_BOOT_REMEDY));
        }

        let state = fs::read_to_string(folder.join(MACHINE)).unwrap_or_default();
        if digest(&state, &index.layers) != index.sha256 {
            return Err(cannot_restore(folder, MACHINE, "does not have the hash that was recorded"));
        }
        for disk in &index.disks {
            disk.check(disks)?;
        }

        let mut files = Vec::new();
        for layer in &index.layers {
            layer.check(folder)?;
            let file = File::open(folder.join(&layer.name)).cannot("open the saved memory")?;

            // A layer ends with its own name.
            let mut trailer = vec![0; layer.name.len()];
            let read = file.read_exact_at(&mut trailer, layer.len.saturating_sub(layer.name.len() as u64));
            if read.is_err() || trailer != layer.name.as_bytes() {
                return Err(cannot_restore(folder, &layer.name, "is another snapshot's"));
            }
            files.push(file);
        }
        Ok(Self { state, files, layers: index.layers })
    }

    /// Creates the folder `to`, with hard links to the files of the machine saved in `from`.
    pub fn link(from: &Path, to: &Path) -> Result<()> {
        fs::create_dir(to).cannot(format_args!("create {}", to.display()))?;
        let index = Self::index(from)?;
        let layers = index.layers.iter().map(|layer| &*layer.name);
        link(layers.chain([MACHINE, INDEX]), from, to)
    }

    fn index(folder: &Path) -> Result<Index> {
        match versioned::read(&folder.join(INDEX)) {
            Ok(Some(index)) => Ok(index),
            Ok(None) | Err(versioned::Error::Damaged(..)) => {
                Err(cannot_restore(folder, INDEX, "is missing or damaged"))
            }
            Err(error) => Err(error.into()),
        }
    }
}
