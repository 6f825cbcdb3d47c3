//! Starting a workspace that exists.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::boot::{Boot, Purpose};
use super::rollback::Rollback;
use crate::error::Cannot;
use crate::process::{BootTimes, Opening, SecretValues, Supervisor, Tenure, init_sha256};
use crate::setters::setters;
use crate::spec::resize;
#[cfg(feature = "clap")]
use crate::spec::units;
use crate::state::{Definition, Folder, Journal, Record};
use crate::{Error, ErrorKind, Profile, Resources, Result, Status, Workspace};

/// Changes for one start. The default is none.
#[derive(Debug, Clone, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Start {
    /// Take this preset's memory and vCPUs, for this boot
    #[cfg_attr(feature = "clap", arg(long))]
    profile: Option<Profile>,

    /// Memory for this boot, as 512 (MiB), 512M or 2g
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "SIZE", value_parser = units::parse_mib))]
    memory: Option<u32>,

    /// The number of vCPUs for this boot
    #[cfg_attr(feature = "clap", arg(long, value_name = "COUNT", value_parser = units::parse_cpus))]
    cpus: Option<u32>,

    /// Grow the writable disk to this size, and each copied folder's by as much, for good
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = units::parse_mib))]
    size_mib: Option<u32>,

    /// Halt it after this long; 0 is never [default: the workspace's]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", value_parser = units::parse_duration))]
    ttl: Option<Duration>,

    /// Go back to this snapshot, in place of what its disks hold now
    #[cfg_attr(feature = "clap", arg(long, value_name = "TAG"))]
    from_snapshot: Option<String>,

    /// Boot the kernel afresh, and restore no saved memory
    #[cfg_attr(feature = "clap", arg(long))]
    cold: bool,

    /// Go back to the snapshot even if that discards unsynced changes or unfetched commits
    #[cfg_attr(feature = "clap", arg(long))]
    force: bool,

    /// Boot without the workspace's own command, so as to repair it
    #[cfg_attr(feature = "clap", arg(long))]
    no_command: bool,
}

/// What a guest takes over from another.
#[derive(Default)]
pub struct Resumption {
    /// The folder of the saved memory that it goes on from.
    pub memory: Option<PathBuf>,
    pub secrets: SecretValues,
}

impl Start {
    setters! {
        /// Takes this preset's memory and vCPUs, for this boot.
        profile => profile: Profile;
        /// The guest's memory, for this boot.
        memory_mib => memory: u32;
        /// The number of vCPUs, for this boot.
        cpus => cpus: u32;
        /// Grows the writable disk to this size, for good.
        disk_mib => size_mib: u32;
        /// Halts it after this long. Zero is never.
        ttl => ttl: Duration;
        /// Goes back to the snapshot with this tag, in place of what its disks hold now.
        snapshot => from_snapshot: impl Into<String>;
    }

    /// Boots the kernel afresh, instead of restoring a guest that was booted earlier. Only the disks
    /// of a snapshot are then used.
    pub fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }

    /// Goes back to the snapshot even if that discards [unsynced work](Workspace::check_no_unsynced_work).
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Boots without the workspace's own command, so that the guest idles.
    pub fn no_command(self, no_command: bool) -> Self {
        Self { no_command, ..self }
    }

    fn check_keeps_size(&self) -> Result<()> {
        if self.profile.is_some() || self.memory.or(self.cpus).or(self.size_mib).is_some() {
            return Err(Error::invalid(
                "a guest that goes on from saved memory cannot change its size",
                "Leave the size out, or add --cold.",
            ));
        }
        Ok(())
    }

    fn resources(&self, created: Resources, disk_mib: u32) -> Result<Resources> {
        if let Some(smaller) = self.size_mib.filter(|size| *size < disk_mib) {
            let message = format!(
                "--size-mib {smaller} is less than the disk's {disk_mib} MiB, and a disk cannot shrink"
            );
            return Err(Error::invalid(message, "Give a larger size, or none."));
        }
        let preset = Resources { disk_mib, ..self.profile.map_or(created, Profile::resources) };
        resize(preset, [self.memory, self.cpus, self.size_mib])
    }
}

impl Workspace {
    /// Boots it, and returns once it can run commands. It runs on after this process has ended.
    ///
    /// It must not be live, and its kernel and root filesystem must have the hashes recorded for them.
    pub fn start(&self, start: &Start) -> Result<Status> {
        let folder = self.folder()?;
        self.launch(&folder, folder.own("start")?, start, Tenure::Detached, Resumption::default())?;
        self.status()
    }

    /// Halts it if it is live, and starts it again.
    pub fn restart(&self) -> Result<Status> {
        let folder = self.folder()?;
        folder.check_not_quarantined("restart")?;
        if folder.is_temporary() {
            let message =
                format!("cannot restart {}, because it is a run that ends with its command", self.name);
            return Err(Error::new(ErrorKind::Conflict, message, "Run it again."));
        }
        self.halt()?;
        self.start(&Start::default())
    }

    pub(crate) fn launch(
        &self,
        folder: &Folder,
        owner: File,
        start: &Start,
        tenure: Tenure,
        mut resumption: Resumption,
    ) -> Result<(Arc<Supervisor>, BootTimes)> {
        folder.check_not_quarantined("start")?;
        let (Journal { record, .. }, mut definition) = (Journal::open(folder)?, folder.definition()?);
        definition.workload.take_if(|_| start.no_command);
        let selected = self.host.select_backend()?;
        let identity = self.identify(&definition, selected.backend())?;
        let (kernel, kernel_sha256) = self.host.verified_kernel(folder, &definition, &record)?;
        let base = self.host.verified_base(folder, &definition)?;

        let rollback =
            start.from_snapshot.as_ref().map(|tag| Rollback::find(folder, tag, start.cold)).transpose()?;
        let stored_memory = match &rollback {
            Some(rollback) => rollback.memory(),
            None => record.resumes.then(|| folder.origin()),
        };
        if let Some(path) = stored_memory.filter(|_| !start.cold) {
            let disks = if rollback.is_some() { &path } else { folder.path() };
            start.check_keeps_size().and_then(|()| self.host.check_restorable(&path, disks))?;
            resumption.memory = Some(path);
        }
        let disk_mib = rollback
            .as_ref()
            .map_or_else(|| disk_mib(folder, &definition), |rollback| Ok(rollback.disk_mib()))?;
        let resized = start.resources(definition.resources, disk_mib)?;

        if let Some(rollback) = rollback.as_ref().filter(|_| !start.force) {
            self.check_no_unsynced_work_as(&owner, Some(rollback.disks()))?;
        }

        // Nothing has changed until here.
        let _frozen = folder.hold_frozen_files()?;
        let goes_back = rollback.is_some();
        let boot = |mut record: Record| {
            let what = match rollback {
                Some(rollback) => format!(
                    "it was started from the snapshot {}",
                    rollback.apply(folder, &definition, &mut record)?
                ),
                None => "it was started".into(),
            };
            record.holds_secrets &= resumption.memory.is_some();
            let (resources, kernel_sha256, init_sha256) = match resumption.memory {
                Some(_) => (record.resources, record.kernel_sha256, record.init_sha256),
                None => (resized, Some(kernel_sha256), init_sha256()),
            };
            // Asking for a size always fills the disk, even if an earlier attempt was given up.
            start.size_mib.inspect(|_| record.formatted_mib = 0);
            let (detail, ttl) = (self.caller.detail(&what), start.ttl.or(definition.ttl));
            let opening = Opening { record, identity, detail, kernel_sha256, init_sha256, ttl };
            let (definition, purpose, is_cold) = (&definition, Purpose::Work, start.cold);
            let boot =
                Boot { folder, definition, selected, kernel, base, resources, purpose, is_cold, resumption };
            boot.launch(&self.host, || owner.try_clone().cannot("share a lock"), tenure, Some(opening))
        };
        let started = boot(record);

        if let Err(error) = &started
            && goes_back
            && let Err(cause) = Journal::open(folder)
        {
            let message = format!("{error}; and its earlier disks are not back yet: {cause}");
            return Err(Error::new(error.kind(), message, "The next command that uses them puts them back."));
        }
        started
    }
}

fn disk_mib(folder: &Folder, definition: &Definition) -> Result<u32> {
    let len = folder.disks(definition)?[0]
        .size(folder.path())
        .cannot(format_args!("open {}", folder.disk().display()))?;
    Ok(u32::try_from(len >> 20).unwrap_or(u32::MAX))
}
