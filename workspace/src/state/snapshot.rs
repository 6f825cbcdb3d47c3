//! A snapshot's folder: `snapshot.json`, hard links to the frozen [disks](super::disks), and any saved
//! [memory](super::saved_machine). It is built under `runs/`, and moved into its workspace's once it is whole.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use base::text::timestamp;
use base::{Digest, versioned};
use serde::{Deserialize, Serialize};

use super::{DiskStack, FileIdentity, Record, WorkspaceDir};
use crate::config::{Resources, checked_name};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const MANIFEST: &str = "snapshot.json";

/// This is a stored format. A new field needs a default that keeps older snapshots as they were.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub created_at: String,
    /// The hash of `workspace.json`. The snapshot fits only a workspace with the same definition.
    pub definition_sha256: Digest,
    pub resources: Resources,
    pub formatted_mib: u32,
    pub kernel_sha256: Option<Digest>,
    pub init_sha256: Digest,
    pub disks: Vec<DiskStack>,
    /// The length and mtime of each file in `disks`.
    files: Vec<FileIdentity>,
    pub has_memory: bool,
    /// Whether secrets were ever delivered into the saved memory.
    pub holds_secrets: bool,
}

impl Manifest {
    /// Completes the snapshot in `into`, of the workspace in `folder`.
    pub fn write(
        into: &Path,
        folder: &WorkspaceDir,
        record: &Record,
        disks: &[DiskStack],
        has_memory: bool,
    ) -> Result<()> {
        let Record { resources, formatted_mib, kernel_sha256, init_sha256, .. } = *record;
        let created_at = timestamp(SystemTime::now());
        let definition_sha256 = folder.definition_sha256()?;
        let files = disks.iter().flat_map(DiskStack::names).map(|name| FileIdentity::of(into, name));
        let files = files.collect::<Result<_, _>>().cannot("read the snapshot's disks")?;

        let holds_secrets = has_memory && record.memory_holds_secrets(&folder.definition()?);

        let manifest = Self {
            created_at,
            definition_sha256,
            resources,
            formatted_mib,
            kernel_sha256,
            init_sha256,
            disks: disks.to_vec(),
            files,
            has_memory,
            holds_secrets,
        };
        Ok(versioned::write_lightly(&into.join(MANIFEST), &manifest)?)
    }

    /// The snapshot at `path`, which must be of the workspace in `folder`.
    pub fn read(path: &Path, folder: &WorkspaceDir) -> Result<Self> {
        let tag = path.file_name().unwrap_or_default().display();
        let name = folder.name();
        let unusable = |fault: &str| {
            let remedy =
                format!("Restore its folder, or run `microagent snapshot delete {name} --tag {tag}`.");
            Err(Error::invalid(format!("the snapshot {name}:{tag} {fault}"), remedy))
        };
        match versioned::read::<Self>(&path.join(MANIFEST)) {
            Ok(None) if !path.exists() => {
                let remedy = format!("`microagent snapshot list {name}` shows the tags.");
                Err(Error::new(ErrorKind::NotFound, format!("{name} has no snapshot tagged {tag}"), remedy))
            }
            Ok(None) | Err(versioned::Error::Damaged(..)) => {
                unusable(&format!("has a missing or damaged {MANIFEST}"))
            }
            Ok(Some(found)) if found.definition_sha256 != folder.definition_sha256()? => {
                unusable("is another workspace's")
            }
            Ok(Some(found)) if !found.is_consistent() => unusable(&format!("has a damaged {MANIFEST}")),
            Ok(Some(found)) => {
                for file in &found.files {
                    if let Some(fault) = file.fault(path, false) {
                        return unusable(&format!("has a disk {} that {fault}", file.name));
                    }
                }
                Ok(found)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Makes the snapshot at `path` fit `child`, which was drafted from it, instead of `parent`.
    pub fn reassign(path: &Path, parent: &WorkspaceDir, child: &WorkspaceDir) -> Result<()> {
        let manifest = Self { definition_sha256: child.definition_sha256()?, ..Self::read(path, parent)? };
        Ok(versioned::write_lightly(&path.join(MANIFEST), &manifest)?)
    }

    /// Checks the length and mtime of each disk file. A backup that drops mtimes fails this, so it is optional.
    pub fn check_unchanged(&self, path: &Path) -> Result<()> {
        if let Some(file) = self.files.iter().find(|file| file.fault(path, true).is_some()) {
            let message = format!("the snapshot's disk {} has changed", path.join(&file.name).display());
            return Err(Error::invalid(
                message,
                "If only its modification time has changed, as after a copy, add --cold to boot from it.",
            ));
        }
        Ok(())
    }

    fn is_consistent(&self) -> bool {
        let names = || self.files.iter().map(|file| &*file.name);
        !self.disks.is_empty()
            && names().eq(self.disks.iter().flat_map(DiskStack::names))
            && names().all(|name| !name.contains('/'))
    }
}

impl WorkspaceDir {
    pub fn snapshot(&self, tag: &str) -> Result<PathBuf> {
        Ok(self.snapshots().join(checked_name("the tag", tag)?))
    }

    /// Each folder in this is a snapshot, named by its tag.
    pub fn snapshots(&self) -> PathBuf {
        self.path().join("snapshots")
    }

    /// The folder of the saved memory that its guest was restored from, or that its next start will restore.
    pub fn origin(&self) -> PathBuf {
        self.path().join("origin")
    }
}
