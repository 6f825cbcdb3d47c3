//! The VM that reads and writes the disks of a workspace that is not running.

use std::fs::File;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use base::ScratchFolder;

use super::boot::{Boot, Purpose};
use super::context::Context;
use crate::config::{Profile, StoredVolume};
use crate::error::Cannot;
use crate::guest::Guest;
use crate::state::{Definition, DiskStack, Journal, State, WorkspaceDir, bundle_name};
use crate::sync::{find_unsynced, has_writable_folder, refuse_if_unsynced};
use crate::vm::{Handover, StopRequest};
use crate::{Error, ErrorKind, Result};

/// The disks that a maintenance VM boots.
#[derive(Clone, Copy)]
pub enum MaintenanceDisks<'a> {
    /// The workspace's disks, for the holder of this lock on it.
    Owned(&'a File),
    /// The workspace's disks, under temporary layers that take the writes.
    Overlaid,
    /// The disks of the snapshot in this folder, under temporary layers that take the writes.
    Snapshot(&'a [DiskStack], &'a Path),
}

impl Context {
    /// A scratch folder that has the `frozen` disks of the folder `source` under layers of its own.
    fn temporary_overlay(
        &self,
        frozen: &[DiskStack],
        source: &Path,
        definition: &Definition,
    ) -> Result<ScratchFolder> {
        let scratch = self.state.private_scratch()?;
        let home = WorkspaceDir::at(scratch.path());
        home.disks().adopt(frozen, source)?;

        let mut disks = home.disks().list(definition)?;
        let is_written = |volume: &StoredVolume| volume.is_writable_disk() && volume.source.exists();
        for (index, volume) in definition.volumes.iter().enumerate().filter(|(_, volume)| is_written(volume))
        {
            let stack = DiskStack { base: bundle_name(index), read_only: false, layers: Vec::new() };
            let covered =
                symlink(&volume.source, home.bundle(index)).and_then(|()| stack.covered(home.path(), 0));
            disks.push(covered.cannot("add a layer to a disk")?);
        }
        home.disks().write(&disks)?;
        Ok(scratch)
    }

    /// Boots `disks` for `work` alone. None of the workspace's own commands starts, and its state does not change.
    pub fn maintain<T>(
        &self,
        folder: &WorkspaceDir,
        disks: MaintenanceDisks<'_>,
        (verb, writes): (&str, bool),
        work: impl FnOnce(Arc<dyn Guest>, &WorkspaceDir, &Definition) -> Result<T>,
    ) -> Result<T> {
        log::debug!("{} is not running, so a maintenance VM boots for `{verb}`", folder.name());

        let owner = if let MaintenanceDisks::Owned(owner) = disks { Some(owner) } else { None };
        // A disk too full to record a supervisor's death must not keep files from being rescued.
        let journal = owner.and_then(|_| Journal::open(folder).ok());
        let record = match journal {
            Some(journal) => journal.record,
            None => folder.record()?,
        };
        if record.is_rolling_back {
            let message =
                format!("the disks of {} could not be put back after a failed rollback", folder.name());
            return Err(Error::new(
                ErrorKind::ResourceExhausted,
                message,
                "Free some disk space, and try again.",
            ));
        }

        let definition = &folder.definition()?;
        if writes {
            record.check_not_resuming(verb, folder.name())?;
        }
        let (kernel, kernel_sha256) = self.verified_kernel(folder, definition, &record)?;
        // The root filesystem is not checked, so that files can be rescued from over a damaged one.
        let path = self.base_path(definition);
        let base = File::open(&path).cannot(format_args!("open {}", path.display()))?;
        let selected = self.select_backend()?;
        let resources = Profile::Tiny.resources();

        // Even a mount writes to a disk.
        let overlay = match disks {
            MaintenanceDisks::Owned(_) if !record.resumes => None,
            MaintenanceDisks::Snapshot(frozen, source) => {
                Some(self.temporary_overlay(frozen, source, definition)?)
            }
            _ => {
                Some(self.temporary_overlay(&folder.disks().list(definition)?, folder.path(), definition)?)
            }
        };
        let lock = overlay.as_ref().map(ScratchFolder::share).or(owner.map(File::try_clone));
        let home = &overlay.as_ref().map_or(folder.clone(), |overlay| WorkspaceDir::at(overlay.path()));
        let boot = Boot {
            folder: home.clone(),
            definition: definition.clone(),
            record,
            selected,
            kernel,
            kernel_sha256: Some(kernel_sha256),
            base,
            resources,
            memory: None,
            inherited: Handover::default(),
            is_cold: false,
            has_blank_disk: false,
        };

        let lock = || lock.unwrap_or(Err(io::ErrorKind::NotFound.into())).cannot("share a lock");
        let vm = boot.launch(self, lock, Purpose::Maintenance)?.supervisor;
        let value = work(vm.clone(), folder, definition)?;
        vm.finish(StopRequest::at_once(State::Stopped, "its work is done"))?;
        Ok(value)
    }

    /// Fails if the workspace holds work that is not on the host. The caller owns it, so the answer stays true.
    /// Work that is also on the `replacement` disks does not count.
    pub fn check_no_unsynced_work(
        &self,
        folder: &WorkspaceDir,
        owner: &File,
        replacement: Option<MaintenanceDisks<'_>>,
    ) -> Result<()> {
        if !has_writable_folder(folder)? {
            return Ok(());
        }
        let find_on = |disks| self.maintain(folder, disks, ("diff", false), find_unsynced);
        let found = find_on(MaintenanceDisks::Owned(owner)).and_then(|found| match replacement {
            Some(disks) if !found.is_empty() => Ok(found.without(find_on(disks)?)),
            _ => Ok(found),
        });
        refuse_if_unsynced(folder.name(), found)
    }
}
