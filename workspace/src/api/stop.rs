//! Ending a workspace's VM, and removing the workspace.

use std::time::Duration;

use base::ScratchFolder;
use protocol::agent::AgentRequest;

use super::status::Status;
use super::workspace::Workspace;
use crate::guest::Agent;
use crate::state::{Event, Journal, KillNote, Record, State, WorkspaceDir};
use crate::vm::{ControlClient, StopRequest};
use crate::{Error, ErrorKind, Result};

/// Longer than the time that a supervisor gives its guest to shut down.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(120);

/// A supervisor that has not ended its VM this long after a kill request is killed itself.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

const SYNC_BEFORE_KILL: Duration = Duration::from_secs(3);

impl Workspace {
    /// Sends every process the image's StopSignal, kills what is left after 10 s, writes out the
    /// disks and ends the VM. It is then `Halted`. One that is suspended is woken for that, and any other that is not
    /// live is left as it is.
    pub fn halt(&self) -> Result<Status> {
        self.end_and_report(State::Halted, "it was halted", Some(StopRequest::GRACE))
    }

    /// Shuts the workspace down as [`halt`](Self::halt) does, but leaves it `Stopped`.
    pub fn stop(&self) -> Result<Status> {
        self.end_and_report(State::Stopped, "it was stopped", Some(StopRequest::GRACE))
    }

    /// Gives a running guest up to 3 s to flush its disks, and then ends the VM whatever the guest is doing. A
    /// suspended workspace loses its saved memory.
    pub fn kill(&self) -> Result<Status> {
        self.try_to_flush_disks();
        self.end_and_report(State::Stopped, "it was killed", None)
    }

    /// Removes the workspace and its disks. A live one is halted first, or killed with `force`. Returns
    /// false if there was no such workspace. Only `force` removes one that is quarantined, or that holds
    /// [unsynced work](Self::check_no_unsynced_work).
    pub fn delete(&self, force: bool) -> Result<bool> {
        self.remove(force, force)
    }

    pub(crate) fn remove(&self, force: bool, discards_work: bool) -> Result<bool> {
        let control = match self.control_client("delete") {
            Ok(control) => control,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            Err(error) => return Err(error),
        };
        let overrides_quarantine = force && self.context.policy.limits().is_none();
        let check_quarantine =
            || if overrides_quarantine { Ok(()) } else { control.folder.quarantine().check_allows("delete") };
        check_quarantine()?;

        // A refusal leaves it running. If its guest does not answer, its disks are checked once it has halted.
        if !discards_work
            && control.folder.observe().is_ok_and(|(record, _)| record.state() == State::Running)
        {
            self.check_no_unsynced_work_while_running(&control)?;
        }

        let ends_with_its_vm = control.folder.ends_with_its_vm();
        let (state, grace) =
            if force { (State::Stopped, None) } else { (State::Halted, Some(StopRequest::GRACE)) };
        match self.stop_request(&control, state, "it is being deleted", grace) {
            Ok(stop_request) => self.end_vm(&control, &stop_request)?,
            // Leave a later release's workspace alone. One with a damaged record must still be removable.
            Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
            Err(_) => self.caller.check().and_then(|()| control.folder.locks().kill_supervisor())?,
        }

        let owner = match control.folder.locks().own("delete") {
            Ok(owner) => owner,
            // A temporary run removes itself as it ends.
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(ends_with_its_vm),
            Err(error) => return Err(error),
        };
        // It may have been quarantined while it halted, and its programs may have written more.
        check_quarantine()?;
        if !discards_work {
            self.context.check_no_unsynced_work(&control.folder, &owner, None)?;
        }
        control.folder.dismiss_waker();
        self.context.state.remove_atomically(control.folder.path(), Some(owner))?;
        Ok(true)
    }

    /// Gives a running guest a moment to flush its disks. A failure must not hold up the kill.
    fn try_to_flush_disks(&self) {
        if let Ok(control) = self.control_client("kill")
            && control.folder.observe().is_ok_and(|(record, _)| record.state() == State::Running)
            && let Err(error) = Agent(&*control).ask::<()>(&AgentRequest::Sync, SYNC_BEFORE_KILL)
        {
            log::debug!("the disks were not written out before the kill ({:?}): {error}", error.kind());
        }
    }

    fn end_and_report(&self, state: State, what: &str, grace: Option<Duration>) -> Result<Status> {
        let control = self.control_client("end")?;
        let stop_request = self.stop_request(&control, state, what, grace)?;
        if grace.is_some() {
            self.wake(&control.folder, "end").map_err(|error| {
                let remedy = format!(
                    "{} `microagent kill {}` discards its saved memory.",
                    error.remediation(),
                    self.name
                );
                Error::new(error.kind(), error.about("it must be woken to be shut down"), remedy)
            })?;
        }
        let was_live = control.folder.state()?.is_live();
        // A temporary run has no folder to read once it has ended.
        let last_seen = if control.folder.ends_with_its_vm() { Some(self.status()?) } else { None };

        self.end_vm(&control, &stop_request)?;
        if let Some(identity) = &stop_request.identity
            && control.folder.record().is_ok_and(|record| record.state() == State::Suspended)
        {
            let owner = control.folder.locks().own("end")?;
            Journal::open(&control.folder)?.discard_suspension(identity, &stop_request.detail)?;
            if last_seen.is_some() && !control.folder.quarantine().is_set() {
                self.context.state.remove_atomically(control.folder.path(), Some(owner))?;
            }
        }
        let status = match last_seen {
            Some(status) => status.after(&stop_request),
            None => self.status()?,
        };
        let ended_by_this_call = was_live && Some(&status.event.identity) == stop_request.identity.as_ref();
        if status.state == State::Failed && grace.is_some() && ended_by_this_call {
            return Err(Error::invalid(
                &status.event.detail,
                "It is no longer running, and can be started again.",
            ));
        }
        Ok(status)
    }

    pub(crate) fn stop_request(
        &self,
        control: &ControlClient,
        state: State,
        what: &str,
        grace: Option<Duration>,
    ) -> Result<StopRequest> {
        let backend = control.folder.record()?.event.identity.backend;
        let identity = Some(self.identify(&control.folder.definition()?, backend)?);
        Ok(StopRequest { state, detail: self.caller.detail(what), grace, identity, is_final: true })
    }

    /// Returns once the VM that is live now has ended.
    pub(crate) fn end_vm(&self, control: &ControlClient, stop_request: &StopRequest) -> Result<()> {
        let ends_with_its_vm = control.folder.ends_with_its_vm();
        let timeout = if stop_request.grace.is_none() { KILL_TIMEOUT } else { SHUTDOWN_TIMEOUT };
        if !control.wait_for_end(Some(stop_request), Some(timeout))? {
            self.kill_unresponsive_supervisor(&control.folder, stop_request)?;
        }
        if !stop_request.is_final || ends_with_its_vm {
            return Ok(());
        }

        let (record, _) = control.folder.observe()?;
        if record.ended_on_request || !matches!(record.state(), State::Stopped | State::Failed) {
            return Ok(());
        }

        // It had ended by itself, and `supervise` may be about to start it again.
        match control.folder.locks().own("end") {
            // Ignore a failed write, since stopping has to work on a full disk.
            Ok(_owner) => {
                _ = control
                    .folder
                    .write_record(&Record { ended_on_request: true, ..control.folder.record()? })
            }
            Err(_) if control.folder.state()?.is_live() => return self.end_vm(control, stop_request),
            Err(_) => {}
        }
        Ok(())
    }

    /// Kills a supervisor that has not answered a kill request. For a graceful stop, this is an error instead.
    fn kill_unresponsive_supervisor(&self, folder: &WorkspaceDir, stop_request: &StopRequest) -> Result<()> {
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
        folder.locks().kill_supervisor()?;
        ScratchFolder::collect_abandoned(&self.context.state.runs_dir());
        Ok(())
    }
}
