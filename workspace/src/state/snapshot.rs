//! A snapshot's folder: `snapshot.json`, its share in the frozen [disks](super::disks), and any saved
//! [memory](super::memory). It is built under `runs/`, and moved into its workspace's once it is whole.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use base::text::timestamp;
use base::{Digest, versioned};
use serde::{Deserialize, Serialize};

use super::baselines::share_baselines;
use super::{DiskStack, Record, Stamped, WorkspaceDir};
use crate::config::{Resources, checked_name};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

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
    pub disks: Vec<DiskStack>,
    /// How the files of those looked.
    files: Vec<Stamped>,
    pub has_memory: bool,
    /// Whether secrets were ever delivered into that.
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
        let (created_at, definition_sha256) = (timestamp(SystemTime::now()), folder.definition_sha256()?);
        let files = disks.iter().flat_map(DiskStack::names).map(|name| Stamped::of(into, name));
        let (files, disks) =
            (files.collect::<Result<_, _>>().cannot("read the snapshot's disks")?, disks.to_vec());
        let definition = folder.definition()?;
        share_baselines(&definition, folder.path(), into)?;
        let holds_secrets =
            has_memory && (record.holds_secrets || definition.connectivity.delivers_secrets());
        let manifest = Self {
            created_at,
            definition_sha256,
            resources,
            formatted_mib,
            kernel_sha256,
            init_sha256,
            disks,
            files,
            has_memory,
            holds_secrets,
        };
        Ok(versioned::write_lightly(&into.join(MANIFEST), &manifest)?)
    }

    /// The snapshot at `path`, which must be of the workspace in `folder`.
    pub fn read(path: &Path, folder: &WorkspaceDir) -> Result<Self> {
        let (tag, name) = (path.file_name().unwrap_or_default().display(), folder.name());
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
            Ok(Some(found)) if !found.is_coherent() => unusable(&format!("has a damaged {MANIFEST}")),
            Ok(Some(found)) => {
                let fault = found.files.iter().find_map(|file| Some((&file.name, file.fault(path, false)?)));
                fault
                    .map(|(file, fault)| unusable(&format!("has a disk {file} that {fault}")))
                    .unwrap_or(Ok(found))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// A backup that drops times looks like a change, so a caller can choose not to ask this.
    pub fn check_unchanged(&self, path: &Path) -> Result<()> {
        self.files.iter().find(|file| file.fault(path, true).is_some()).map_or(Ok(()), |file| {
            let message = format!("the snapshot's disk {} has changed", path.join(&file.name).display());
            Err(Error::invalid(message, "If only its time has, as after a copy, add --cold to boot from it."))
        })
    }

    fn is_coherent(&self) -> bool {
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

    /// The saved memory that its guest is running from, or that its first start will go on from.
    pub fn origin(&self) -> PathBuf {
        self.path().join("origin")
    }
}
