//! How long a workspace takes to be ready, by each way of starting one.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use base::text::random_id;
use serde::{Deserialize, Serialize};

use super::report::Sample;
use super::trials::{check_success, ms};
use crate::api::host::Host;
use crate::api::status::Status;
use crate::api::workspace::Workspace;
use crate::config::Exec;
use crate::spec::{Fork, NewSnapshot, Spec, Start};
use crate::vm::SelectedBackend;
use crate::{Error, Result};

const TAG: &str = "ready";

/// Workspaces that a killed benchmark leaves behind have this label, and halt after [`TTL`].
const LABEL: &str = "microagent.perf";
const TTL: Duration = Duration::from_secs(3600);

/// A way for a guest to become ready.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum StartKind {
    /// The guest's kernel boots.
    Cold,
    /// A blank guest is restored.
    #[default]
    Warm,
    /// A running workspace is forked.
    SnapshotFork,
    /// A workspace is restored from its snapshot.
    SnapshotRestore,
    /// A paused workspace is resumed.
    PausedResume,
}

impl FromStr for StartKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let starts = "the starts are cold, warm, snapshot-fork, snapshot-restore and paused-resume";
        serde_json::from_value(name.to_ascii_lowercase().into())
            .map_err(|_| Error::invalid(starts, "Name one of them."))
    }
}

impl fmt::Display for StartKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl StartKind {
    /// The kind of start that `host` will really do: a warm one needs a hypervisor.
    pub(crate) fn effective(self, host: &Host, is_cold: bool) -> Self {
        let can_be_warm = !(is_cold || host.context.is_cold)
            && matches!(SelectedBackend::select(host.context.backend), Ok(SelectedBackend::Hardware(_)));
        if self == Self::Warm && !can_be_warm { Self::Cold } else { self }
    }
}

/// A workspace that is deleted on drop.
struct Temporary(Workspace);

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = self.0.delete(true);
    }
}

pub struct ReadySampler {
    kind: StartKind,
    /// The workspace that samples start from.
    source: Option<Temporary>,
}

fn new_name() -> String {
    format!("perf-{:.12}", random_id())
}

impl ReadySampler {
    pub fn new(kind: StartKind) -> Self {
        Self { kind, source: None }
    }

    pub fn sample(&mut self, host: &Host, spec: &Spec) -> Result<(Sample, Status)> {
        let create = || host.create(&spec.clone().name(new_name()).label(LABEL, "").ttl(TTL)).map(Temporary);
        let is_fresh = matches!(self.kind, StartKind::Cold | StartKind::Warm);
        let source = match self.source.take() {
            Some(source) => source,
            None if is_fresh => create()?,
            None => {
                let source = create()?;
                self.set_up(&source.0)?;
                source
            }
        };
        match self.kind {
            StartKind::SnapshotRestore => drop(source.0.kill()?),
            StartKind::PausedResume => drop(source.0.pause()?),
            _ => {}
        }

        let started = Instant::now();
        let mut child = None;
        let (first_phase, boot_phases) = match self.kind {
            StartKind::SnapshotFork => {
                let child = child.insert(Temporary(host.workspace(&new_name())?));
                source.0.fork([child.0.name()], &Fork::default())?;
                ("fork", Vec::new())
            }
            StartKind::PausedResume => {
                source.0.resume()?;
                ("resume", Vec::new())
            }
            kind => {
                let start = if is_fresh {
                    Start::default().cold(kind == StartKind::Cold)
                } else {
                    Start::default().snapshot(TAG)
                };
                let times = source.0.launch(&start)?.times;
                ("processes", times.phases().into())
            }
        };
        let workspace = &child.as_ref().unwrap_or(&source).0;
        let ready = started.elapsed();
        check_success(&workspace.spawn(&Exec::new(["true"]))?.wait()?)?;
        let total = started.elapsed();

        let first_time = ready.saturating_sub(boot_phases.iter().map(|(_, time)| *time).sum());
        let phases = [(first_phase, first_time)]
            .into_iter()
            .chain(boot_phases)
            .chain([("command", total - ready), ("total", total)]);
        let status = workspace.status()?;
        self.source = (!is_fresh).then_some(source);
        Ok((phases.map(|(name, time)| (name, "ms", ms(time))).collect(), status))
    }

    fn set_up(&self, source: &Workspace) -> Result<()> {
        source.start(&Start::default())?;
        check_success(&source.spawn(&Exec::new(["true"]))?.wait()?)?;
        if self.kind == StartKind::SnapshotRestore {
            source.snapshot(&NewSnapshot::default().tag(TAG))?;
        }
        Ok(())
    }
}
