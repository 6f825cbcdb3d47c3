//! A workspace's memory, vCPUs and disk size.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::from_string;
use crate::{Error, ErrorKind, Result};

pub const MEMORY_MIB: RangeInclusive<u32> = 64..=1 << 20;
pub const CPUS: RangeInclusive<u32> = 1..=vmm::MAX_CPUS as u32;
pub const DISK_MIB: RangeInclusive<u32> = 16..=MAX_DISK_MIB;
pub const MAX_DISK_MIB: u32 = 1 << 20;

/// A preset size.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Profile {
    /// For one small command.
    Tiny,
    /// For scripts.
    #[default]
    Small,
    /// For builds and test suites.
    Medium,
    /// For large builds.
    Large,
}

/// The size of a workspace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Resources {
    /// Memory.
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    /// vCPUs.
    #[serde(rename = "cpuCount")]
    pub cpus: u32,
    /// The writable disk.
    #[serde(rename = "sizeMiB")]
    pub disk_mib: u32,
}

impl Profile {
    /// Every profile, smallest first.
    pub fn all() -> &'static [Self] {
        &[Self::Tiny, Self::Small, Self::Medium, Self::Large]
    }

    /// Its size.
    pub fn resources(self) -> Resources {
        let (memory_mib, cpus, disk_mib) = match self {
            Self::Tiny => (256, 1, 512),
            Self::Small => (512, 2, 8192),
            Self::Medium => (2048, 2, 16384),
            Self::Large => (4096, 4, 32768),
        };
        Resources { memory_mib, cpus, disk_mib }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

from_string!(Profile);

impl FromStr for Profile {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found =
            Self::all().iter().copied().find(|profile| profile.to_string().eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            Error::invalid("the profiles are tiny, small, medium and large", "Name one of them.")
        })
    }
}

/// The host's memory, or the limit of our memory cgroup if that is lower.
pub fn host_memory_mib() -> u64 {
    base::os::host::memory_bytes() >> 20
}

pub fn within(flag: &str, value: u32, range: RangeInclusive<u32>, unit: &str) -> Result<u32> {
    if range.contains(&value) {
        return Ok(value);
    }
    let remedy = format!("Give {flag} a value from {} to {}{unit}.", range.start(), range.end());
    Err(Error::invalid(format!("{flag} {value}{unit} is out of range"), remedy))
}

pub fn checked_disk_mib(mib: u32) -> Result<u32> {
    within("--size-mib", mib, DISK_MIB, " MiB")
}

/// Checks that the memory, vCPU count and disk size are in range, where they are given.
pub fn check_sizes([memory, cpus, disk]: [Option<u32>; 3]) -> Result<()> {
    if let Some(mib) = memory {
        within("--memory", mib, MEMORY_MIB, " MiB")?;
    }
    if let Some(count) = cpus {
        within("--cpus", count, CPUS, "")?;
    }
    if let Some(mib) = disk {
        checked_disk_mib(mib)?;
    }
    Ok(())
}

/// Overrides the memory, vCPUs and disk size of `preset`. Fails if the host has less memory than that.
pub fn resize(preset: Resources, sizes @ [memory, cpus, disk]: [Option<u32>; 3]) -> Result<Resources> {
    check_sizes(sizes)?;
    let resources = Resources {
        memory_mib: memory.unwrap_or(preset.memory_mib),
        cpus: cpus.unwrap_or(preset.cpus),
        disk_mib: disk.unwrap_or(preset.disk_mib),
    };

    let host_mib = host_memory_mib();
    if u64::from(resources.memory_mib) > host_mib {
        let message =
            format!("{} MiB of memory is more than this host's {host_mib} MiB", resources.memory_mib);
        return Err(Error::new(
            ErrorKind::ResourceExhausted,
            message,
            "Lower --memory, or use a smaller --profile.",
        ));
    }
    Ok(resources)
}
