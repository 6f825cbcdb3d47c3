//! Quarantining a workspace, and releasing it.

use std::time::Duration;

use super::status::Status;
use super::workspace::Workspace;
use crate::Result;
use crate::state::State;
use crate::vm::Request;

/// After this, a supervisor that has not frozen its guest is killed.
const QUARANTINE_TIMEOUT: Duration = Duration::from_secs(10);

impl Workspace {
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
}
