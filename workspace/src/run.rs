//! One command in a VM of its own, which ends with it.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use protocol::exec::Attachment;
use protocol::tree::Rules;

use crate::error::Cannot;
use crate::process::{BootTimes, Opening, Supervisor, Tenure, Verdict};
use crate::spec::Plan;
use crate::state::{Folder, Transcript};
use crate::workspace::{Agent, Boot, Draft, Purpose, Resumption, Tenancy};
use crate::{Backend, Collected, Error, Exec, Exit, Host, ImageInfo, Isolation, Output, Process, Resources};
use crate::{Decision, Diff, Event, Result, Spec, State, Workspace};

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
    folder: Folder,
    backend: Backend,
    image: ImageInfo,
    resources: Resources,
    harvest: Option<Harvest>,
    tenancy: Option<Tenancy>,
}

/// Outputs to collect at the end.
struct Harvest {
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
        let plan = Plan::new(self, spec, &exec.argv, "run")?;
        let exec = &self.bound_exec(exec)?;
        let artifacts_dir = check_run(&plan, exec)?;
        let mut draft = self.draft(&plan, true)?;
        let image = draft
            .image
            .take()
            .ok_or_else(|| Error::invalid("a run needs an image", "Create a workspace instead."))?;
        let (definition, identity) = (draft.definition.clone(), draft.record.event.identity.clone());
        let command = definition.command(
            &plan.name,
            &plan.spec.argv(&draft.config, &exec.argv, &definition.shell)?,
            exec,
            &*self.progress,
        )?;
        let (backend, mut folder) = (draft.selected.backend(), Folder::at(draft.scratch.path()));
        let harvest = |to| Harvest {
            outputs: definition.artifacts.clone(),
            folder: to,
            rules: self.copy_rules(&folder, &definition),
        };
        let harvest = artifacts_dir.map(harvest);
        let tenancy = Tenancy::of(self, &plan, &definition, &identity)?;
        clock.lap("prepare", &[]);

        let (vm, times) = if let Some(tenancy) = &tenancy {
            self.check_wanted()?;
            let owner = self.keep(draft.scratch, draft.record)?;
            folder = self.kept_folder(&plan.name);
            tenancy.start(&folder, owner, plan.spec.cold)?
        } else {
            self.boot_throwaway(&plan, draft, Purpose::ThrowawayWork)?
        };
        // Setup runs in the command's own boot, so what it leaves running or in memory is there for the command.
        if let Err(error) = self.provision(&plan, &folder, &definition, vm.clone(), exec.timeout) {
            drop(vm);
            tenancy.inspect(Tenancy::discard);
            return Err(error);
        }
        clock.lap("processes", &times.phases());

        let mut process = Process::start(vm.clone(), &command, exec, self.cancel.as_ref())?;
        process.transcript = tenancy.is_some().then(|| Transcript::new(&folder, identity));
        Ok(Run {
            process,
            vm,
            clock,
            folder,
            backend,
            image,
            resources: definition.resources,
            harvest,
            tenancy,
        })
    }

    /// A guest with no command, for as long as its supervisor's handle is kept.
    pub(crate) fn idle_guest(&self, spec: &Spec, flushes: bool) -> Result<(Arc<Supervisor>, Workspace)> {
        let plan = Plan::new(self, spec, &[], "perf")?;
        let purpose = if flushes { Purpose::Work } else { Purpose::ThrowawayWork };
        Ok((self.boot_throwaway(&plan, self.draft(&plan, true)?, purpose)?.0, self.workspace(&plan.name)?))
    }

    fn boot_throwaway(
        &self,
        plan: &Plan,
        draft: Draft,
        purpose: Purpose,
    ) -> Result<(Arc<Supervisor>, BootTimes)> {
        let Draft { scratch, definition, record, selected, kernel, base, memory, .. } = draft;
        let (folder, definition, resources) =
            (&Folder::at(scratch.path()), &definition, definition.resources);
        let (Event { identity, detail, .. }, kernel_sha256) = (record.event.clone(), record.kernel_sha256);
        let init_sha256 = record.init_sha256;
        let opening = Opening { record, identity, detail, kernel_sha256, init_sha256, ttl: definition.ttl };
        let (is_cold, resumption) = (plan.spec.cold, Resumption { memory, secrets: Vec::new() });
        let boot =
            Boot { folder, definition, selected, kernel, base, resources, purpose, is_cold, resumption };
        boot.launch(self, || Ok(scratch.give_away()), Tenure::Throwaway, Some(opening))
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
        let Self { mut process, vm, mut clock, folder, backend, image, resources, harvest, tenancy } = self;
        let exit = process.finish();
        drop(process);
        clock.lap("command", &[]);
        let collect = |Harvest { outputs, folder, rules }| Agent(&*vm).collect(&outputs, &folder, rules);
        let artifacts = harvest.filter(|_| exit.is_ok()).map_or(Ok(Vec::new()), collect);
        let settled = tenancy.as_ref().map(|tenancy| tenancy.settle(exit.is_ok().then_some(&*vm), &folder));
        let denials = folder.denials();
        let verdict = Verdict::after_command(exit.clone().map(|exit| exit.status.code()));
        let (final_state, finished) = (verdict.state, vm.finish(verdict));
        let concluded = tenancy.zip(settled).map(|(tenancy, settled)| tenancy.conclude(settled));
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
