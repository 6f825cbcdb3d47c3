//! One command in a VM of its own, which ends with it.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use protocol::exec::Attachment;
use protocol::tree::Rules;

use super::host::Host;
use super::keep_run::Retention;
use super::run_output::Output;
use super::workspace::Workspace;
use crate::assets::ImageInfo;
use crate::config::{Backend, Exec, Isolation, Resources};
use crate::error::Cannot;
use crate::guest::{Agent, Collected, Exit, Process, Transcript};
use crate::launch::{Purpose, RunningVm};
use crate::spec::{Plan, PlanKind, Spec};
use crate::state::{Decision, Event, State, WorkspaceDir};
use crate::sync::Diff;
use crate::vm::{Lifetime, Remains, StopRequest, SupervisorHandle};
use crate::{Error, Result};

/// What ran, and how it ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Summary {
    /// The workspace's name.
    pub workspace: String,
    /// The back end that ran it. This is never `Auto`.
    pub backend: Backend,
    /// What isolated the guest from the host.
    pub isolation: Isolation,
    /// The image that the guest booted from.
    pub image: ImageInfo,
    /// The guest's memory, CPUs and disk.
    pub resources: Resources,
    /// How the command ended.
    pub exit: Exit,
    /// The state that the workspace ended in.
    pub final_state: State,
    /// The outputs that were copied into [`Spec::artifacts_dir`].
    pub artifacts: Vec<Collected>,
    /// The first ten distinct denials by the egress rules.
    pub denials: Vec<Decision>,
    /// Whether the workspace still exists, because the caller asked or because it holds changes to a folder.
    pub kept: bool,
    /// The changes that [`Spec::sync`] applied to the host, or left out as conflicts.
    pub synced: Option<Diff>,
    pub(crate) phases: Vec<(&'static str, Duration)>,
}

/// A [`Process`] with a VM of its own. If this is dropped, or its process dies, the VM ends, and its
/// files are removed unless the spec says to [`keep`](Spec::keep) them or they may hold changes to a folder.
pub struct Run {
    process: Process,
    vm: Arc<SupervisorHandle>,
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
    /// Ends the phase `name`. The phases in `within` were its last part, and another process timed them.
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
        let mut plan = Plan::new(self.context.plan_context(), spec, &exec.argv, PlanKind::Run)?;
        let exec = &exec.within(&self.context.policy, &*self.context.progress)?;
        let artifacts_dir = check_run(&plan, exec)?;
        self.context.build_for(&mut plan, exec.timeout.map(|time| time.0))?;

        let mut draft = self.context.draft(&plan, true)?;
        draft.boot.has_blank_disk = plan.snapshot.is_none();
        let image = draft
            .image
            .take()
            .ok_or_else(|| Error::invalid("a run needs an image", "Create a workspace instead."))?;
        let definition = draft.boot.definition.clone();
        let identity = draft.boot.record.event.identity.clone();
        let command = definition.command(
            &plan.name,
            &plan.spec.argv(&draft.image_config, &exec.argv, &definition.shell)?,
            exec,
            &*self.context.progress,
        )?;

        let backend = draft.boot.selected.backend();
        let mut folder = draft.boot.folder.clone();
        let wanted_artifacts = artifacts_dir.map(|artifacts_dir| WantedArtifacts {
            outputs: definition.artifacts.clone(),
            folder: artifacts_dir,
            rules: self.context.copy_rules(&folder, &definition),
        });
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
            if let Some(retention) = retention {
                retention.discard();
            }
            return Err(error);
        }
        clock.lap("processes", &times.phases());

        let mut process = Process::start(self.context.cancellable(vm.clone()), &command, exec)?;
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

    /// Boots a guest that runs no command. It lives until the supervisor's handle is dropped.
    pub(crate) fn idle_guest(
        &self,
        spec: &Spec,
        is_durable: bool,
    ) -> Result<(Arc<SupervisorHandle>, Workspace)> {
        let plan = Plan::new(self.context.plan_context(), spec, &[], PlanKind::Benchmark)?;
        let draft = self.context.draft(&plan, true)?;
        let Event { identity, detail, .. } = draft.boot.record.event.clone();
        let purpose = Purpose::Work { lifetime: Lifetime::Throwaway, is_durable, identity, detail };
        Ok((draft.launch_throwaway(&self.context, purpose)?.supervisor, self.workspace(&plan.name)?))
    }
}

/// Checks a run's options. Creates and returns the artifacts folder now, so that a bad path cannot lose the
/// command's work.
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

        // These need the guest, so they come before the VM ends. Their errors wait until it has.
        let artifacts = match wanted_artifacts {
            Some(wanted) if exit.is_ok() => {
                Agent(&*vm).collect(&wanted.outputs, &wanted.folder, wanted.rules)
            }
            _ => Ok(Vec::new()),
        };
        let guest = exit.is_ok().then(|| vm.clone() as _);
        let outcome = retention.as_ref().map(|retention| retention.sync_and_check(guest, &folder));
        let denials = folder.denials();

        let stop_request = StopRequest::after_command(exit.clone().map(|exit| exit.status.code()));
        let final_state = stop_request.state;
        let (finished, retained) = match retention.zip(outcome) {
            Some((retention, outcome)) => {
                let finished = retention.end_vm(&vm, stop_request, &outcome);
                let is_removed = matches!(finished, Ok(Remains::Nothing));
                (finished, retention.keep_or_remove(outcome, is_removed))
            }
            None => (vm.finish(stop_request), Ok((false, None))),
        };

        let exit = exit?;
        finished?;
        let artifacts = artifacts?;
        let (kept, synced) = retained?;
        clock.lap("cleanup", &[]);
        Ok(Summary {
            workspace: folder.name().into(),
            backend,
            isolation: backend.isolation(),
            image,
            resources,
            exit,
            final_state,
            artifacts,
            denials,
            kept,
            synced,
            phases: clock.laps,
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
