//! How long a workspace takes to be ready, by each way of starting one.

use std::fmt;
use std::str::FromStr;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::report::Sample;
use super::temporary::{Temporary, run_true};
use super::trials::ms;
use crate::api::host::Host;
use crate::api::status::Status;
use crate::api::workspace::Workspace;
use crate::spec::{Fork, NewSnapshot, Spec, Start};
use crate::vm::SelectedBackend;
use crate::{Error, Result};

const TAG: &str = "ready";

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

pub struct ReadySampler {
    kind: StartKind,
    /// The workspace that samples start from.
    source: Option<Temporary>,
}

impl ReadySampler {
    pub fn new(kind: StartKind) -> Self {
        Self { kind, source: None }
    }

    pub fn sample(&mut self, host: &Host, spec: &Spec) -> Result<(Sample, Status)> {
        let create = || Temporary::create(host, spec);
        let is_fresh = matches!(self.kind, StartKind::Cold | StartKind::Warm);
        let source = match self.source.take() {
            Some(source) => source,
            None if is_fresh => create()?,
            None => {
                let source = create()?;
                self.set_up(&source)?;
                source
            }
        };
        match self.kind {
            StartKind::SnapshotRestore => drop(source.kill()?),
            StartKind::PausedResume => drop(source.pause()?),
            _ => {}
        }

        let started = Instant::now();
        let mut child = None;
        let (first_phase, boot_phases) = match self.kind {
            StartKind::SnapshotFork => {
                let child = child.insert(Temporary::named(host)?);
                source.fork([child.name()], &Fork::default())?;
                ("fork", Vec::new())
            }
            StartKind::PausedResume => {
                source.resume()?;
                ("resume", Vec::new())
            }
            kind => {
                let start = if is_fresh {
                    Start::default().cold(kind == StartKind::Cold)
                } else {
                    Start::default().snapshot(TAG)
                };
                let times = source.launch(&start)?.times;
                ("processes", times.phases().into())
            }
        };
        let workspace = child.as_ref().unwrap_or(&source);
        let ready = started.elapsed();
        run_true(workspace)?;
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
        run_true(source)?;
        if self.kind == StartKind::SnapshotRestore {
            source.snapshot(&NewSnapshot::default().tag(TAG))?;
        }
        Ok(())
    }
}
