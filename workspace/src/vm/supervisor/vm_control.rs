//! Pauses, resumes, quarantines and saves a running VM, each on the thread of the client that asked.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use protocol::agent::AgentRequest;
use rustix::process::Signal;

use super::children::Signaller;
use super::events::SupervisorEvent;
use super::machine_client::MachineClient;
use super::network::Network;
use super::recorder::Recorder;
use super::suspend::SuspendSettings;
use crate::guest::Agent;
use crate::state::{
    Definition, DiskStack, Event, FileIdentity, Freeze, Manifest, NewMemory, SavedMachine, State,
    WorkspaceDir, link, share_baselines,
};
use crate::vm::messages::{Disk, MachineCommand, SaveRequest, SecretValues, StopRequest};
use crate::{Error, ErrorKind, Result};

/// A pause must not depend on the guest's cooperation, so it waits only this long for its commands to freeze.
const PAUSE_FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// A snapshot of memory that was restored from this many layers shares only the lowest of them.
const MAX_MEMORY_LAYERS: usize = 8;

pub struct VmControl {
    pub folder: WorkspaceDir,
    pub recorder: Arc<Mutex<Recorder>>,
    pub machine_client: Arc<MachineClient>,
    pub network: Arc<Network>,
    pub children: Signaller,
    pub events: SyncSender<SupervisorEvent>,
    /// The layers that the guest's memory was restored from. `None` if the guest is emulated.
    pub memory: Mutex<Option<Vec<FileIdentity>>>,
    /// The values of the workspace's secrets, for its forks to inherit.
    pub secrets: Mutex<SecretValues>,
    /// `None` if the VM ends with its caller.
    pub suspend_settings: Option<SuspendSettings>,
    /// Locked while a pause, resume or save is under way. It holds the sequence number of the last freeze or thaw.
    pub operation: Mutex<u64>,
    pub is_quarantined: Mutex<bool>,
    /// Whether a snapshot has covered a layer that has not been flushed since.
    pub has_unflushed_layer: Mutex<bool>,
}

/// What the machine has written of a snapshot.
pub struct SavedMemory {
    /// The layers under `top`.
    pub kept: Vec<FileIdentity>,
    pub top: NewMemory,
    pub state: String,
}

impl VmControl {
    /// A pause that cannot be recorded is undone, since callers would see a running guest that does not answer.
    pub fn pause(&self, event: Event) -> Result<()> {
        let undone = Event::new(&event.identity, State::Running, "its pause could not be recorded");
        self.try_pause(event).inspect_err(|error| {
            if error.kind() != ErrorKind::Conflict {
                let _ = self.resume(undone);
            }
        })
    }

    fn try_pause(&self, event: Event) -> Result<()> {
        let sequence = &mut *self.operation.lock();
        if self.is_paused("pause")? {
            return Ok(());
        }

        let _ = self.freeze(sequence, false, PAUSE_FREEZE_TIMEOUT);
        self.pause_machine()?;
        let recorded = self.record(event);
        // The VM began to shut down meanwhile.
        if self.recorder.lock().state() != State::Paused {
            self.resume_machine()?;
        }
        recorded
    }

    pub fn resume(&self, event: Event) -> Result<()> {
        self.lift_quarantine(true)?;
        let sequence = &mut *self.operation.lock();
        if !self.is_paused("resume")? {
            // An earlier attempt may have done everything but record it.
            return self.recorder.lock().store();
        }

        self.resume_machine()?;
        let thawed = self.set_clock().and(self.thaw(sequence));
        self.record(event).and(thawed)
    }

    /// Lets a guest that may be paused run, so that it can shut down.
    pub fn wake(&self) {
        let _ = self.lift_quarantine(false);
        let _operation = self.operation.lock();
        let _ = self.resume_machine();
    }

    /// Lets quarantined children run again. Fails if the workspace is still marked as quarantined.
    pub fn lift_quarantine(&self, reconnects: bool) -> Result<()> {
        let mut is_quarantined = self.is_quarantined.lock();
        self.folder.quarantine().check_allows("resume")?;
        if reconnects {
            self.network.set_cut(false);
        }
        if std::mem::take(&mut *is_quarantined) {
            self.children.signal(0.., Signal::CONT);
        }
        Ok(())
    }

    /// Stops the children and cuts the network. It asks nothing of the guest or the machine, and waits for no
    /// operation that is under way.
    pub fn quarantine(&self, event: Event) -> Result<()> {
        let mut is_quarantined = self.is_quarantined.lock();
        *is_quarantined = true;
        self.children.signal(0.., Signal::STOP);
        self.machine_client.set_paused(true);
        self.network.set_cut(true);
        let marked = self.folder.quarantine().set(&event);
        drop(is_quarantined);

        let mut recorder = self.recorder.lock();
        let recorded = match recorder.state() {
            // An earlier attempt may have done everything but record it.
            State::Paused => recorder.store(),
            State::Running => recorder.pause_without_event(event),
            _ => {
                drop(recorder);
                let stop_request =
                    StopRequest::at_once(State::Stopped, "it was quarantined as it started or stopped");
                let stop_request = StopRequest { grace: None, is_final: true, ..stop_request };
                let _ = self.events.send(SupervisorEvent::End(stop_request));
                Ok(())
            }
        };
        marked.and(recorded)
    }

    /// Gives new values to some of the workspace's secrets.
    pub fn replace_secrets(&self, values: SecretValues) -> Result<()> {
        const VERB: &str = "refresh the secrets of";
        let _operation = self.lock_operation()?;
        let is_paused = self.is_paused(VERB)?;
        let secrets = self.folder.definition()?.connectivity.secrets;

        let (mut intercepted, mut delivered) = (Vec::new(), Vec::new());
        for (name, value) in &values {
            match secrets.iter().find(|secret| secret.name == *name).map(|secret| secret.placeholder.clone())
            {
                Some(Some(placeholder)) => {
                    intercepted.push((placeholder, String::from_utf8_lossy(value).into()))
                }
                Some(None) => delivered.push((name.clone(), value.clone())),
                None => {}
            }
        }
        if !delivered.is_empty() {
            if is_paused {
                return Err(State::Paused.refuses(VERB, self.folder.name()));
            }
            Agent(&*self.machine_client).ask::<()>(&AgentRequest::ReplaceSecrets(delivered), TIMEOUT)?;
        }
        self.network.replace_secrets(&intercepted);

        let mut held = self.secrets.lock();
        held.retain(|(name, _)| values.iter().all(|(new, _)| new != name));
        held.extend(values);
        Ok(())
    }

    /// Sets the guest's clock to the host's. A paused guest gets the time when it is resumed.
    pub fn correct_clock(&self) -> Result<()> {
        let _operation = self.operation.lock();
        if self.is_paused("set the clock of")? { Ok(()) } else { self.set_clock() }
    }

    fn set_clock(&self) -> Result<()> {
        Agent(&*self.machine_client).ask(&AgentRequest::SetClock(SystemTime::now()), TIMEOUT)
    }

    /// Writes a snapshot into the client's folder. The guest is left running or paused as it was, even on failure.
    /// Nothing is synced while the guest is paused for this.
    pub fn save(&self, request: &SaveRequest) -> Result<SecretValues> {
        let into: &Path = request.into.as_ref();
        let sequence = &mut *self.lock_operation()?;
        let was_paused = self.is_paused("save")?;
        self.lift_quarantine(false)?;
        // An earlier snapshot may have failed before this step, and its layer must be whole before any is merged.
        self.flush_covered()?;
        let definition = self.folder.definition()?;
        let freeze = Freeze::prepare(&self.folder, &definition)?;
        self.open_new_stacks(&freeze)?;

        // The new list can be in place even though syncing it failed, and the machine must follow the list.
        let committed = freeze.commit();
        if committed.is_err() && !freeze.is_listed() {
            return committed.map(|()| Vec::new());
        }

        let sync = request.sync || self.memory.lock().is_none();
        let running = if was_paused { self.resume_machine() } else { Ok(()) };
        let frozen = running.and_then(|()| self.freeze(sequence, sync, TIMEOUT));
        let paused = self.pause_machine();
        *self.has_unflushed_layer.lock() = true;
        let covered = self.machine_client.execute(MachineCommand::Cover);
        let covered = covered.inspect_err(|_| self.children.signal(0.., Signal::KILL));
        let memory = paused.and(frozen).and(covered).and(committed).and_then(|()| {
            // Once the guest runs, a sync can move these past what the frozen disks hold.
            share_baselines(&definition, self.folder.path(), into)?;
            if request.skips_memory { Ok(None) } else { self.save_memory(into) }
        });
        if self.recorder.lock().state() != State::Paused {
            self.resume_machine().and_then(|()| self.thaw(sequence))?;
        }

        // A guest that had been told to shut down would do so in every fork.
        self.is_paused("save")?;
        self.complete_snapshot(&freeze, &definition, memory?, into)?;
        Ok(self.secrets.lock().clone())
    }

    /// Waits for the operation lock. Fails in a quarantine, since a stopped operation holds the lock until a resume.
    pub fn lock_operation(&self) -> Result<MutexGuard<'_, u64>> {
        loop {
            match self.operation.try_lock_for(Duration::from_millis(250)) {
                Some(sequence) => return Ok(sequence),
                None if *self.is_quarantined.lock() => {
                    return Err(State::Paused.refuses("save", self.folder.name()));
                }
                None => {}
            }
        }
    }

    /// The machine holds the new top layers' locks from here on, so no later boot can begin while it still writes.
    fn open_new_stacks(&self, freeze: &Freeze<'_>) -> Result<()> {
        let written = freeze.covered.iter().filter(|stack| !stack.read_only);
        let disks = written.map(|stack| Disk::of_stack(stack, self.folder.path())).collect::<Result<_>>()?;
        self.machine_client.execute(MachineCommand::OpenStacks(disks)).map(drop)
    }

    /// Has the paused machine write its memory, unless it is emulated.
    pub fn save_memory(&self, into: &Path) -> Result<Option<SavedMemory>> {
        let Some(mut kept) = self.memory.lock().clone() else { return Ok(None) };
        if kept.len() >= MAX_MEMORY_LAYERS {
            kept.truncate(1);
        }
        if link(kept.iter().map(|layer| &*layer.name), &self.folder.origin(), into).is_err() {
            kept.clear();
        }
        let top = NewMemory::create(into)?;
        let state = self.machine_client.execute(MachineCommand::Save {
            kept: kept.len(),
            layer: top.share()?.into(),
            is_shared: false,
        })?;
        Ok(Some(SavedMemory { kept, top, state }))
    }

    pub fn flush_covered(&self) -> Result<()> {
        let is_needed = &mut *self.has_unflushed_layer.lock();
        if *is_needed {
            self.machine_client.execute(MachineCommand::FlushCovered)?;
            *is_needed = false;
        }
        Ok(())
    }

    fn complete_snapshot(
        &self,
        freeze: &Freeze<'_>,
        definition: &Definition,
        memory: Option<SavedMemory>,
        into: &Path,
    ) -> Result<()> {
        self.flush_covered()?;
        freeze.share(into)?;

        let has_memory = memory.is_some();
        if let Some(SavedMemory { kept, top, state }) = memory {
            let disks = freeze.frozen.iter().flat_map(DiskStack::names).chain(definition.attached_disks());
            SavedMachine::write(into, &kept, top, disks, into, &state)?;
        }
        let record = self.recorder.lock().record().clone();
        Manifest::write(into, &self.folder, &record, &freeze.frozen, has_memory)
    }

    /// Fails, naming `verb`, if the workspace is neither running nor paused.
    pub fn is_paused(&self, verb: &str) -> Result<bool> {
        match self.recorder.lock().state() {
            state @ (State::Running | State::Paused) => Ok(state == State::Paused),
            state => Err(state.refuses(verb, self.folder.name())),
        }
    }

    fn record(&self, event: Event) -> Result<()> {
        let is_quarantined = self.is_quarantined.lock();
        if *is_quarantined {
            let message = format!("{} was quarantined meanwhile", self.folder.name());
            return Err(Error::new(ErrorKind::Conflict, message, "Release it first."));
        }
        self.machine_client.set_paused(event.state == State::Paused);
        self.recorder.lock().enter(&event)
    }

    pub fn freeze(&self, sequence: &mut u64, sync: bool, timeout: Duration) -> Result<()> {
        *sequence += 1;
        Agent(&*self.machine_client).ask(&AgentRequest::Freeze { turn: *sequence, sync }, timeout)
    }

    pub fn thaw(&self, sequence: &mut u64) -> Result<()> {
        *sequence += 1;
        Agent(&*self.machine_client).ask(&AgentRequest::Thaw { turn: *sequence }, TIMEOUT)
    }

    /// Pauses the machine, and QEMU, which is the second child if there is one.
    pub fn pause_machine(&self) -> Result<()> {
        self.children.signal(1.., Signal::STOP);
        self.machine_client.execute(MachineCommand::Pause).map(drop)
    }

    pub fn resume_machine(&self) -> Result<()> {
        self.machine_client.execute(MachineCommand::Resume)?;
        let is_quarantined = self.is_quarantined.lock();
        if !*is_quarantined {
            self.children.signal(1.., Signal::CONT);
        }
        Ok(())
    }
}
