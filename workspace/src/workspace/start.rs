//! Starting a workspace that exists.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::boot::{Boot, Purpose};
use crate::error::Cannot;
use crate::process::{BootTimes, Opening, SecretValues, Supervisor, Tenure, init_sha256, open_quiet_disk};
use crate::setters::setters;
use crate::spec::resize;
#[cfg(feature = "clap")]
use crate::spec::units;
use crate::state::{Definition, Folder, Journal, Manifest, Record};
use crate::{Error, Profile, Resources, Result, Status, Workspace};

/// Changes for one start. The default is none.
#[derive(Debug, Clone, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Start {
    /// Take this preset's memory and vCPUs, for this boot
    #[cfg_attr(feature = "clap", arg(long))]
    profile: Option<Profile>,

    /// Memory for this boot, as 512 (MiB), 512M or 2g
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = units::parse_mib))]
    memory: Option<u32>,

    /// The number of vCPUs for this boot
    #[cfg_attr(feature = "clap", arg(long, value_name = "COUNT"))]
    cpus: Option<u32>,

    /// Grow the writable disk to this size, for good
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = units::parse_mib))]
    size_mib: Option<u32>,

    /// Halt it after this long; 0 is never [default: the workspace's]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", value_parser = units::parse_duration))]
    ttl: Option<Duration>,

    /// Go back to this snapshot. What its disks hold now is lost
    #[cfg_attr(feature = "clap", arg(long, value_name = "TAG"))]
    from_snapshot: Option<String>,

    /// Boot the kernel afresh, and restore no saved memory
    #[cfg_attr(feature = "clap", arg(long))]
    cold: bool,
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
        /// Goes back to the snapshot with this tag. What its disks hold now is lost.
        snapshot => from_snapshot: impl Into<String>;
    }

    /// Boots the kernel afresh, instead of restoring a guest that was booted earlier. Only the disks
    /// of a snapshot are then used.
    pub fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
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

    pub(crate) fn launch(
        &self,
        folder: &Folder,
        owner: File,
        start: &Start,
        tenure: Tenure,
        mut resumption: Resumption,
    ) -> Result<(Arc<Supervisor>, BootTimes)> {
        folder.check_not_quarantined("start")?;
        let (Journal { mut record, .. }, definition) = (Journal::open(folder)?, folder.definition()?);
        let selected = self.host.select_backend()?;
        let identity = self.identify(&definition, selected.backend())?;
        let (kernel, kernel_sha256) = self.host.verified_kernel(folder, &definition, &record)?;
        let base = self.host.verified_base(folder, &definition)?;

        let own_tag =
            |text: &'_ str| text.strip_prefix(&format!("{}:", self.name)).unwrap_or(text).to_owned();
        let path = start.from_snapshot.as_deref().map(|text| folder.snapshot(&own_tag(text))).transpose()?;
        let snapshot =
            path.map(|path| Manifest::read(&path, folder).map(|manifest| (path, manifest))).transpose()?;
        let (mut booted, mut disk_mib) =
            ((record.resources, record.kernel_sha256, record.init_sha256), disk_mib(folder, &definition)?);
        if let Some((path, manifest)) = &snapshot {
            (booted, disk_mib) = (
                (manifest.resources, manifest.kernel_sha256, manifest.init_sha256),
                manifest.resources.disk_mib,
            );
            resumption.memory = (manifest.has_memory && !start.cold).then(|| path.clone());
            (!start.cold).then(|| manifest.check_unchanged(path)).transpose()?;
            record.holds_secrets = manifest.holds_secrets;
        } else if record.resumes && !start.cold {
            resumption.memory = Some(folder.origin());
        }
        record.holds_secrets &= resumption.memory.is_some();
        let resized = start.resources(definition.resources, disk_mib)?;
        let (resources, kernel_sha256, init_sha256) = match &resumption.memory {
            Some(_)
                if start.profile.is_some() || start.memory.or(start.cpus).or(start.size_mib).is_some() =>
            {
                return Err(Error::invalid(
                    "a guest that goes on from saved memory cannot change its size",
                    "Leave the size out, or add --cold.",
                ));
            }
            Some(path) if snapshot.is_some() || record.resumes => {
                self.host.check_restorable(path).map(|()| booted)?
            }
            Some(_) => booted,
            None => (resized, Some(kernel_sha256), init_sha256()),
        };
        let mut what = String::from("it was started");
        if let Some((path, manifest)) = &snapshot {
            roll_back(folder, &definition, &mut record, manifest, path)?;
            what += &format!(" from the snapshot {}", path.file_name().unwrap_or_default().display());
        }
        // Asking for a size always fills the disk, even if an earlier attempt was given up.
        start.size_mib.inspect(|_| record.formatted_mib = 0);
        let (detail, ttl) = (self.caller.detail(&what), start.ttl.or(definition.ttl));
        let opening = Opening { record, identity, detail, kernel_sha256, init_sha256, ttl };
        let (definition, purpose, is_cold) = (&definition, Purpose::Work, start.cold);
        let boot =
            Boot { folder, definition, selected, kernel, base, resources, purpose, is_cold, resumption };
        boot.launch(&self.host, || Ok(owner), tenure, Some(opening))
    }
}

fn disk_mib(folder: &Folder, definition: &Definition) -> Result<u32> {
    let len = folder.disks(definition)?[0]
        .size(folder.path())
        .cannot(format_args!("open {}", folder.disk().display()))?;
    Ok(u32::try_from(len >> 20).unwrap_or(u32::MAX))
}

/// The record changes first, and only in ways that suit the old disks too.
fn roll_back(
    folder: &Folder,
    definition: &Definition,
    record: &mut Record,
    manifest: &Manifest,
    path: &std::path::Path,
) -> Result<()> {
    drop(open_quiet_disk(&folder.path().join(folder.disks(definition)?[0].top())));
    if record.resumes || record.formatted_mib > manifest.formatted_mib {
        (record.resumes, record.formatted_mib) = (false, record.formatted_mib.min(manifest.formatted_mib));
        folder.write_record(record)?;
    }
    record.formatted_mib = manifest.formatted_mib;
    folder.adopt_disks(&manifest.disks, path)
}
