//! Stores the output and the result of a workspace's own command.

use std::time::SystemTime;

use base::text::timestamp;

use super::exit::Exit;
use super::output::Captured;
use crate::Result;
use crate::config::{Identity, Stream};
use crate::state::{Log, WorkloadResult, WorkspaceDir};

/// How much of the start of each stream a result keeps. The log keeps the end.
const LIMIT: usize = 1 << 20;

/// Records the command's output as it comes.
pub struct Transcript {
    folder: WorkspaceDir,
    identity: Identity,
    boot: Option<u64>,
    started_at: SystemTime,
    log: Log,
    streams: [Captured; 2],
}

fn boot_of(folder: &WorkspaceDir) -> Option<u64> {
    folder.record().ok().map(|record| record.boot)
}

impl Transcript {
    pub fn new(folder: &WorkspaceDir, identity: Identity) -> Self {
        let log = folder.output();
        let started_at = SystemTime::now();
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
        // On a full disk the log loses output, but the command keeps running.
        let _ = self.log.append(bytes);
    }

    /// Writes `result.json`, unless the workspace was deleted or restarted while a slow caller read the output.
    pub fn store_result(self, exit: &Result<Exit>) -> Result<()> {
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
            error: match exit {
                Ok(exit) => exit.status.start_failure().map(Into::into),
                Err(error) => Some(error.to_string()),
            },
        })
    }
}
