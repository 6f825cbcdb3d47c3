//! What a caller may change for one start.

use std::time::Duration;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Cpus, Mib, Profile, Resources, Time, resize, setters};
use crate::{Error, Result};

/// Changes for one start. The default is none.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Start {
    /// Take this preset's memory and vCPUs, for this boot
    #[arg(long)]
    pub(crate) profile: Option<Profile>,

    /// Memory for this boot, as 512 (MiB), 512M or 2g
    #[arg(short, long, value_name = "SIZE")]
    pub(crate) memory: Option<Mib>,

    /// The number of vCPUs for this boot
    #[arg(long, value_name = "COUNT")]
    pub(crate) cpus: Option<Cpus>,

    /// Grow the writable disk to this size, and each copied folder's by as much, for good
    #[arg(long, value_name = "SIZE")]
    pub(crate) size_mib: Option<Mib>,

    /// Halt it after this long; 0 is never [default: the workspace's]
    #[arg(long, value_name = "TIME")]
    pub(crate) ttl: Option<Time>,

    /// Suspend it when it has been idle this long; 0 is never [default: the workspace's]
    #[arg(long, value_name = "TIME")]
    pub(crate) idle_suspend: Option<Time>,

    /// Go back to this snapshot, in place of what its disks hold now
    #[arg(long, value_name = "TAG")]
    pub(crate) from_snapshot: Option<String>,

    /// Boot the kernel afresh, and restore no saved memory
    #[arg(long)]
    pub(crate) cold: bool,

    /// Go back to the snapshot even if that discards unsynced changes or unfetched commits
    #[arg(long)]
    pub(crate) force: bool,

    /// Boot without the workspace's own command, so as to repair it
    #[arg(long)]
    pub(crate) no_command: bool,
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
        /// Suspends it when it has been idle this long. Zero is never.
        idle_suspend => idle_suspend: Duration;
        /// Goes back to the snapshot with this tag, in place of what its disks hold now.
        snapshot => from_snapshot: impl Into<String>;
    }

    /// Boots the kernel afresh, instead of restoring a guest that was booted earlier. Only the disks
    /// of a snapshot are then used.
    pub fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }

    /// Goes back to the snapshot even if that discards [unsynced work](crate::Workspace::check_no_unsynced_work).
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Boots without the workspace's own command, so that the guest idles.
    pub fn no_command(self, no_command: bool) -> Self {
        Self { no_command, ..self }
    }

    /// Its memory, vCPUs and disk.
    fn sizes(&self) -> [Option<u32>; 3] {
        [self.memory.map(|size| size.0), self.cpus.map(|count| count.0), self.size_mib.map(|size| size.0)]
    }

    pub(crate) fn check_keeps_size(&self) -> Result<()> {
        if self.profile.is_some() || self.sizes() != [None; 3] {
            return Err(Error::invalid(
                "a guest that goes on from saved memory cannot change its size",
                "Leave the size out, or add --cold.",
            ));
        }
        Ok(())
    }

    pub(crate) fn resources(&self, created: Resources, disk_mib: u32) -> Result<Resources> {
        if let Some(smaller) = self.size_mib.map(|size| size.0).filter(|size| *size < disk_mib) {
            let message = format!(
                "--size-mib {smaller} is less than the disk's {disk_mib} MiB, and a disk cannot shrink"
            );
            return Err(Error::invalid(message, "Give a larger size, or none."));
        }
        let preset = Resources { disk_mib, ..self.profile.map_or(created, Profile::resources) };
        resize(preset, self.sizes())
    }
}
