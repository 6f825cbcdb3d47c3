//! Pausing, resuming and quarantining a workspace.

use std::time::Duration;

use super::status::Status;
use super::workspace::Workspace;
use crate::Result;
use crate::state::{Event, State};
use crate::vm::Request;

/// After this, a supervisor that has not frozen its guest is killed.
const QUARANTINE_TIMEOUT: Duration = Duration::from_secs(10);

impl Workspace {
    /// Stops the workspace's vCPUs and devices. It keeps its memory, and its connections wait.
    pub fn pause(&self) -> Result<Status> {
        self.change_state("pause", State::Paused, "it was paused", Request::Pause)
    }

    /// Resumes a paused workspace, and corrects its clock. One that is running is left as it is.
    pub fn resume(&self) -> Result<Status> {
        self.change_state("resume", State::Running, "it was resumed", Request::Resume)
    }

    /// Freezes the workspace, closes all its connections, and marks it until it is [released](Self::release).
    /// Its status, logs, events and files can still be read, and its VM can be ended.
    pub fn quarantine(&self) -> Result<Status> {
        let control = self.control_client("quarantine")?;
        let event = self.event(&control, State::Quarantined, "it was quarantined")?;
        let request_freeze =
            || control.ask::<()>(&Request::Quarantine(event.clone()), Some(QUARANTINE_TIMEOUT));

        // The guest is frozen before anything is written. A VM refuses to start once the mark is set, and the
        // second request reaches one that started just before.
        if !matches!(request_freeze(), Ok(Ok(()))) {
            let marked = control.folder.quarantine().set(&event);
            if request_freeze().is_err() && control.folder.state()?.is_live() {
                let stop_request = self.stop_request(
                    &control,
                    State::Stopped,
                    "it could not be frozen, and was killed",
                    None,
                )?;
                self.end_vm(&control, &stop_request)?;
            }
            marked?;
        }
        self.status()
    }

    /// Lifts the quarantine. A VM that is still live is then paused, and stays cut off until it is resumed.
    pub fn release(&self) -> Result<Status> {
        self.context.policy.check_trusted("releasing a quarantine")?;
        let control = self.control_client("release")?;
        let state = control.folder.state()?;
        control.folder.quarantine().release(&self.event(&control, state, "its quarantine was lifted")?)?;
        self.status()
    }

    fn change_state(
        &self,
        verb: &'static str,
        state: State,
        what: &str,
        request: fn(Event) -> Request,
    ) -> Result<Status> {
        let control = self.control_client(verb)?;
        control.folder.quarantine().check_allows(verb)?;
        control.command::<()>(&request(self.event(&control, state, what)?))?;
        self.status()
    }
}
