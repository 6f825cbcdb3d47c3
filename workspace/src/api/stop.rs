//! Ending a workspace's VM, and removing the workspace.

use std::time::Duration;

use base::LockedFolder;
use protocol::agent::AgentRequest;

use super::status::Status;
use super::workspace::Workspace;
use crate::guest::Agent;
use crate::state::{Event, KillNote, Record, State, WorkspaceDir};
use crate::vm::{ControlClient, StopRequest};
use crate::{Error, ErrorKind, Result};

/// More than a supervisor gives its guest to shut down.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(120);

/// After this, a supervisor that has not obeyed a kill is killed itself.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

const SYNC_BEFORE_KILL: Duration = Duration::from_secs(3);

impl Workspace {
    /// Sends every process the image's StopSignal, kills what is left after 10 s, writes out the
    /// disks and ends the VM. It is then `Halted`. One that is not live is left as it is.
    pub fn halt(&self) -> Result<Status> {
        self.end_and_report(State::Halted, "it was halted", Some(StopRequest::GRACE))
    }

    /// The same as [`halt`](Self::halt), but it is then `Stopped`.
    pub fn stop(&self) -> Result<Status> {
        self.end_and_report(State::Stopped, "it was stopped", Some(StopRequest::GRACE))
    }

    /// Gives a running guest up to 3 s to write out its disks, and then cuts its power, whatever it is doing.
    pub fn kill(&self) -> Result<Status> {
        self.try_to_write_out_disks();
        self.end_and_report(State::Stopped, "it was killed", None)
    }

    /// Removes it and its disks, after halting it if it is live, or with `force` killing it. Returns
    /// false if there was no such workspace. Only `force` removes one that is quarantined, or that holds
    /// [unsynced work](Self::check_no_unsynced_work).
    pub fn delete(&self, force: bool) -> Result<bool> {
        self.remove(force, force)
    }

    pub(crate) fn remove(&self, force: bool, discards_work: bool) -> Result<bool> {
        let absent_is = |found| {
            move |error: Error| if error.kind() == ErrorKind::NotFound { Ok(found) } else { Err(error) }
        };
        let remote = match self.remote("delete") {
            Ok(remote) => remote,
            Err(error) => return absent_is(false)(error),
        };
        let overrides = force && self.context.policy.limits().is_none();
        let may_go = || if overrides { Ok(()) } else { remote.folder.quarantine().check_allows("delete") };
        may_go()?;
        // A refusal leaves it running. If its guest does not answer, its disks are looked at once it has halted.
        if !discards_work && remote.folder.observe().is_ok_and(|(record, _)| record.state() == State::Running)
        {
            self.check_no_unsynced_work_while_running(&remote)?;
        }
        let (state, grace) =
            if force { (State::Stopped, None) } else { (State::Halted, Some(StopRequest::GRACE)) };
        match self.stop_request(&remote, state, "it is being deleted", grace) {
            Ok(stop_request) => self.end(&remote, &stop_request)?,
            // What a later release made is left to it, but a damaged record must not make it permanent.
            Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
            Err(_) => self.caller.check().and_then(|()| remote.folder.locks().kill_supervisor())?,
        }
        match remote.folder.locks().own("delete") {
            // It may have been quarantined while it halted, and its programs may have written more.
            Ok(owner) => may_go()
                .and_then(|()| {
                    if discards_work {
                        Ok(())
                    } else {
                        self.context.check_no_unsynced_work(&remote.folder, &owner, None)
                    }
                })
                .and_then(|()| self.context.state.remove_whole(remote.folder.path(), Some(owner)))
                .map(|()| true),
            // A run removes itself as it ends.
            Err(error) => absent_is(remote.folder.is_temporary())(error),
        }
    }

    /// Gives a running guest a moment to write out its disks. Nothing that goes wrong may hold up a kill.
    fn try_to_write_out_disks(&self) {
        if let Ok(remote) = self.remote("kill")
            && remote.folder.observe().is_ok_and(|(record, _)| record.state() == State::Running)
            && let Err(error) = Agent(&*remote).ask::<()>(&AgentRequest::Sync, SYNC_BEFORE_KILL)
        {
            log::debug!("the disks were not written out before the kill ({:?}): {error}", error.kind());
        }
    }

    fn end_and_report(&self, state: State, what: &str, grace: Option<Duration>) -> Result<Status> {
        let remote = self.remote("end")?;
        let stop_request = self.stop_request(&remote, state, what, grace)?;
        let was_live = remote.folder.state()?.is_live();
        let last_seen = remote.folder.is_temporary().then(|| self.status()).transpose()?;
        self.end(&remote, &stop_request)?;
        let status = match last_seen {
            Some(status) => status.after(&stop_request),
            None => self.status()?,
        };
        let is_ours = was_live && Some(&status.event.identity) == stop_request.identity.as_ref();
        if status.state == State::Failed && grace.is_some() && is_ours {
            return Err(Error::invalid(
                &status.event.detail,
                "It is no longer running, and can be started again.",
            ));
        }
        Ok(status)
    }

    pub(crate) fn stop_request(
        &self,
        remote: &ControlClient,
        state: State,
        what: &str,
        grace: Option<Duration>,
    ) -> Result<StopRequest> {
        let backend = remote.folder.record()?.event.identity.backend;
        let identity = Some(self.identify(&remote.folder.definition()?, backend)?);
        Ok(StopRequest { state, detail: self.caller.detail(what), grace, identity, is_final: true })
    }

    /// Returns once the VM that is live now has ended.
    pub(crate) fn end(&self, remote: &ControlClient, stop_request: &StopRequest) -> Result<()> {
        let timeout = if stop_request.grace.is_none() { KILL_TIMEOUT } else { SHUTDOWN_TIMEOUT };
        if !remote.await_end(Some(stop_request), Some(timeout))? {
            self.overrule(&remote.folder, stop_request)?;
        }
        if !stop_request.is_final || remote.folder.is_temporary() {
            return Ok(());
        }
        let (record, _) = remote.folder.observe()?;
        if record.ended_on_request || !matches!(record.state(), State::Stopped | State::Failed) {
            return Ok(());
        }
        // It had ended by itself, and `supervise` may be about to start it again.
        match remote.folder.locks().own("end") {
            // This must not fail the verb, which has to work on a full disk.
            Ok(_owner) => {
                _ = remote.folder.write_record(&Record { ended_on_request: true, ..remote.folder.record()? })
            }
            Err(_) if remote.folder.state()?.is_live() => return self.end(remote, stop_request),
            Err(_) => {}
        }
        Ok(())
    }

    /// Does for a supervisor that does not answer what a kill asks of it.
    fn overrule(&self, folder: &WorkspaceDir, stop_request: &StopRequest) -> Result<()> {
        let (None, Some(identity)) = (stop_request.grace, &stop_request.identity) else {
            let message = format!("the supervisor of {} does not answer", self.name);
            return Err(Error::new(
                ErrorKind::Transient,
                message,
                format!("End it with `microagent kill {}`.", self.name),
            ));
        };
        // A full disk must not keep it from being killed.
        let event = Event::new(identity, State::Stopped, &stop_request.detail);
        let _ =
            folder.record().and_then(|record| folder.write_kill_note(&KillNote { boot: record.boot, event }));
        folder
            .locks()
            .kill_supervisor()
            .map(|()| LockedFolder::collect_abandoned(&self.context.state.runs_dir()))
    }
}
