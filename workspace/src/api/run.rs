//! One command in a VM of its own, which ends with it.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use protocol::exec::Attachment;
use protocol::tree::Rules;

use super::host::Host;
use super::retention::Retention;
use super::run_output::Output;
use super::workspace::Workspace;
use crate::assets::ImageInfo;
use crate::config::{Backend, Exec, Isolation, Resources};
use crate::error::Cannot;
use crate::guest::{Agent, Collected, Exit, Process, Transcript};
use crate::launch::{Purpose, RunningVm};
use crate::spec::{Plan, Spec};
use crate::state::{Decision, Event, State, WorkspaceDir};
use crate::sync::Diff;
use crate::vm::{Lifetime, StopRequest, Supervisor};
use crate::{Error, Result};

/// What ran, and how it ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Summary {
    /// The workspace's name.
    pub workspace: String,
    /// The back end that ran it. This is never `Auto`.
    pub backend: Backend,
    /// What kept the guest in.
    pub isolation: Isolation,
    /// What it booted from.
    pub image: ImageInfo,
    /// Its size.
    pub resources: Resources,
    /// How the command ended.
    pub exit: Exit,
    /// The state that the workspace ended in.
    pub final_state: State,
    /// The outputs that were copied into [`Spec::artifacts_dir`].
    pub artifacts: Vec<Collected>,
    /// The first ten different things that its egress rules denied.
    pub denials: Vec<Decision>,
    /// Whether its workspace is still there: because it was asked to be, or to keep changes to a folder.
    pub kept: bool,
    /// What [`Spec::sync`] took to the host, or left for a conflict.
    pub synced: Option<Diff>,
    pub(crate) phases: Vec<(&'static str, Duration)>,
}

/// A [`Process`] with a VM of its own. If this is dropped, or its process dies, the VM ends, and its
/// files are removed unless the spec says to [`keep`](Spec::keep) them or they may hold changes to a folder.
pub struct Run {
    process: Process,
    vm: Arc<Supervisor>,
    clock: Stopwatch,
    folder: WorkspaceDir,
    backend: Backend,
    image: ImageInfo,
    resources: Resources,
    wanted_artifacts: Option<WantedArtifacts>,
    retention: Option<Retention>,
}

/// Outputs to collect at the end.
struct WantedArtifacts {
    outputs: BTreeMap<String, String>,
    folder: PathBuf,
    rules: Rules,
}

struct Stopwatch {
    last: Instant,
    laps: Vec<(&'static str, Duration)>,
}

impl Stopwatch {
    /// Ends a phase, whose last part another process has timed as the phases in `within`.
    fn lap(&mut self, name: &'static str, within: &[(&'static str, Duration)]) {
        let elapsed = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        self.laps.push((name, elapsed.saturating_sub(within.iter().map(|(_, time)| *time).sum())));
        self.laps.extend(within);
    }
}

impl Host {
    /// Runs a command to its end in a new VM, and collects its output.
    pub fn run(&self, spec: &Spec, exec: &Exec) -> Result<Output> {
        self.spawn(spec, exec)?.collect()
    }

    /// Boots a VM and starts a command in it. On first use this fetches the image and provides the
    /// kernel.
    pub fn spawn(&self, spec: &Spec, exec: &Exec) -> Result<Run> {
        let mut clock = Stopwatch { last: Instant::now(), laps: Vec::new() };
        let plan = Plan::new(self.context.for_plans(), spec, &exec.argv, "run")?;
        let exec = &exec.within(&self.context.policy, &*self.context.progress)?;
        let artifacts_dir = check_run(&plan, exec)?;
        let mut draft = self.context.draft(&plan, true)?;
        let image = draft
            .image
            .take()
            .ok_or_else(|| Error::invalid("a run needs an image", "Create a workspace instead."))?;
        let (definition, identity) =
            (draft.boot.definition.clone(), draft.boot.record.event.identity.clone());
        let command = definition.command(
            &plan.name,
            &plan.spec.argv(&draft.config, &exec.argv, &definition.shell)?,
            exec,
            &*self.context.progress,
        )?;
        let (backend, mut folder) = (draft.boot.selected.backend(), draft.boot.folder.clone());
        let wanted_artifacts = |to| WantedArtifacts {
            outputs: definition.artifacts.clone(),
            folder: to,
            rules: self.context.copy_rules(&folder, &definition),
        };
        let wanted_artifacts = artifacts_dir.map(wanted_artifacts);
        let retention = Retention::of(self, &plan, &definition, &identity)?;
        clock.lap("prepare", &[]);

        let work = |lifetime| Purpose::work(lifetime, identity.clone(), &plan.spec.caller);
        let RunningVm { supervisor: vm, times } = if let Some(retention) = &retention {
            self.context.check_not_cancelled()?;
            let (boot, owner) = draft.keep(&self.context)?;
            folder = boot.folder.clone();
            let started = boot.launch(&self.context, || Ok(owner), work(Lifetime::Attached));
            started.inspect_err(|_| retention.discard_unless_asked_to_keep())?
        } else {
            draft.launch_throwaway(&self.context, work(Lifetime::Throwaway))?
        };
        // Setup runs in the command's own boot, so what it leaves running or in memory is there for the command.
        if let Err(error) =
            self.context.provision(&plan, &folder, &definition, vm.clone(), exec.timeout.map(|time| time.0))
        {
            drop(vm);
            retention.inspect(Retention::discard);
            return Err(error);
        }
        clock.lap("processes", &times.phases());

        let mut process = Process::start(vm.clone(), &command, exec, self.context.cancel.as_ref())?;
        process.transcript = retention.is_some().then(|| Transcript::new(&folder, identity));
        Ok(Run {
            process,
            vm,
            clock,
            folder,
            backend,
            image,
            resources: definition.resources,
            wanted_artifacts,
            retention,
        })
    }

    /// A guest with no command, for as long as its supervisor's handle is kept.
    pub(crate) fn idle_guest(&self, spec: &Spec, is_durable: bool) -> Result<(Arc<Supervisor>, Workspace)> {
        let plan = Plan::new(self.context.for_plans(), spec, &[], "perf")?;
        let draft = self.context.draft(&plan, true)?;
        let Event { identity, detail, .. } = draft.boot.record.event.clone();
        let purpose = Purpose::Work { lifetime: Lifetime::Throwaway, is_durable, identity, detail };
        Ok((draft.launch_throwaway(&self.context, purpose)?.supervisor, self.workspace(&plan.name)?))
    }
}

/// Returns the folder for artifacts, which is made now so that the command's work cannot be lost for want of it.
fn check_run(plan: &Plan, exec: &Exec) -> Result<Option<PathBuf>> {
    if exec.attachment != Attachment::Attached {
        return Err(Error::invalid("a run cannot be detached", "Create a workspace, and start it."));
    }
    let Some(folder) = &plan.spec.artifacts_dir else { return Ok(None) };
    if plan.artifacts.is_empty() && plan.snapshot.is_none() {
        return Err(Error::invalid(
            "--artifacts-dir was given, but no output",
            "Declare one with --artifact NAME=/guest/path.",
        ));
    }
    std::fs::create_dir_all(folder).cannot(format_args!("create --artifacts-dir {}", folder.display()))?;
    Ok(Some(folder.clone()))
}

impl Run {
    /// Waits for the command, discarding any output not yet read, and ends the VM.
    pub fn wait(self) -> Result<Summary> {
        let Self {
            mut process,
            vm,
            mut clock,
            folder,
            backend,
            image,
            resources,
            wanted_artifacts,
            retention,
        } = self;
        let exit = process.finish();
        drop(process);
        clock.lap("command", &[]);
        let collect =
            |WantedArtifacts { outputs, folder, rules }| Agent(&*vm).collect(&outputs, &folder, rules);
        let artifacts = wanted_artifacts.filter(|_| exit.is_ok()).map_or(Ok(Vec::new()), collect);
        let settled =
            retention.as_ref().map(|retention| retention.settle(exit.is_ok().then_some(&*vm), &folder));
        let denials = folder.denials();
        let stop_request = StopRequest::after_command(exit.clone().map(|exit| exit.status.code()));
        let (final_state, finished) = (stop_request.state, vm.finish(stop_request));
        let concluded = retention.zip(settled).map(|(retention, settled)| retention.conclude(settled));
        let (exit, artifacts, (kept, synced)) =
            (exit?, finished.and(artifacts)?, concluded.transpose()?.unwrap_or_default());
        clock.lap("cleanup", &[]);
        let (isolation, phases) = (backend.isolation(), clock.laps);
        Ok(Summary {
            workspace: folder.name().into(),
            backend,
            isolation,
            image,
            resources,
            exit,
            final_state,
            artifacts,
            denials,
            kept,
            synced,
            phases,
        })
    }

    /// Waits for the command, keeps its output, and ends the VM.
    pub fn collect(mut self) -> Result<Output> {
        let [stdout, stderr] = self.process.capture();
        Ok(Output { summary: self.wait()?, stdout, stderr })
    }
}

impl Deref for Run {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Run {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
