//! How a workspace's own command ended, and what it printed.

use std::time::SystemTime;

use base::text::timestamp;
use serde::{Deserialize, Serialize};

use super::{Folder, Identity, Log};
use crate::{Captured, Exit, FullDisk, Result, Stream};

/// The most that a result keeps of each stream. The log keeps the end.
const LIMIT: usize = 1 << 20;

/// The end of the command that a start ran.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
    /// Whether the guest killed it, or a descendant, for want of memory.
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
    /// Why it did not run to an end of its own.
    pub error: Option<String>,
}

/// Takes down that command's output as it comes.
pub struct Transcript {
    folder: Folder,
    identity: Identity,
    boot: Option<u64>,
    started_at: SystemTime,
    log: Log,
    streams: [Captured; 2],
}

fn boot_of(folder: &Folder) -> Option<u64> {
    folder.record().ok().map(|record| record.boot)
}

impl Transcript {
    pub fn new(folder: &Folder, identity: Identity) -> Self {
        let (log, started_at) = (folder.output(), SystemTime::now());
        Self {
            folder: folder.clone(),
            identity,
            boot: boot_of(folder),
            started_at,
            log,
            streams: Default::default(),
        }
    }

    pub fn add(&mut self, stream: Stream, bytes: &[u8]) {
        self.streams[stream as usize].add(bytes, LIMIT);
        // A full disk costs the log, not the command.
        let _ = self.log.append(bytes);
    }

    /// A run's caller can be so slow that the workspace has been deleted, or started again.
    pub fn conclude(self, exit: &Result<Exit>) -> Result<()> {
        if boot_of(&self.folder) != self.boot {
            return Ok(());
        }
        let [stdout, stderr] = &self.streams;
        self.folder.write_result(&WorkloadResult {
            identity: self.identity,
            started_at: timestamp(self.started_at),
            completed_at: timestamp(SystemTime::now()),
            exit_code: exit.as_ref().ok().map(|exit| exit.status.code()),
            oom_killed: exit.as_ref().is_ok_and(|exit| exit.oom_killed),
            full_disk: exit.as_ref().ok().and_then(|exit| exit.full_disk.clone()),
            stdout: stdout.text().into(),
            stderr: stderr.text().into(),
            stdout_truncated: stdout.truncated,
            stderr_truncated: stderr.truncated,
            error: exit.as_ref().map_or_else(
                |error| Some(error.to_string()),
                |exit| exit.status.start_failure().map(Into::into),
            ),
        })
    }
}
