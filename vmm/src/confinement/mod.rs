//! Keeps a guest that has compromised the VMM, or QEMU, away from the rest of the host. None of it
//! needs root, and none of it can be undone.
//!
//! A confined process can use the descriptors that it has or is sent, and nothing else.

#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod system;

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

#[cfg(target_os = "linux")]
pub(crate) use self::system::{ON_STDIN, confine_emulator};
#[doc(hidden)]
pub use self::system::{available, confine, forbidden_call};

/// What a machine may use beyond its guest's memory and disks: buffers, stacks and a trace.
const HEADROOM: u64 = 4 << 30;

/// One of the mechanisms that confine a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layer {
    /// A filter on system calls and their arguments.
    Seccomp,
    /// No file can be opened or changed by its path. It depends on the host's kernel.
    Landlock,
    /// macOS's sandbox, which denies files, the network, other processes and the system's services.
    Sandbox,
    /// It has no capabilities, even if root started it, and can gain none.
    NoCapabilities,
    /// File size is limited, as is heap size on Linux, and core dumps are disabled.
    ResourceLimits,
}

impl std::fmt::Display for Layer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Seccomp => "seccomp",
            Self::Landlock => "Landlock",
            Self::Sandbox => "sandbox",
            Self::NoCapabilities => "no capabilities",
            Self::ResourceLimits => "resource limits",
        })
    }
}

/// The longest file that a machine needs to write. A disk's layer is a little longer than the disk.
fn longest_file(memory_mib: u32, disk_len: u64) -> u64 {
    (disk_len + disk_len / 8).max(u64::from(memory_mib) << 20) + HEADROOM
}

/// Permanently lowers a resource limit to `limit`, or to its current value if that is lower.
fn lower(resource: Resource, limit: u64) -> io::Result<()> {
    let limit = Some(getrlimit(resource).current.map_or(limit, |lower| lower.min(limit)));
    Ok(setrlimit(resource, Rlimit { current: limit, maximum: limit })?)
}
