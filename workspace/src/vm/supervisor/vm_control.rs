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
use crate::guest::Agent;
use crate::state::{DiskStack, Event, Freeze, Manifest, SavedMachine, Stamped, State, WorkspaceDir, link};
use crate::vm::messages::{Disk, MachineCommand, SaveRequest, SecretValues, StopRequest};
use crate::{Error, ErrorKind, Result};

/// A pause does not depend on the guest's goodwill, so it waits only so long for its commands to freeze.
const PAUSE_FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(120);

/// Memory that was restored from this many layers is saved over only the lowest.
const MAX_MEMORY_LAYERS: usize = 8;

pub struct VmControl {
    pub folder: WorkspaceDir,
    pub recorder: Arc<Mutex<Recorder>>,
    pub machine_client: Arc<MachineClient>,
    pub network: Arc<Network>,
    pub children: Signaller,
    pub events: SyncSender<SupervisorEvent>,
    /// The layers that its memory was restored from. Without this, it is emulated.
    pub memory: Mutex<Option<Vec<Stamped>>>,
    /// For its forks to inherit.
    pub secrets: SecretValues,
    /// Locked while any of this is under way. It numbers what is asked of init.
    pub turn: Mutex<u64>,
    pub is_quarantined: Mutex<bool>,
}

impl VmControl {
    /// A pause that cannot be recorded is taken back, since callers would see a running guest that does not answer.
    pub fn pause(&self, event: Event) -> Result<()> {
        let undone = Event::new(&event.identity, State::Running, "its pause could not be recorded");
        self.try_pause(event).inspect_err(|error| {
            if error.kind() != ErrorKind::Conflict {
                let _ = self.resume(undone);
            }
        })
    }

    fn try_pause(&self, event: Event) -> Result<()> {
        let turn = &mut *self.turn.lock();
        if self.is_paused("pause")? {
            return Ok(());
        }
        let _ = self.freeze(turn, false, PAUSE_FREEZE_TIMEOUT);
        self.stop_machine()?;
        let recorded = self.record(event);
        // It has begun to shut down meanwhile.
        if self.recorder.lock().state() != State::Paused {
            self.run_machine()?;
        }
        recorded
    }

    pub fn resume(&self, event: Event) -> Result<()> {
        self.lift_quarantine(true)?;
        let turn = &mut *self.turn.lock();
        if !self.is_paused("resume")? {
            // An earlier attempt may have done everything but record it.
            return self.recorder.lock().store();
        }
        self.run_machine()?;
        let thawed = self.set_clock().and(self.thaw(turn));
        self.record(event).and(thawed)
    }

    /// Lets a guest that may be paused run, so that it can shut down.
    pub fn wake(&self) {
        let _ = self.lift_quarantine(false);
        let _turn = self.turn.lock();
        let _ = self.run_machine();
    }

    /// It is an error if the mark is still there.
    fn lift_quarantine(&self, reconnects: bool) -> Result<()> {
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

    /// This asks nothing of the guest or the machine, and waits for nothing that is under way.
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
            State::Running => recorder.pause_quietly(event),
            _ => {
                drop(recorder);
                let stop_request =
                    StopRequest::at_once(State::Stopped, "it was quarantined as it started or stopped");
                let _ = self.events.send(SupervisorEvent::End(StopRequest {
                    grace: None,
                    is_final: true,
                    ..stop_request
                }));
                Ok(())
            }
        };
        marked.and(recorded)
    }

    /// A paused guest gets the time when it is resumed.
    pub fn correct_clock(&self) -> Result<()> {
        let _turn = self.turn.lock();
        if self.is_paused("set the clock of")? { Ok(()) } else { self.set_clock() }
    }

    fn set_clock(&self) -> Result<()> {
        Agent(&*self.machine_client).ask(&AgentRequest::SetClock(SystemTime::now()), TIMEOUT)
    }

    /// Writes a snapshot into a folder of the client's. However that goes, the guest is left as it was.
    pub fn save(&self, saving: &SaveRequest) -> Result<SecretValues> {
        let turn = &mut *self.await_turn()?;
        let was_paused = self.is_paused("save")?;
        let freeze = Freeze::prepare(&self.folder, &self.folder.definition()?)?;
        let sync = saving.sync || self.memory.lock().is_none();
        self.lift_quarantine(false)?;
        let running = if was_paused { self.run_machine() } else { Ok(()) };
        let frozen = running.and_then(|()| self.freeze(turn, sync, TIMEOUT));
        let saved =
            self.stop_machine().and(frozen).and_then(|()| self.save_stopped(&freeze, saving.into.as_ref()));
        if self.recorder.lock().state() != State::Paused {
            self.run_machine().and_then(|()| self.thaw(turn))?;
        }
        // A guest that had been told to shut down would do so in every fork.
        self.is_paused("save").and(saved).map(|()| self.secrets.clone())
    }

    /// Work that a quarantine stopped keeps its turn until the guest is resumed.
    fn await_turn(&self) -> Result<MutexGuard<'_, u64>> {
        loop {
            match self.turn.try_lock_for(Duration::from_millis(250)) {
                Some(turn) => return Ok(turn),
                None if *self.is_quarantined.lock() => {
                    return Err(State::Paused.refuses("save", self.folder.name()));
                }
                None => {}
            }
        }
    }

    fn save_stopped(&self, freeze: &Freeze<'_>, into: &Path) -> Result<()> {
        let written = freeze.covered.iter().filter(|stack| !stack.read_only);
        let disks = written.map(|stack| Disk::of_stack(stack, self.folder.path())).collect::<Result<_>>()?;
        self.machine_client.order(MachineCommand::Flush)?;
        let committed = freeze.commit();
        // The list can be in place even though syncing it failed, and the machine must follow the list.
        if committed.is_ok() || freeze.is_listed() {
            self.machine_client
                .order(MachineCommand::Restack(disks))
                .inspect_err(|_| self.children.signal(0.., Signal::KILL))?;
        }
        committed.and_then(|()| freeze.share(into))?;

        let memory = self.memory.lock().clone();
        if let Some(layers) = &memory {
            let mut kept = &layers[..if layers.len() < MAX_MEMORY_LAYERS { layers.len() } else { 1 }];
            if link(kept.iter().map(|layer| &*layer.name), &self.folder.origin(), into).is_err() {
                kept = &[];
            }
            let definition = self.folder.definition()?;
            let disks = freeze.frozen.iter().flat_map(DiskStack::names).chain(definition.attached_disks());
            SavedMachine::write(into, kept, disks, |layer| {
                self.machine_client.order(MachineCommand::Save { kept: kept.len(), layer: layer.into() })
            })?;
        }
        Manifest::write(
            into,
            &self.folder,
            &self.recorder.lock().record().clone(),
            &freeze.frozen,
            memory.is_some(),
        )
    }

    /// It is an error if it is neither running nor paused.
    fn is_paused(&self, verb: &str) -> Result<bool> {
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

    fn freeze(&self, turn: &mut u64, sync: bool, timeout: Duration) -> Result<()> {
        *turn += 1;
        Agent(&*self.machine_client).ask(&AgentRequest::Freeze { turn: *turn, sync }, timeout)
    }

    fn thaw(&self, turn: &mut u64) -> Result<()> {
        *turn += 1;
        Agent(&*self.machine_client).ask(&AgentRequest::Thaw { turn: *turn }, TIMEOUT)
    }

    /// QEMU is the second child, if there is one.
    fn stop_machine(&self) -> Result<()> {
        self.children.signal(1.., Signal::STOP);
        self.machine_client.order(MachineCommand::Pause).map(drop)
    }

    fn run_machine(&self) -> Result<()> {
        self.machine_client.order(MachineCommand::Resume)?;
        let is_quarantined = self.is_quarantined.lock();
        if !*is_quarantined {
            self.children.signal(1.., Signal::CONT);
        }
        Ok(())
    }
}
