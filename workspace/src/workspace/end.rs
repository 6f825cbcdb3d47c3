//! Ending a workspace's VM, and removing the workspace.

use std::time::Duration;

use base::LockedFolder;

use crate::process::{Remote, Verdict};
use crate::state::{Folder, Record, Warrant};
use crate::{Error, ErrorKind, Event, Result, State, Status, Workspace};

/// More than a supervisor gives its guest to shut down.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(120);

/// After this, a supervisor that has not obeyed a kill is killed itself.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

impl Workspace {
    /// Sends every process the image's StopSignal, kills what is left after 10 s, writes out the
    /// disks and ends the VM. It is then `Halted`. One that is not live is left as it is.
    pub fn halt(&self) -> Result<Status> {
        self.end_and_report(State::Halted, "it was halted", Some(Verdict::GRACE))
    }

    /// The same as [`halt`](Self::halt), but it is then `Stopped`.
    pub fn stop(&self) -> Result<Status> {
        self.end_and_report(State::Stopped, "it was stopped", Some(Verdict::GRACE))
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

    pub(super) fn remove(&self, force: bool, discards_work: bool) -> Result<bool> {
        let absent_is = |found| {
            move |error: Error| if error.kind() == ErrorKind::NotFound { Ok(found) } else { Err(error) }
        };
        let remote = match self.remote("delete") {
            Ok(remote) => remote,
            Err(error) => return absent_is(false)(error),
        };
        let overrides = force && self.host.fence.is_none();
        let may_go = || if overrides { Ok(()) } else { remote.folder.check_not_quarantined("delete") };
        may_go()?;
        // A refusal leaves it running. If its guest does not answer, its disks are looked at once it has halted.
        if !discards_work && remote.folder.observe().is_ok_and(|(record, _)| record.state() == State::Running)
        {
            self.check_no_unsynced_work_while_running(&remote)?;
        }
        let (state, grace) =
            if force { (State::Stopped, None) } else { (State::Halted, Some(Verdict::GRACE)) };
        match self.verdict(&remote, state, "it is being deleted", grace) {
            Ok(verdict) => self.end(&remote, &verdict)?,
            // What a later release made is left to it, but a damaged record must not make it permanent.
            Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
            Err(_) => self.caller.check().and_then(|()| remote.folder.kill_supervisor())?,
        }
        match remote.folder.own("delete") {
            // It may have been quarantined while it halted, and its programs may have written more.
            Ok(owner) => may_go()
                .and_then(
                    |()| if discards_work { Ok(()) } else { self.check_no_unsynced_work_as(&owner, None) },
                )
                .and_then(|()| self.host.remove_whole(remote.folder.path(), Some(owner)))
                .map(|()| true),
            // A run removes itself as it ends.
            Err(error) => absent_is(remote.folder.is_temporary())(error),
        }
    }

    fn end_and_report(&self, state: State, what: &str, grace: Option<Duration>) -> Result<Status> {
        let remote = self.remote("end")?;
        let verdict = self.verdict(&remote, state, what, grace)?;
        let was_live = remote.folder.observe()?.0.state().is_live();
        let last_seen = remote.folder.is_temporary().then(|| self.status()).transpose()?;
        self.end(&remote, &verdict)?;
        let status = match last_seen {
            Some(status) => status.after(&verdict),
            None => self.status()?,
        };
        let is_ours = was_live && Some(&status.event.identity) == verdict.identity.as_ref();
        if status.state == State::Failed && grace.is_some() && is_ours {
            return Err(Error::invalid(
                &status.event.detail,
                "It is no longer running, and can be started again.",
            ));
        }
        Ok(status)
    }

    pub(super) fn verdict(
        &self,
        remote: &Remote,
        state: State,
        what: &str,
        grace: Option<Duration>,
    ) -> Result<Verdict> {
        let backend = remote.folder.record()?.event.identity.backend;
        let identity = Some(self.identify(&remote.folder.definition()?, backend)?);
        Ok(Verdict { state, detail: self.caller.detail(what), grace, identity, is_final: true })
    }

    /// Returns once the VM that is live now has ended.
    pub(super) fn end(&self, remote: &Remote, verdict: &Verdict) -> Result<()> {
        let patience = if verdict.grace.is_none() { KILL_TIMEOUT } else { SHUTDOWN_TIMEOUT };
        if !remote.await_end(Some(verdict), Some(patience))? {
            self.overrule(&remote.folder, verdict)?;
        }
        if !verdict.is_final || remote.folder.is_temporary() {
            return Ok(());
        }
        let (record, _) = remote.folder.observe()?;
        if record.ended_on_request || !matches!(record.state(), State::Stopped | State::Failed) {
            return Ok(());
        }
        // It had ended by itself, and `supervise` may be about to start it again.
        match remote.folder.own("end") {
            // This must not fail the verb, which has to work on a full disk.
            Ok(_owner) => {
                _ = remote.folder.write_record(&Record { ended_on_request: true, ..remote.folder.record()? })
            }
            Err(_) if remote.folder.observe()?.0.state().is_live() => return self.end(remote, verdict),
            Err(_) => {}
        }
        Ok(())
    }

    /// Does for a supervisor that does not answer what a kill asks of it.
    fn overrule(&self, folder: &Folder, verdict: &Verdict) -> Result<()> {
        let (None, Some(identity)) = (verdict.grace, &verdict.identity) else {
            let message = format!("the supervisor of {} does not answer", self.name);
            return Err(Error::new(
                ErrorKind::Transient,
                message,
                format!("End it with `microagent kill {}`.", self.name),
            ));
        };
        // A full disk must not keep it from being killed.
        let event = Event::new(identity, State::Stopped, &verdict.detail);
        let _ =
            folder.record().and_then(|record| folder.write_warrant(&Warrant { boot: record.boot, event }));
        folder.kill_supervisor().map(|()| LockedFolder::collect_abandoned(&self.host.runs_dir()))
    }
}
