//! Output that has been collected, and its JSON forms.

use std::borrow::Cow;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::{Exit, ExitStatus, Result, Summary};

/// A finished run with what it printed. It serialises as `microagent run --json` prints it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Output {
    /// What ran, and how it ended.
    pub summary: Summary,
    /// Its standard output.
    pub stdout: Captured,
    /// Its standard error.
    pub stderr: Captured,
}

/// A finished command with what it printed. It serialises as `microagent exec --json` prints it.
#[derive(Debug, Clone)]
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

pub(crate) fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// What the two forms share. They call the end by different names.
fn describe(exit: &Exit, end: &str, [stdout, stderr]: [&Captured; 2]) -> Value {
    let (status, signal) = match &exit.status {
        ExitStatus::Exited(_) => ("exited", None),
        ExitStatus::Signaled(signal) => ("signaled", Some(signal)),
        ExitStatus::TimedOut => ("timed_out", None),
        ExitStatus::Detached => ("detached", None),
        ExitStatus::NotFound(_) | ExitStatus::NotExecutable(_) => ("failed_to_start", None),
    };
    json!({
        "status": status,
        "exit_code": exit.status.code(),
        "signal": signal,
        "oom_killed": exit.oom_killed,
        "error": exit.status.obstacle(),
        "started_at": timestamp(exit.started_at),
        end: timestamp(exit.completed_at),
        "stdout_truncated": stdout.truncated,
        "stderr_truncated": stderr.truncated,
    })
}

impl Serialize for ExecOutput {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut document = describe(&self.exit, "completed_at", [&self.stdout, &self.stderr]);
        for (name, captured) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            document[name] = BASE64_STANDARD.encode(&captured.bytes).into();
        }
        document.serialize(serializer)
    }
}

impl Serialize for Output {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let run = &self.summary;
        let mut result = describe(&run.exit, "exited_at", [&self.stdout, &self.stderr]);
        for (name, captured) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            result[name] = captured.text().into();
            if str::from_utf8(&captured.bytes).is_err() {
                result[format!("{name}_base64")] = BASE64_STANDARD.encode(&captured.bytes).into();
            }
        }
        let document = json!({
            "workspace": run.workspace,
            "backend": run.backend,
            "isolation": run.isolation,
            "final_state": run.final_state,
            "image": run.image,
            "resources": run.resources,
            "result": result,
            "artifacts": run.artifacts,
            "denials": run.denials,
            "kept": run.kept,
            "synced": run.synced,
        });
        document.serialize(serializer)
    }
}
