//! A run's output, collected, and its JSON form.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::{ExitStatus, Result, Run, Stream, Summary};

/// The most that is kept of each stream.
const LIMIT: usize = 10 << 20;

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

/// The first 10 MiB of a stream.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Captured {
    /// What was kept.
    pub bytes: Vec<u8>,
    /// Whether there was more.
    pub truncated: bool,
}

impl Run {
    /// Waits for the command, and keeps its output.
    pub fn collect(mut self) -> Result<Output> {
        drop(self.take_stdin());
        let (mut stdout, mut stderr) = (Captured::default(), Captured::default());
        while let Some((stream, bytes)) = self.read() {
            let captured = if stream == Stream::Stdout { &mut stdout } else { &mut stderr };
            let kept = bytes.len().min(LIMIT - captured.bytes.len());
            captured.bytes.extend_from_slice(&bytes[..kept]);
            captured.truncated |= kept < bytes.len();
        }
        Ok(Output { summary: self.wait()?, stdout, stderr })
    }
}

pub(crate) fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

impl Serialize for Output {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let run = &self.summary;
        let (status, signal, error) = match &run.status {
            ExitStatus::Exited(_) => ("exited", None, None),
            ExitStatus::Signaled(signal) => ("signaled", Some(signal), None),
            ExitStatus::TimedOut => ("timed_out", None, None),
            ExitStatus::NotFound(why) | ExitStatus::NotExecutable(why) => {
                ("failed_to_start", None, Some(why))
            }
        };
        let mut result = json!({
            "status": status,
            "exit_code": run.status.code(),
            "signal": signal,
            "oom_killed": run.oom_killed,
            "error": error,
            "started_at": timestamp(run.started_at),
            "exited_at": timestamp(run.exited_at),
        });
        for (name, captured) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            result[name] = String::from_utf8_lossy(&captured.bytes).into();
            result[format!("{name}_truncated")] = captured.truncated.into();
            if str::from_utf8(&captured.bytes).is_err() {
                result[format!("{name}_base64")] = Value::from(BASE64_STANDARD.encode(&captured.bytes));
            }
        }
        let document = json!({
            "workspace": run.workspace,
            "backend": run.backend,
            "isolation": run.isolation,
            "final_state": if run.status.code() == 0 { "stopped" } else { "failed" },
            "image": run.image,
            "resources": run.resources,
            "result": result,
        });
        document.serialize(serializer)
    }
}
