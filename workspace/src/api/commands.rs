//! Commands in a running workspace.

use std::ffi::OsString;
use std::sync::Arc;

use protocol::agent::AgentRequest;
use protocol::exec::{Attachment, Command};

use super::workspace::Workspace;
use crate::config::{Caller, Exec, Text};
use crate::guest::{ExecOutput, FollowedJob, Process};
use crate::state::{Definition, DenialWatch, Event, State};
use crate::vm::ControlClient;
use crate::{Error, Result};

/// What `/bin/sh` runs for a person at a terminal, when the workspace names no shell.
const PREFER_BASH: &str = "command -v bash > /dev/null && exec bash; exec /bin/sh";

impl Workspace {
    /// Runs a command to its end, and collects its output. Any number can run at once.
    pub fn exec(&self, exec: &Exec) -> Result<ExecOutput> {
        self.spawn(exec)?.collect()
    }

    /// Starts a command, whose streams are then the caller's to handle.
    pub fn spawn(&self, exec: &Exec) -> Result<Process> {
        self.spawn_argv(exec, |_| exec.argv.iter().map(Text::from).collect())
    }

    /// Starts `line` in the workspace's shell, with the settings of `exec` but not its arguments.
    pub fn spawn_line(&self, line: impl Into<OsString>, exec: &Exec) -> Result<Process> {
        self.spawn_argv(exec, |definition| definition.shell_argv(line))
    }

    /// Starts the workspace's shell, with the settings of `exec` but not its arguments.
    ///
    /// With a terminal, this reattaches to the shell with those settings that
    /// [`Controller::detach`](crate::Controller::detach) last left, and replays its recent output. If there is none,
    /// the new shell is bash, provided that the image has it and the workspace names no other.
    pub fn connect(&self, exec: &Exec) -> Result<Process> {
        let attachment = if exec.terminal.is_some() { Attachment::Resumed } else { Attachment::Attached };
        self.spawn_argv(&Exec { attachment, ..exec.clone() }.stdin(true), |definition| {
            if exec.terminal.is_some() && !definition.shell_was_given && definition.shell == "/bin/sh" {
                definition.shell_argv(PREFER_BASH)
            } else {
                vec![(&definition.shell).into()]
            }
        })
    }

    /// Starts a command as a job, and follows it from its first byte. The job keeps `note`, for whoever finds it later.
    /// If the command cannot start, the first item is an error, which is `NotFound` for a missing program.
    pub fn spawn_job(&self, exec: &Exec, note: &str) -> Result<FollowedJob> {
        let (control, command) =
            self.prepare_command(exec, |_| exec.argv.iter().map(Text::from).collect())?;
        FollowedJob::begin(
            self.context.cancellable(control),
            &AgentRequest::StartJob(command, note.into()),
            0,
        )
    }

    fn spawn_argv(&self, exec: &Exec, argv: impl FnOnce(&Definition) -> Vec<Text>) -> Result<Process> {
        let (control, command) = self.prepare_command(exec, argv)?;
        let denials = DenialWatch(control.folder.decisions().bookmark());
        let mut process = Process::start(self.context.cancellable(control), &command, exec)?;
        process.denials = Some(denials);
        Ok(process)
    }

    fn prepare_command(
        &self,
        exec: &Exec,
        argv: impl FnOnce(&Definition) -> Vec<Text>,
    ) -> Result<(Arc<ControlClient>, Command)> {
        let control = self.running_guest("run a command in")?;
        let exec = &exec.within(&self.context.policy, &*self.context.progress)?;
        let definition = control.folder.definition()?;
        let argv = argv(&definition);
        if argv.is_empty() {
            return Err(Error::invalid("there is no command to run", "Give one after the workspace's name."));
        }
        let command = definition.command(&self.name, &argv, exec, &*self.context.progress)?;

        // An agent runs thousands of commands, so only those whose caller says who it is are recorded.
        if self.caller != Caller::default()
            && let (record, _) = control.folder.observe()?
            && record.state() == State::Running
        {
            let identity = self.identify(&definition, record.event.identity.backend)?;
            let program = String::from_utf8_lossy(&command.argv[0]);
            let detail = self.caller.detail(&format!("exec {program:.200}"));
            control.folder.log_event(&Event::new(&identity, State::Running, &detail))?;
        }
        Ok((control, command))
    }
}
