//! Rolls a workspace back to one of its own snapshots.

use std::path::PathBuf;

use super::maintenance::MaintenanceDisks;
use crate::Result;
use crate::state::{Definition, Manifest, Record, WorkspaceDir, share_baselines};
use crate::vm::open_idle_disk;

/// A snapshot that has been checked, and not yet rolled back to.
pub struct Rollback {
    tag: String,
    path: PathBuf,
    manifest: Manifest,
}

impl Rollback {
    /// `text` is the snapshot's tag, as `TAG` or `NAME:TAG`.
    pub fn find(folder: &WorkspaceDir, text: &str, allows_changed_files: bool) -> Result<Self> {
        let tag = text.strip_prefix(&format!("{}:", folder.name())).unwrap_or(text);
        let path = folder.snapshot(tag)?;
        let manifest = Manifest::read(&path, folder)?;
        if !allows_changed_files {
            manifest.check_unchanged(&path)?;
        }
        Ok(Self { tag: tag.into(), path, manifest })
    }

    /// The folder of its saved memory, if it has any.
    pub fn memory(&self) -> Option<PathBuf> {
        self.manifest.has_memory.then(|| self.path.clone())
    }

    pub fn disks(&self) -> MaintenanceDisks<'_> {
        MaintenanceDisks::Snapshot(&self.manifest.disks, &self.path)
    }

    pub fn disk_mib(&self) -> u32 {
        self.manifest.resources.disk_mib
    }

    /// Replaces the disks, and resets `record` to what it was at the snapshot. Returns the tag.
    pub fn apply(
        self,
        folder: &WorkspaceDir,
        definition: &Definition,
        record: &mut Record,
    ) -> Result<String> {
        let Manifest { resources, formatted_mib, kernel_sha256, init_sha256, holds_secrets, .. } =
            self.manifest;

        // Wait until no machine is writing to the root disk.
        let top_layer = folder.path().join(folder.disks().list(definition)?[0].top());
        drop(open_idle_disk(&top_layer));

        folder.begin_rollback(definition, record)?;
        *record =
            Record { resources, formatted_mib, kernel_sha256, init_sha256, holds_secrets, ..record.clone() };
        share_baselines(definition, &self.path, folder.path())?;
        folder.disks().adopt(&self.manifest.disks, &self.path)?;
        Ok(self.tag)
    }
}
