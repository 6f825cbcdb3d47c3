//! Suspends a VM: saves its memory in the workspace's own folder, and ends it. Its disks stay as they are, since
//! nothing may write to them until that memory has been restored or discarded.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use base::durable::sync_together;
use rustix::process::Signal;

use super::events::SupervisorEvent;
use super::vm_control::{SavedMemory, TIMEOUT, VmControl};
use crate::error::Cannot;
use crate::state::{Capacity, DiskStack, Event, SavedMachine, State, Suspension};
use crate::vm::messages::{MachineCommand, StopRequest};
use crate::vm::waker::{self, Handover};
use crate::{Error, ErrorKind, Result};

/// What a suspension needs to know of its boot.
pub struct SuspendSettings {
    pub runs_workload: bool,
    pub expiry: Option<Instant>,
    pub idle_suspend: Option<Duration>,
    pub capacity: Capacity,
    /// The serial numbers of the disks that the guest writes to.
    pub written_disks: Vec<String>,
}

impl VmControl {
    /// On success the VM is ending. On failure it is left running or paused as it was. With `only_if_unused`, a
    /// command or a connection that has just come leaves it running too.
    pub fn suspend(&self, event: &Event, only_if_unused: bool) -> Result<()> {
        let Some(settings) = &self.suspend_settings else {
            let message = format!("cannot suspend {}, because it ends with its command", self.folder.name());
            return Err(Error::new(
                ErrorKind::Conflict,
                message,
                "Use `microagent run -d`, or create a workspace.",
            ));
        };
        let sequence = &mut *self.lock_operation()?;
        let was_paused = self.is_paused("suspend")?;
        self.lift_quarantine(false)?;

        // Callers and connections that come from here on wait, and then wake it.
        let exclusion = self.folder.locks().exclude_users();
        let tunnel = self.network.ports.serve(None)?;
        if only_if_unused && (was_paused || exclusion.is_none() || self.network.was_used()) {
            return self.network.ports.serve(tunnel).map(drop);
        }
        self.machine_client.set_paused(true);

        let draft = self.folder.origin().with_extension("new");
        let saved = self.pause_and_save(sequence, was_paused, settings, &draft);
        if let Err(error) = saved.and_then(|()| self.record_suspension(event, settings)) {
            let _ = fs::remove_dir_all(draft);
            let is_paused = self.recorder.lock().state() == State::Paused;
            self.machine_client.set_paused(is_paused);
            if !is_paused {
                let _ = self.resume_machine().and_then(|()| self.thaw(sequence));
            }
            return self.network.ports.serve(tunnel).and(Err(error));
        }

        self.children.signal(0.., Signal::KILL);
        // It is released as this process exits.
        std::mem::forget(exclusion);
        let request = StopRequest { grace: None, ..StopRequest::at_once(State::Suspended, &event.detail) };
        let _ = self.events.send(SupervisorEvent::End(request));
        Ok(())
    }

    /// Leaves the machine paused, with its memory durable in the workspace's `origin`.
    fn pause_and_save(
        &self,
        sequence: &mut u64,
        was_paused: bool,
        settings: &SuspendSettings,
        draft: &Path,
    ) -> Result<()> {
        let definition = self.folder.definition()?;
        let stacks = self.folder.disks().list(&definition)?;
        let _ = fs::remove_dir_all(draft);
        fs::create_dir(draft).cannot("save the guest's memory")?;
        self.flush_covered()?;

        // The guest writes out its disks, so they are whole even if the memory is never restored.
        let running = if was_paused { self.resume_machine() } else { Ok(()) };
        let frozen = running.and_then(|()| self.freeze(sequence, true, TIMEOUT));
        self.pause_machine().and(frozen)?;
        for serial in &settings.written_disks {
            self.machine_client.execute(MachineCommand::Flush(serial.clone()))?;
        }
        let SavedMemory { kept, top, state } =
            self.save_memory(draft)?.ok_or_else(cannot_suspend_emulated)?;

        stacks.iter().try_for_each(|stack| stack.seal(self.folder.path()))?;
        let disks = || stacks.iter().flat_map(DiskStack::names);
        SavedMachine::write(
            draft,
            &kept,
            top,
            disks().chain(definition.attached_disks()),
            self.folder.path(),
            &state,
        )?;

        // The disks' files are synced too, since their times are a part of what was saved.
        let store = || {
            let saved =
                fs::read_dir(draft)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
            let paths = saved
                .into_iter()
                .chain(disks().map(|name| self.folder.path().join(name)))
                .chain([draft.into()]);
            sync_together(&paths.map(File::open).collect::<io::Result<Vec<_>>>()?)?;
            let _ = fs::remove_dir_all(self.folder.origin());
            fs::rename(draft, self.folder.origin())?;
            File::open(self.folder.path())?.sync_all()
        };
        store().cannot("save the guest's memory")
    }

    fn record_suspension(&self, event: &Event, settings: &SuspendSettings) -> Result<()> {
        let boot = self.recorder.lock().record().boot;
        let held = Handover { ports: self.network.ports.share()?, secrets: self.secrets.lock().clone() };
        let has_ports = !held.ports.is_empty();
        let _waker =
            has_ports.then(|| waker::start(&self.folder, boot, settings.capacity, held)).transpose()?;

        // A time to live of zero would be no limit.
        let time_left =
            |at: Instant| at.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        let suspension = Suspension {
            runs_workload: settings.runs_workload,
            ttl: settings.expiry.map(time_left),
            idle_suspend: settings.idle_suspend,
        };
        self.recorder.lock().suspended(event, suspension)
    }
}

pub fn cannot_suspend_emulated() -> Error {
    let message = "the emulated back end cannot save a guest's memory, and so cannot suspend one";
    Error::new(
        ErrorKind::Unsupported,
        message,
        "Use `microagent pause` or `microagent halt`, or a host with KVM.",
    )
}
