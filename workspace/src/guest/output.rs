//! Output that has been collected, and its JSON forms.

use std::borrow::Cow;

use base::text::timestamp;
use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::Serialize;

use super::exit::Exit;
use crate::state::{Decision, FullDisk};

/// A finished command with what it printed. It serialises as `microagent exec --json` prints it.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[schemars(with = "ExecDocument")]
#[serde(into = "ExecDocument")]
#[non_exhaustive]
pub struct ExecOutput {
    /// How it ended.
    pub exit: Exit,
    /// Its standard output.
    pub stdout: Captured,
    /// Its standard error.
    pub stderr: Captured,
}

/// The start of a stream, up to its [limit](crate::Exec::limit).
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Captured {
    /// What was kept.
    pub bytes: Vec<u8>,
    /// Whether there was more.
    pub truncated: bool,
}

impl Captured {
    /// What was kept, with a replacement character for whatever is not UTF-8.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }

    pub(crate) fn add(&mut self, bytes: &[u8], limit: usize) {
        let kept = bytes.len().min(limit - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..kept]);
        self.truncated |= kept < bytes.len();
    }
}

/// How a command ended.
#[derive(Serialize, JsonSchema)]
pub struct ExitDocument {
    /// `exited`, `signaled`, `timed_out`, `detached` or `failed_to_start`.
    status: &'static str,
    /// As a shell would report it.
    exit_code: u8,
    signal: Option<u8>,
    oom_killed: bool,
    /// One of the guest's disks that was full, if it failed.
    full_disk: Option<FullDisk>,
    /// Why it failed to start.
    error: Option<String>,
    started_at: String,
    stdout_truncated: bool,
    stderr_truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct ExecDocument {
    #[serde(flatten)]
    ending: ExitDocument,
    /// The job's ID, if it was started detached.
    id: Option<String>,
    completed_at: String,
    stdout: String,
    stderr: String,
    /// What egress rules denied while it ran.
    denials: Vec<Decision>,
}

impl ExitDocument {
    pub fn of(exit: &Exit, stdout: &Captured, stderr: &Captured) -> Self {
        Self {
            status: exit.status.name(),
            exit_code: exit.status.code(),
            signal: exit.status.signal(),
            oom_killed: exit.oom_killed,
            full_disk: exit.full_disk.clone(),
            error: exit.status.start_failure().map(Into::into),
            started_at: timestamp(exit.started_at),
            stdout_truncated: stdout.truncated,
            stderr_truncated: stderr.truncated,
        }
    }
}

impl From<ExecOutput> for ExecDocument {
    fn from(ExecOutput { exit, stdout, stderr }: ExecOutput) -> Self {
        Self {
            ending: ExitDocument::of(&exit, &stdout, &stderr),
            id: exit.job,
            completed_at: timestamp(exit.completed_at),
            stdout: BASE64_STANDARD.encode(stdout.bytes),
            stderr: BASE64_STANDARD.encode(stderr.bytes),
            denials: exit.denials,
        }
    }
}
