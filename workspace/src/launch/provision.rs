//! What is done once in a new workspace's guest.

use std::sync::Arc;
use std::time::Duration;

use base::Amount;
use base::text::printable;
use vmm::console::Tail;

use super::boot::Purpose;
use super::context::Context;
use super::draft::Draft;
use crate::config::Exec;
use crate::error::Cannot;
use crate::guest::{Agent, Guest, Process};
use crate::spec::Plan;
use crate::state::{Definition, State, WorkspaceDir};
use crate::vm::StopRequest;
use crate::{Error, Result};

/// Enough to show why a setup line failed.
const SETUP_LINES: usize = 20;

impl Context {
    /// Makes the workspace of `plan`. If that has files or setup lines, a guest boots to apply them.
    pub fn create(&self, plan: &Plan) -> Result<()> {
        let Draft { scratch, boot, .. } = self.draft(plan, false)?;
        let record = boot.record.clone();
        // The image must stay until the workspace pins it.
        let _image = boot.base.try_clone().cannot("open the image")?;

        if plan.needs_provisioning() {
            let (folder, definition) = (boot.folder.clone(), boot.definition.clone());
            let vm = boot.launch(self, || scratch.share().cannot("share a lock"), Purpose::Setup)?.supervisor;
            self.provision(plan, &folder, &definition, vm.clone(), None)?;
            vm.finish(StopRequest::at_once(State::Stopped, "it is set up"))?;
        }
        self.check_not_cancelled()?;
        self.keep(scratch, record).map(drop)
    }

    /// Copies the plan's files in, and runs its setup lines.
    pub fn provision(
        &self,
        plan: &Plan,
        folder: &WorkspaceDir,
        definition: &Definition,
        guest: Arc<dyn Guest>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        for file in &plan.spec.copy {
            Agent(&*guest).place(file, &definition.user)?;
        }

        let exec = Exec::default().timeout(timeout.unwrap_or_default());
        let mut log = folder.output();
        for line in &plan.spec.setup {
            let shown = format!("`{:.60}`", printable(line.lossy().lines().next().unwrap_or_default()));
            let _task = self.progress.begin(&format!("Running {shown}"), Amount::Unknown);
            let mut command = definition.command(
                &plan.name,
                &definition.shell_argv(line.clone()),
                &exec,
                &*self.progress,
            )?;
            // Setup is how a root that will be read-only gets what it needs.
            command.limits.read_only_root = false;

            let mut process = Process::start(self.cancellable(guest.clone()), &command, &exec)?;
            let mut tail = Tail::default();
            while let Some((_, bytes)) = process.read() {
                tail.push(bytes);
                let _ = log.append(bytes);
            }

            let exit = process.wait()?;
            if exit.status.code() != 0 {
                let lines = match exit.status.start_failure() {
                    Some(reason) => vec![reason.into()],
                    None => tail.lines(SETUP_LINES),
                };
                let denials = folder.denials().into_iter().map(|denial| format!("microagent: {denial}"));
                let output: String =
                    lines.into_iter().chain(denials).map(|line| format!("\n  {line}")).collect();
                let message =
                    format!("the setup line {shown} ended with status {}{output}", exit.status.code());
                let remedy = match &exit.full_disk {
                    _ if exit.oom_killed => "Raise --memory.".into(),
                    Some(disk) => disk.to_string(),
                    None => "Correct it, and try again. Nothing was kept.".into(),
                };
                return Err(Error::invalid(message, remedy));
            }
        }
        Ok(())
    }
}
