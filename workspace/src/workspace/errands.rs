//! The host's end of the jobs that init does itself. A guest that stalls is given up on.

use std::io;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use protocol::errand::{Answer, Cause, Errand, Trouble};
use protocol::frame::{self, Receiver};
use protocol::tree::Rules;
use rootfs::LockedFolder;
use serde::de::DeserializeOwned;

use super::boot::{Boot, Purpose};
use crate::error::Cannot;
use crate::process::{Guest, Patient, Tenure, Verdict};
use crate::spec::VolumeKind;
use crate::state::{Definition, Folder, Journal, Stack, Volume, bundle_name};
use crate::{Error, ErrorKind, Profile, Result, State, Workspace};

/// The longest that a guest may leave a connection idle.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Hard links and sparse files make a copy larger than the disk that it came from.
const INFLATION: u64 = 4;

pub struct Errands<'a>(pub &'a dyn Guest);

impl Errands<'_> {
    /// Starts an errand that moves data. `patience` is for a guest that falls silent.
    pub fn begin(&self, errand: &Errand, patience: Duration) -> Result<Receiver<Patient>> {
        Ok(Receiver::new(Patient::while_flowing(self.send(errand)?, patience)))
    }

    /// Runs an errand that has one answer.
    pub fn ask<T: DeserializeOwned>(&self, errand: &Errand, patience: Duration) -> Result<T> {
        self.answer(&mut Receiver::new(Patient::in_all(self.send(errand)?, Some(patience))))
    }

    fn send(&self, errand: &Errand) -> Result<UnixStream> {
        let socket = self.0.open(protocol::ERRAND_PORT)?;
        let sent = socket.set_write_timeout(Some(PATIENCE)).and_then(|()| frame::send(&socket, errand));
        sent.map(|()| socket).map_err(|error| self.broke(&error))
    }

    pub fn answer<T: DeserializeOwned>(&self, frames: &mut Receiver<Patient>) -> Result<T> {
        frames.message::<Answer<T>>().map_err(|error| self.broke(&error))?.map_err(in_guest)
    }

    pub fn broke(&self, error: &io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::WouldBlock => Error::new(
                ErrorKind::Transient,
                "the guest did not answer in time",
                "Try again, or halt it first.",
            ),
            io::ErrorKind::InvalidData => Error::new(
                ErrorKind::PolicyDenied,
                format!("what the guest sent was refused: {error}"),
                "Ask for less of it.",
            ),
            _ => self.0.explain(error),
        }
    }
}

pub fn in_guest(trouble: Trouble) -> Error {
    explain(trouble, "Free some space in it, or grow its disk with `microagent start --size-mib`.")
        .about("in the guest")
}

pub fn on_host(trouble: Trouble) -> Error {
    explain(trouble, "Free some disk space.")
}

fn explain(trouble: Trouble, when_full: &str) -> Error {
    let (kind, remedy) = match trouble.cause {
        Cause::NotFound => (ErrorKind::NotFound, "Check the path."),
        Cause::Full => (ErrorKind::ResourceExhausted, when_full),
        Cause::Denied => {
            (ErrorKind::PolicyDenied, "Check its permissions, and that it is not on a read-only disk.")
        }
        Cause::Other => (ErrorKind::Permanent, "Check the path, and what is already there."),
    };
    Error::new(kind, trouble.text, remedy)
}

impl crate::Host {
    /// The most bytes that are taken from a guest in one copy: a few times what it could hold.
    pub(crate) fn copy_limit(&self, folder: &Folder, definition: &Definition) -> u64 {
        let volumes = definition
            .volumes
            .iter()
            .enumerate()
            .flat_map(|(index, volume)| [folder.bundle(index), volume.source.clone()]);
        let root = folder.disks(definition).map_or(folder.disk(), |disks| folder.path().join(disks[0].top()));
        let disks = [self.base_path(definition), root].into_iter().chain(volumes);
        let held = disks.filter_map(|path| path.metadata().ok()).map(|disk| disk.len()).sum::<u64>();
        INFLATION * (held + (u64::from(definition.resources.memory_mib) << 20))
    }

    /// A caller who could leave a symlink on the host could swap it in after a path has been checked.
    pub(crate) fn copy_rules(&self, folder: &Folder, definition: &Definition) -> Rules {
        Rules::on_host(self.copy_limit(folder, definition)).skipping_links(folder.is_served())
    }

    /// A scratch folder that has the workspace's disks under layers of its own.
    fn shield(&self, folder: &Folder, definition: &Definition) -> Result<LockedFolder> {
        let scratch = self.private_scratch()?;
        let home = Folder::at(scratch.path());
        home.adopt_disks(&folder.disks(definition)?, folder.path())?;
        let mut disks = home.disks(definition)?;
        let is_written =
            |volume: &Volume| volume.kind == VolumeKind::Disk && !volume.read_only && volume.source.exists();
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
        // A disk too full to record a supervisor's death must not keep files from being rescued.
        let opened = owner.as_ref().and_then(|_| Journal::open(folder).ok());
        let record = opened.map_or_else(|| folder.record(), |journal| Ok(journal.record))?;
        let definition = &folder.definition()?;
        writes.then(|| record.check_not_resuming(verb, &self.name)).transpose()?;
        let (kernel, _) = self.host.verified_kernel(folder, definition, &record)?;
        // The root filesystem is not checked, so that files can be rescued from over a damaged one.
        let path = self.host.base_path(definition);
        let base = std::fs::File::open(&path).cannot(format_args!("open {}", path.display()))?;
        let (selected, resources) = (self.host.select_backend()?, Profile::Tiny.resources());

        // Even a mount writes to a disk.
        let shield =
            (is_frozen || record.resumes).then(|| self.host.shield(folder, definition)).transpose()?;
        let lock = shield.as_ref().map(LockedFolder::share).or(owner.as_ref().map(std::fs::File::try_clone));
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
