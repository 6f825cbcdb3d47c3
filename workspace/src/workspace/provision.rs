//! What is done once in a new workspace's guest.

use std::sync::Arc;
use std::time::Duration;

use base::Amount;
use base::text::printable;
use vmm::console::Tail;

use super::Agent;
use crate::process::Guest;
use crate::spec::Plan;
use crate::state::{Definition, Folder};
use crate::{Error, Exec, Host, Process, Result};

/// Enough to show why a setup line failed.
const SETUP_LINES: usize = 20;

impl Host {
    /// Copies the plan's files in, and runs its setup lines.
    pub(crate) fn provision(
        &self,
        plan: &Plan,
        folder: &Folder,
        definition: &Definition,
        guest: Arc<dyn Guest>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        for file in &plan.spec.files {
            Agent(&*guest).place(file, &definition.user)?;
        }
        let (exec, mut log) = (Exec::default().timeout(timeout.unwrap_or_default()), folder.output());
        for line in &plan.spec.setup {
            let shown =
                format!("`{:.60}`", printable(line.to_string_lossy().lines().next().unwrap_or_default()));
            let _task = self.progress.begin(&format!("Running {shown}"), Amount::Unknown);
            let mut command =
                definition.command(&plan.name, &definition.shell_words(line), &exec, &*self.progress)?;
            // Setup is how a root that will be read-only gets what it needs.
            command.limits.read_only_root = false;
            let mut process = Process::start(guest.clone(), &command, &exec, self.cancel.as_ref())?;
            let mut tail = Tail::default();
            while let Some((_, bytes)) = process.read() {
                tail.push(bytes);
                let _ = log.append(bytes);
            }
            let exit = process.wait()?;
            if exit.status.code() != 0 {
                let said = exit
                    .status
                    .start_failure()
                    .map_or_else(|| tail.lines(SETUP_LINES), |reason| vec![reason.into()]);
                let denials = folder.denials().into_iter().map(|denial| format!("microagent: {denial}"));
                let said: String =
                    said.into_iter().chain(denials).map(|line| format!("\n  {line}")).collect();
                let message =
                    format!("the setup line {shown} ended with status {}{said}", exit.status.code());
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
