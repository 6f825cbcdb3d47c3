//! How a workspace's own command ended, and what it printed.

use std::fmt;

use protocol::exec::DiskKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::Identity;

/// The end of the command that a start ran.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct WorkloadResult {
    /// Who started it.
    pub identity: Identity,
    /// When it was sent to the guest, in RFC 3339 form.
    pub started_at: String,
    /// When it ended.
    pub completed_at: String,
    /// Its status as a shell would report it. There is none if the guest ended first.
    pub exit_code: Option<u8>,
    /// Whether the guest's OOM killer killed it, or a descendant.
    pub oom_killed: bool,
    /// One of the guest's disks that was full, if it failed.
    #[serde(default)]
    pub full_disk: Option<FullDisk>,
    /// The first MiB of its standard output, as text.
    pub stdout: String,
    /// The first MiB of its standard error, as text.
    pub stderr: String,
    /// Whether there was more standard output.
    pub stdout_truncated: bool,
    /// Whether there was more standard error.
    pub stderr_truncated: bool,
    /// Why it could not start or finish.
    pub error: Option<String>,
}

/// A filesystem in a guest that had no room for more data, or for more files.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FullDisk {
    /// Where it is mounted.
    pub mountpoint: String,
    /// How to make it larger.
    pub remediation: String,
}

impl FullDisk {
    pub(crate) fn of(reported: protocol::exec::FullDisk) -> Self {
        let remediation = match reported.kind {
            DiskKind::Managed => "Raise --size-mib, which `start` takes too.",
            DiskKind::Attached => {
                "Free some space on it, or grow its file with resize2fs while nothing uses it."
            }
            DiskKind::Tmpfs => "Raise the size in its --tmpfs.",
            DiskKind::SharedMemory => "Raise --shm-size.",
        };
        let mountpoint = base::text::escape_controls(&format!("{:.4096}", reported.mountpoint), "");
        Self { mountpoint, remediation: remediation.into() }
    }
}

/// One line, which is safe to print.
impl fmt::Display for FullDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the guest's disk at {} is full. {}", self.mountpoint, self.remediation)
    }
}
