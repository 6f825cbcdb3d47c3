//! One sandbox: the calls that use it, and its changes of state.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use axum::http::StatusCode;
use microagent::{Cancel, Host, Job, Start, State, Suspend, Workspace};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::call::{Call, parse};
use super::control::Samples;
use super::envd::Watchers;
use super::error::{ApiError, Result};
use super::interpreter::Contexts;
use super::record::{NOTE, Record};

/// How long a call waits for another's change of state.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(120);

/// One that resumes by itself runs for at least this long, so that the call which woke it can finish.
const MIN_RESUMED_TIME: Duration = Duration::from_secs(300);

/// The guest gives its jobs' notes, so their length is bounded here.
const MAX_NOTES_LEN: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// An earlier server left it, and its workspace may need a start.
    Inherited,
    Known,
    Removed,
}

pub struct Sandbox {
    pub id: String,
    host: Host,
    record: Mutex<Record>,
    /// Held for the whole of each change of state.
    phase: Mutex<Phase>,
    /// The calls that are using the guest, which a pause or a kill ends.
    calls: Mutex<HashMap<u64, Cancel>>,
    calls_begun: AtomicU64,
    /// After a failure to enforce its deadline, the time of the next try.
    pub next_try: Mutex<Option<Instant>>,
    pub watchers: Watchers,
    pub contexts: Contexts,
    pub samples: Samples,
}

/// A running sandbox, for the length of one call.
pub struct Entered<'a> {
    pub sandbox: &'a Sandbox,
    pub workspace: Workspace,
    number: u64,
}

impl Entered<'_> {
    /// The PID, the handle and the note of each running job whose note is a `T`.
    pub fn jobs_with_note<T: DeserializeOwned>(&self) -> Result<Vec<(u32, Job, T)>> {
        let (mut found, mut bytes) = (Vec::new(), 0);
        for status in self.workspace.jobs()?.into_iter().filter(|job| job.exit_code.is_none()) {
            let job = self.workspace.job(&status.id)?;
            let text = job.note()?;
            bytes += text.len();
            if bytes > MAX_NOTES_LEN {
                return Err(ApiError::invalid("the sandbox's commands are too long to list"));
            }
            found.extend(parse(text.as_bytes()).ok().map(|note| (status.pid, job, note)));
        }
        Ok(found)
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.sandbox.calls.lock().remove(&self.number);
    }
}

impl Sandbox {
    pub fn new(host: &Host, id: String, record: Record, is_inherited: bool) -> Self {
        Self {
            id,
            host: host.clone(),
            record: Mutex::new(record),
            phase: Mutex::new(if is_inherited { Phase::Inherited } else { Phase::Known }),
            calls: Mutex::default(),
            calls_begun: AtomicU64::default(),
            next_try: Mutex::default(),
            watchers: Watchers::default(),
            contexts: Contexts::default(),
            samples: Samples::default(),
        }
    }

    pub fn record(&self) -> Record {
        self.record.lock().clone()
    }

    pub fn is_due(&self) -> bool {
        self.record.lock().deadline().is_some_and(|deadline| deadline <= SystemTime::now())
    }

    pub fn workspace(&self) -> Result<Workspace> {
        Ok(self.host.workspace(&self.id)?)
    }

    /// Has `handler` answer a call that uses the guest.
    pub fn serve(&self, call: &mut Call, handler: fn(&Entered, &mut Call) -> Result<()>) -> Result<()> {
        let entered = self.enter(&call.cancel)?;
        handler(&entered, call).map_err(|error| self.explain(error))
    }

    /// Readies the guest for a call that `cancel` ends.
    pub fn enter(&self, cancel: &Cancel) -> Result<Entered<'_>> {
        let mut phase = self.lock_phase().map_err(|error| {
            if error.status == StatusCode::NOT_FOUND { ApiError::not_running() } else { error }
        })?;
        let Record { paused_at, settings, .. } = self.record();
        match (paused_at, *phase) {
            (Some(_), _) if !settings.resumes_when_used => return Err(ApiError::not_running()),
            (Some(_), _) => {
                _ = self.resume_locked(&mut phase, settings.timeout.max(MIN_RESUMED_TIME), None)?
            }
            (None, Phase::Inherited) => self.ensure_running(&mut phase, None)?,
            _ => {}
        }

        self.begin_call(cancel)
    }

    fn begin_call(&self, cancel: &Cancel) -> Result<Entered<'_>> {
        let number = self.calls_begun.fetch_add(1, Ordering::Relaxed);
        let workspace = self.host.clone().with_cancel(cancel.clone()).workspace(&self.id)?;
        self.calls.lock().insert(number, cancel.clone());
        Ok(Entered { sandbox: self, workspace, number })
    }

    /// Waits for any change of state that has begun.
    pub fn is_running(&self) -> bool {
        let is_up = |workspace: Workspace| {
            workspace.status().is_ok_and(|status| matches!(status.state, State::Running | State::Suspended))
        };
        self.lock_phase().is_ok_and(|phase| {
            self.record.lock().paused_at.is_none()
                && (*phase == Phase::Inherited || self.workspace().is_ok_and(is_up))
        })
    }

    /// Replaces the error of a call that failed because the sandbox ended or was paused.
    pub fn explain(&self, error: ApiError) -> ApiError {
        if self.is_running() { error } else { ApiError::not_running() }
    }

    /// Changes the record, after `change` has done whatever else that takes.
    pub fn update(&self, change: impl FnOnce(&mut Record) -> Result<()>) -> Result<()> {
        let _phase = self.lock_phase()?;
        self.store(change)
    }

    /// Returns false if it was paused already.
    pub fn pause(&self, keeps_memory: bool) -> Result<bool> {
        self.pause_locked(&*self.lock_phase()?, keeps_memory)
    }

    /// Has it run for at least `timeout` more. With `reboot`, one that is paused boots afresh. Returns whether it
    /// was paused.
    pub fn resume(&self, timeout: Duration, reboot: Option<Start>) -> Result<bool> {
        self.resume_locked(&mut *self.lock_phase()?, timeout, reboot)
    }

    pub fn kill(&self) -> Result<()> {
        // A ready command that never succeeds would hold the lock.
        self.end_calls();
        self.kill_locked(&mut *self.lock_phase()?)
    }

    /// Pauses or kills it if its time is up. Returns whether it is gone.
    pub fn enforce_deadline(&self) -> Result<bool> {
        let Some(mut phase) = self.phase.try_lock() else { return Ok(false) };
        let Record { paused_at, settings, .. } = self.record();
        match paused_at {
            _ if *phase == Phase::Removed || !self.is_due() => {}
            None if settings.pauses_at_timeout => {
                _ = self.pause_locked(&phase, settings.keeps_memory_at_timeout)?
            }
            _ => self.kill_locked(&mut phase)?,
        }
        Ok(*phase == Phase::Removed)
    }

    /// Ends its VM as the server ends, since nothing would enforce its timeout. The next server lets it go on.
    pub fn put_away(&self) -> Result<()> {
        self.end_calls();
        let phase = self.phase.lock();
        if *phase == Phase::Removed || self.record.lock().paused_at.is_some() {
            return Ok(());
        }
        let workspace = self.workspace()?;
        workspace.suspend(&Suspend::default()).or_else(|_| workspace.halt())?;
        Ok(())
    }

    fn lock_phase(&self) -> Result<parking_lot::MutexGuard<'_, Phase>> {
        let is_busy = || {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the sandbox is still being paused or resumed")
        };
        let phase = self.phase.try_lock_for(CHANGE_TIMEOUT).ok_or_else(is_busy)?;
        if *phase == Phase::Removed {
            Err(ApiError::not_found(format_args!("the sandbox {}", self.id)))
        } else {
            Ok(phase)
        }
    }

    fn store(&self, change: impl FnOnce(&mut Record) -> Result<()>) -> Result<()> {
        let mut record = self.record();
        change(&mut record)?;
        self.workspace()?.write_note(NOTE, &record)?;
        *self.record.lock() = record;
        Ok(())
    }

    fn end_calls(&self) {
        self.calls.lock().values().for_each(Cancel::cancel);
        self.watchers.clear();
    }

    /// If its memory cannot be saved, as on the emulated back end or a full disk, the guest is only frozen.
    fn pause_locked(&self, _held: &Phase, keeps_memory: bool) -> Result<bool> {
        if self.record.lock().paused_at.is_some() {
            return Ok(false);
        }
        let workspace = self.workspace()?;
        self.end_calls();
        match workspace.status()?.state {
            State::Running if keeps_memory => match workspace.suspend(&Suspend::default()) {
                Err(_) => workspace.pause()?,
                Ok(status) => status,
            },
            _ if keeps_memory => workspace.status()?,
            _ => workspace.halt()?,
        };
        self.store(|record| {
            record.paused_at = Some(SystemTime::now());
            Ok(())
        })?;
        Ok(true)
    }

    fn resume_locked(&self, phase: &mut Phase, timeout: Duration, reboot: Option<Start>) -> Result<bool> {
        let was_paused = self.record.lock().paused_at.is_some();
        self.ensure_running(phase, reboot.filter(|_| was_paused))?;
        let resources = self.workspace()?.status()?.resources;
        self.store(|record| {
            let now = SystemTime::now();
            if record.paused_at.take().is_some() {
                (record.started_at, record.ends_at) = (now, now);
            }
            record.ends_at = record.ends_at.max(now + timeout);
            (record.cpus, record.memory_mib) = (resources.cpus, resources.memory_mib);
            Ok(())
        })?;
        Ok(was_paused)
    }

    fn ensure_running(&self, phase: &mut Phase, reboot: Option<Start>) -> Result<()> {
        let (workspace, record) = (self.workspace()?, self.record());
        if reboot.is_some() {
            // A frozen guest must run to write out its disks.
            if workspace.status()?.state == State::Paused {
                workspace.resume()?;
            }
            workspace.halt()?;
        }
        match workspace.status()?.state {
            State::Running => {}
            State::Paused | State::Suspended => _ = workspace.resume()?,
            _ => {
                workspace.start(
                    &reboot.unwrap_or(Start::default().cpus(record.cpus).memory_mib(record.memory_mib)),
                )?;
                record
                    .settings
                    .startup
                    .run(&self.begin_call(&Cancel::default())?.workspace)
                    .inspect_err(|_| _ = workspace.halt())?;
            }
        }
        *phase = Phase::Known;
        Ok(())
    }

    fn kill_locked(&self, phase: &mut Phase) -> Result<()> {
        self.end_calls();
        self.workspace()?.delete(true)?;
        *phase = Phase::Removed;
        Ok(())
    }
}
