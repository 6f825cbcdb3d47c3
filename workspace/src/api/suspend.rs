//! Suspending a workspace, and waking it.

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use super::status::Status;
use super::workspace::Workspace;
use crate::config::Backend;
use crate::spec::Start;
use crate::state::{State, WorkspaceDir};
use crate::vm::{ControlClient, Request, cannot_suspend_emulated};
use crate::{Error, ErrorKind, Result};

/// How often to look whether another caller has finished waking a workspace.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Settings for [`Workspace::suspend`].
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Suspend {
    /// Save its memory even though secrets were delivered into that
    #[arg(long)]
    include_secrets: bool,
}

impl Suspend {
    /// Saves its memory even though secrets were delivered into that.
    pub fn include_secrets(self, include_secrets: bool) -> Self {
        Self { include_secrets }
    }
}

impl Workspace {
    /// Saves the workspace's memory, and ends its VM. The next command, copy, SSH session or connection to a
    /// published port wakes it, with its programs running. Commands that are attached now are ended.
    pub fn suspend(&self, options: &Suspend) -> Result<Status> {
        let control = self.control_client("suspend")?;
        control.folder.quarantine().check_allows(control.verb)?;
        let (record, _) = control.folder.observe()?;
        if record.state() == State::Suspended {
            return self.status();
        }
        if record.event.identity.backend == Backend::Emulated {
            return Err(cannot_suspend_emulated());
        }
        if !options.include_secrets && record.memory_holds_secrets(&control.folder.definition()?) {
            let message =
                format!("cannot suspend {}, because secrets were delivered into its memory", self.name);
            let remedy = "Add --include-secrets to write them to the host's disk, or halt it.";
            return Err(Error::new(ErrorKind::Conflict, message, remedy));
        }

        control.require_own_release()?;
        let request = Request::Suspend(self.event(&control, State::Suspended, "it was suspended")?);
        // On success the supervisor exits and gives no reply.
        match control.command::<()>(&request) {
            Err(error)
                if control.folder.record()?.suspension.is_none()
                    && control.folder.record()?.boot == record.boot =>
            {
                Err(error)
            }
            _ => self.status(),
        }
    }

    /// A client for a guest that is about to be used. It is woken if it is suspended, and is not suspended for being
    /// idle while the client lasts.
    pub(crate) fn running_guest(&self, verb: &'static str) -> Result<Arc<ControlClient>> {
        let control = ControlClient::in_use(self.folder()?, verb);
        // Whoever suspends a workspace can cancel its calls first, so that none wakes it again.
        if self.context.cancel.is_some() && control.folder.record()?.state() == State::Suspended {
            self.context.check_not_cancelled()?;
        }
        self.wake(&control.folder, verb)?;
        Ok(Arc::new(control))
    }

    /// Does nothing unless the workspace is suspended, or being woken. A quarantined one is left as it is.
    pub(crate) fn wake(&self, folder: &WorkspaceDir, verb: &str) -> Result<()> {
        let is_suspended = || folder.record().map(|record| record.state() == State::Suspended);
        loop {
            let (record, _) = folder.observe()?;
            match record.state() {
                State::Starting if record.suspension.is_some() => std::thread::sleep(POLL_INTERVAL),
                State::Suspended if !folder.quarantine().is_set() => match folder.locks().own(verb) {
                    _ if !is_suspended()? => {}
                    owner => {
                        return self.context.start(folder, owner?, &self.caller, &Start::default()).map(drop);
                    }
                },
                _ => return Ok(()),
            }
        }
    }
}
