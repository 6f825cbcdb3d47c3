//! Stopping a guest in its tracks: for a while, or until someone has looked at it.

use std::time::Duration;

use super::status::Status;
use super::workspace::Workspace;
use crate::Result;
use crate::state::{Event, State};
use crate::vm::Request;

/// After this, a supervisor that has not frozen its guest is killed.
const QUARANTINE_TIMEOUT: Duration = Duration::from_secs(10);

impl Workspace {
    /// Stops its vCPUs and devices. It keeps its memory, and its connections wait.
    pub fn pause(&self) -> Result<Status> {
        self.steer("pause", State::Paused, "it was paused", Request::Pause)
    }

    /// Lets it go on, with the true time. One that is running is left as it is.
    pub fn resume(&self) -> Result<Status> {
        self.steer("resume", State::Running, "it was resumed", Request::Resume)
    }

    /// Freezes it, breaks off all its connections, and marks it until it is [released](Self::release).
    /// Its status, logs, events and files can still be read, and its VM can be ended.
    pub fn quarantine(&self) -> Result<Status> {
        let remote = self.remote("quarantine")?;
        let event = self.event(&remote, State::Quarantined, "it was quarantined")?;
        let tell = || remote.ask::<()>(&Request::Quarantine(event.clone()), Some(QUARANTINE_TIMEOUT));
        // The guest is frozen before anything is written. One that starts after the mark refuses to, and
        // one that started just before is told again.
        if !matches!(tell(), Ok(Ok(()))) {
            let marked = remote.folder.quarantine().set(&event);
            if tell().is_err() && remote.folder.state()?.is_live() {
                let stop_request = self.stop_request(
                    &remote,
                    State::Stopped,
                    "it could not be frozen, and was killed",
                    None,
                )?;
                self.end(&remote, &stop_request)?;
            }
            marked?;
        }
        self.status()
    }

    /// Lifts its quarantine. If its VM is still there it is then paused, and stays cut off until it is resumed.
    pub fn release(&self) -> Result<Status> {
        self.context.policy.check_trusted("releasing a quarantine")?;
        let remote = self.remote("release")?;
        let state = remote.folder.state()?;
        remote.folder.quarantine().release(&self.event(&remote, state, "its quarantine was lifted")?)?;
        self.status()
    }

    fn steer(
        &self,
        verb: &'static str,
        state: State,
        what: &str,
        request: fn(Event) -> Request,
    ) -> Result<Status> {
        let remote = self.remote(verb)?;
        remote.folder.quarantine().check_allows(verb)?;
        remote.command::<()>(&request(self.event(&remote, state, what)?))?;
        self.status()
    }
}
