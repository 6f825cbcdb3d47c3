//! Starting a workspace that exists.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use super::boot::{Boot, Purpose};
use crate::error::Cannot;
use crate::process::{BootTimes, Opening, Supervisor, Tenure};
use crate::setters::setters;
use crate::spec::resize;
#[cfg(feature = "clap")]
use crate::spec::units;
use crate::state::{Folder, Journal};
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
    }

    fn resources(&self, created: Resources, folder: &Folder) -> Result<Resources> {
        let disk = folder.disk().metadata().cannot(format_args!("open {}", folder.disk().display()))?;
        let disk_mib = u32::try_from(disk.len() >> 20).unwrap_or(u32::MAX);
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
        self.launch(&folder, folder.own("start")?, start, Tenure::Detached)?;
        self.status()
    }

    pub(crate) fn launch(
        &self,
        folder: &Folder,
        owner: File,
        start: &Start,
        tenure: Tenure,
    ) -> Result<(Arc<Supervisor>, BootTimes)> {
        let (Journal { mut record, .. }, definition) = (Journal::open(folder)?, folder.definition()?);
        let resources = start.resources(definition.resources, folder)?;
        // Asking for a size always fills the disk, even if an earlier attempt was given up.
        start.size_mib.inspect(|_| record.formatted_mib = 0);
        let selected = self.host.select_backend()?;
        let identity = self.identify(&definition, selected.backend())?;
        let (kernel, kernel_sha256) = self.host.verified_kernel(folder, &definition, &record)?;
        let base = self.host.verified_base(folder, &definition)?;
        let (detail, ttl) = (self.caller.detail("it was started"), start.ttl.or(definition.ttl));
        let opening = Opening { record, identity, detail, kernel_sha256: Some(kernel_sha256), ttl };
        let boot = Boot {
            folder,
            definition: &definition,
            selected,
            kernel,
            base,
            resources,
            purpose: Purpose::Work,
        };
        boot.launch(&self.host, || Ok(owner), tenure, Some(opening))
    }
}
