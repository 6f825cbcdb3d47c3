//! A snapshot's folder: `snapshot.json`, its share in the frozen [disks](super::disks), and any saved
//! [memory](super::memory). It is built under `runs/`, and moved into its workspace's once it is whole.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rootfs::{Digest, versioned};
use serde::{Deserialize, Serialize};

use super::{Folder, Record, Stack};
use crate::output::timestamp;
use crate::{Error, ErrorKind, Resources, Result};

const MANIFEST: &str = "snapshot.json";

/// This is a stored format. A new field needs a default that keeps older snapshots as they were.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub created_at: String,
    /// It fits only a workspace with the same settings.
    pub definition_sha256: Digest,
    pub resources: Resources,
    pub formatted_mib: u32,
    pub kernel_sha256: Option<Digest>,
    pub init_sha256: Digest,
    pub disks: Vec<Stack>,
    pub has_memory: bool,
}

impl Manifest {
    /// Completes the snapshot in `into`, of the workspace in `folder`.
    pub fn write(
        into: &Path,
        folder: &Folder,
        record: &Record,
        disks: &[Stack],
        has_memory: bool,
    ) -> Result<()> {
        let Record { resources, formatted_mib, kernel_sha256, init_sha256, .. } = *record;
        let (created_at, definition_sha256) = (timestamp(SystemTime::now()), folder.definition_sha256()?);
        let disks = disks.to_vec();
        let manifest = Self {
            created_at,
            definition_sha256,
            resources,
            formatted_mib,
            kernel_sha256,
            init_sha256,
            disks,
            has_memory,
        };
        Ok(versioned::write_lightly(&into.join(MANIFEST), &manifest)?)
    }

    /// The snapshot at `path`, which must be of the workspace in `folder`.
    pub fn read(path: &Path, folder: &Folder) -> Result<Self> {
        let (tag, name) = (path.file_name().unwrap_or_default().display(), folder.name());
        let unusable = |fault: &str| {
            let remedy =
                format!("Restore its folder, or run `microagent snapshot delete {name} --tag {tag}`.");
            Err(Error::invalid(format!("the snapshot {name}:{tag} {fault}"), remedy))
        };
        let is_within = |file: &str| !file.contains('/') && path.join(file).is_file();
        match versioned::read::<Self>(&path.join(MANIFEST)) {
            Ok(None) if !path.exists() => {
                let remedy = format!("`microagent snapshot list {name}` shows the tags.");
                Err(Error::new(ErrorKind::NotFound, format!("{name} has no snapshot tagged {tag}"), remedy))
            }
            Ok(None) | Err(rootfs::Error::DamagedState(..)) => {
                unusable(&format!("has a missing or damaged {MANIFEST}"))
            }
            Ok(Some(found)) if found.definition_sha256 != folder.definition_sha256()? => {
                unusable("is another workspace's")
            }
            Ok(Some(found))
                if found.disks.is_empty() || !found.disks.iter().flat_map(Stack::names).all(is_within) =>
            {
                unusable("has lost a file of its disks")
            }
            Ok(Some(found)) => Ok(found),
            Err(error) => Err(error.into()),
        }
    }
}

impl Folder {
    /// Each folder in this is a snapshot, named by its tag.
    pub fn snapshots(&self) -> PathBuf {
        self.path().join("snapshots")
    }

    /// The saved memory that its guest is running from, or that its first start will go on from.
    pub fn origin(&self) -> PathBuf {
        self.path().join("origin")
    }
}
