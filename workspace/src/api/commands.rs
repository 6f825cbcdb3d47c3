//! Commands in a running workspace.

use std::ffi::OsString;

use protocol::exec::Attachment;

use super::workspace::Workspace;
use crate::config::{Caller, Exec, Text};
use crate::guest::{ExecOutput, Process};
use crate::state::{Definition, DenialWatch, Event, State};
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
        if exec.argv.is_empty() {
            return Err(Error::invalid("there is no command to run", "Give one after the workspace's name."));
        }
        self.spawn_words(exec, |_| exec.argv.iter().map(Text::from).collect())
    }

    /// Starts `line` in the workspace's shell, with the settings of `exec` but not its words.
    pub fn spawn_line(&self, line: impl Into<OsString>, exec: &Exec) -> Result<Process> {
        self.spawn_words(exec, |definition| definition.shell_words(line))
    }

    /// Starts the workspace's shell, with the settings of `exec` but not its words.
    ///
    /// Given a terminal, it returns to the shell that [`Controller::detach`](crate::Controller::detach) last left
    /// with those settings, and starts with its recent output. A new one is then bash, if the image has that
    /// and the workspace names no other.
    pub fn connect(&self, exec: &Exec) -> Result<Process> {
        let attachment = if exec.terminal.is_some() { Attachment::Resumed } else { Attachment::Attached };
        self.spawn_words(&Exec { attachment, ..exec.clone() }.stdin(true), |definition| {
            if exec.terminal.is_some() && !definition.shell_was_given && definition.shell == "/bin/sh" {
                definition.shell_words(PREFER_BASH)
            } else {
                vec![(&definition.shell).into()]
            }
        })
    }

    fn spawn_words(&self, exec: &Exec, words: impl FnOnce(&Definition) -> Vec<Text>) -> Result<Process> {
        let remote = self.remote("run a command in")?;
        let exec = &exec.within(&self.context.policy, &*self.context.progress)?;
        let definition = remote.folder.definition()?;
        let command = definition.command(&self.name, &words(&definition), exec, &*self.context.progress)?;
        // An agent runs thousands of commands, so only those whose caller says who it is are recorded.
        if self.caller != Caller::default()
            && let (record, _) = remote.folder.observe()?
            && record.state() == State::Running
        {
            let identity = self.identify(&definition, record.event.identity.backend)?;
            let program = String::from_utf8_lossy(&command.argv[0]);
            let detail = self.caller.detail(&format!("exec {program:.200}"));
            remote.folder.log_event(&Event::new(&identity, State::Running, &detail))?;
        }
        let denials = DenialWatch(remote.folder.decisions().bookmark());
        let mut process = Process::start(remote, &command, exec, self.context.cancel.as_ref())?;
        process.denials = Some(denials);
        Ok(process)
    }
}
