//! Pausing and resuming a workspace.

use super::status::Status;
use super::workspace::Workspace;
use crate::Result;
use crate::state::{Event, State};
use crate::vm::Request;

impl Workspace {
    /// Stops the workspace's vCPUs and devices. It keeps its memory, and its connections wait.
    pub fn pause(&self) -> Result<Status> {
        self.change_state("pause", State::Paused, "it was paused", Request::Pause)
    }

    /// Resumes a paused workspace or wakes a suspended one, and corrects its clock. One that is running is left as it is.
    pub fn resume(&self) -> Result<Status> {
        let _in_use = self.running_guest("resume")?;
        self.change_state("resume", State::Running, "it was resumed", Request::Resume)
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
