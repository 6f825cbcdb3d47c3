//! The VM that reads and writes the disks of a workspace that is not running.

use std::fs::File;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use base::LockedFolder;

use super::boot::{Boot, Purpose};
use crate::error::Cannot;
use crate::process::{Guest, Tenure, Verdict};
use crate::state::{Definition, Folder, Journal, Stack, Volume, bundle_name};
use crate::{Error, ErrorKind, Profile, Result, State, Workspace};

/// The disks that a maintenance VM boots.
#[derive(Clone, Copy)]
pub enum Disks<'a> {
    /// The workspace's, for the holder of this lock on it.
    Owned(&'a File),
    /// The workspace's, through layers that are thrown away.
    Shielded,
    /// Those of the snapshot in this folder, in the same way.
    Snapshot(&'a [Stack], &'a Path),
}

impl crate::Host {
    /// A scratch folder that has the `frozen` disks of the folder `source` under layers of its own.
    fn shield(&self, frozen: &[Stack], source: &Path, definition: &Definition) -> Result<LockedFolder> {
        let scratch = self.private_scratch()?;
        let home = Folder::at(scratch.path());
        home.adopt_disks(frozen, source)?;
        let mut disks = home.disks(definition)?;
        let is_written = |volume: &Volume| volume.is_written_disk() && volume.source.exists();
        for (index, volume) in definition.volumes.iter().enumerate().filter(|(_, volume)| is_written(volume))
        {
            let stack = Stack { base: bundle_name(index), read_only: false, layers: Vec::new() };
            let covered =
                symlink(&volume.source, home.bundle(index)).and_then(|()| stack.covered(home.path(), 0));
            disks.push(covered.cannot("add a layer to a disk")?);
        }
        home.write_disks(&disks).map(|()| scratch)
    }
}

impl Workspace {
    /// Does `work` in the guest if it is running, and otherwise in a maintenance VM.
    pub(super) fn with_guest<T>(
        &self,
        (verb, writes): (&'static str, bool),
        work: impl FnOnce(Arc<dyn Guest>, &Folder, &Definition) -> Result<T>,
    ) -> Result<T> {
        let remote = self.remote(verb)?;
        match remote.folder.observe()?.0.state() {
            State::Running => work(remote.clone(), &remote.folder, &remote.folder.definition()?),
            _ => self.with_maintenance_vm((verb, writes), work),
        }
    }

    /// Boots the workspace's disks for `work` alone, since the host never reads what a guest wrote.
    /// None of its own commands starts, and its state does not change.
    pub(super) fn with_maintenance_vm<T>(
        &self,
        (verb, writes): (&str, bool),
        work: impl FnOnce(Arc<dyn Guest>, &Folder, &Definition) -> Result<T>,
    ) -> Result<T> {
        let folder = &self.folder()?;
        let is_frozen = !writes && folder.is_quarantined();
        let owner = (!is_frozen)
            .then(|| folder.check_not_quarantined(verb).and_then(|()| folder.own(verb)))
            .transpose()?;
        self.maintain(folder, owner.as_ref().map_or(Disks::Shielded, Disks::Owned), (verb, writes), work)
    }

    /// The same, on the disks that the caller has chosen.
    pub(super) fn maintain<T>(
        &self,
        folder: &Folder,
        disks: Disks<'_>,
        (verb, writes): (&str, bool),
        work: impl FnOnce(Arc<dyn Guest>, &Folder, &Definition) -> Result<T>,
    ) -> Result<T> {
        let owner = if let Disks::Owned(owner) = disks { Some(owner) } else { None };
        // A disk too full to record a supervisor's death must not keep files from being rescued.
        let opened = owner.and_then(|_| Journal::open(folder).ok());
        let record = opened.map_or_else(|| folder.record(), |journal| Ok(journal.record))?;
        if record.is_rolling_back {
            let message = format!("the disks of {} could not be put back after a failed rollback", self.name);
            return Err(Error::new(
                ErrorKind::ResourceExhausted,
                message,
                "Free some disk space, and try again.",
            ));
        }
        let definition = &folder.definition()?;
        writes.then(|| record.check_not_resuming(verb, &self.name)).transpose()?;
        let (kernel, _) = self.host.verified_kernel(folder, definition, &record)?;
        // The root filesystem is not checked, so that files can be rescued from over a damaged one.
        let path = self.host.base_path(definition);
        let base = File::open(&path).cannot(format_args!("open {}", path.display()))?;
        let (selected, resources) = (self.host.select_backend()?, Profile::Tiny.resources());

        // Even a mount writes to a disk.
        let shield = match disks {
            Disks::Owned(_) if !record.resumes => None,
            Disks::Snapshot(frozen, source) => Some(self.host.shield(frozen, source, definition)?),
            _ => Some(self.host.shield(&folder.disks(definition)?, folder.path(), definition)?),
        };
        let lock = shield.as_ref().map(LockedFolder::share).or(owner.map(File::try_clone));
        let home = &shield.as_ref().map_or(folder.clone(), |shield| Folder::at(shield.path()));
        let (purpose, resumption) = (Purpose::Maintenance, Default::default());
        let boot = Boot {
            folder: home,
            definition,
            selected,
            kernel,
            base,
            resources,
            purpose,
            is_cold: false,
            resumption,
        };
        let lock = || lock.unwrap_or(Err(io::ErrorKind::NotFound.into())).cannot("share a lock");
        let (vm, _) = boot.launch(&self.host, lock, Tenure::Attached, None)?;
        let value = work(vm.clone(), folder, definition)?;
        vm.finish(Verdict::at_once(State::Stopped, "its work is done")).map(|()| value)
    }
}
