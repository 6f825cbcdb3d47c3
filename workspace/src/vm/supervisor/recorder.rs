//! The state that a supervisor keeps for its workspace.

use std::fs::{self, File};
use std::path::PathBuf;

use vmm::confinement::Layer as Confinement;

use crate::Result;
use crate::config::{Identity, Resources};
use crate::state::{Durability, Event, Journal, Record, State, Suspension, WorkspaceDir};
use crate::vm::messages::{BootRecord, StopRequest, VERSION};

/// Space that is set aside, so that the end can be recorded on a full disk.
const RESERVED_BYTES: usize = 64 << 10;

pub struct Recorder {
    journal: Journal,
    /// Whoever started this boot.
    pub starter: Identity,
    _alive: File,
}

impl Recorder {
    /// Records that the workspace is starting. From here on, callers can see it.
    pub fn open(folder: &WorkspaceDir, boot_record: BootRecord, resources: Resources) -> Result<Self> {
        let BootRecord { record, identity, detail, kernel_sha256, init_sha256, .. } = boot_record;
        let alive = folder.locks().become_supervisor()?;
        let mut recorder =
            Self { journal: Journal { folder: folder.clone(), record }, starter: identity, _alive: alive };

        if !folder.is_temporary() {
            folder.clear_for_boot();
            if !recorder.record().is_rolling_back {
                folder.remove_undo_dir();
            }
            let _ = fs::write(recorder.reserve_path(), vec![0; RESERVED_BYTES]);
        }

        let record = &mut recorder.journal.record;
        let changes = [
            ("kernel", std::mem::replace(&mut record.kernel_sha256, kernel_sha256), kernel_sha256),
            ("init", Some(std::mem::replace(&mut record.init_sha256, init_sha256)), Some(init_sha256)),
        ];
        record.resources = resources;
        record.protocol = protocol::VERSION;
        record.supervisor_version = VERSION.0;
        record.ended_on_request = false;
        record.boot += 1;
        // Saved memory must never be restored over disks that a guest has since changed. Any other start that a power
        // cut interrupts was never reported, and need leave no trace.
        let durability =
            if std::mem::take(&mut record.resumes) { Durability::ThisRecord } else { Durability::AnyRecord };

        for (part, old, new) in changes {
            if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new) {
                let detail = format!("its {part} is now {}, in place of {}", new.hex(), old.hex());
                folder.log_event(&Event::new(&recorder.starter, record.state(), &detail))?;
            }
        }

        recorder.journal.advance_with(durability, State::Starting, &recorder.starter, &detail)?;
        if recorder.record().suspension.is_some() {
            folder.dismiss_waker();
        }
        Ok(recorder)
    }

    pub fn confined_by(&mut self, layers: &[Confinement]) {
        self.journal.record.confinement = layers.into();
    }

    pub fn running(&mut self, helpers: Vec<u32>, init_features: protocol::Features) -> Result<()> {
        let record = &mut self.journal.record;
        record.init_features = init_features;
        record.helpers = helpers;
        record.suspension = None;
        record.formatted_mib = record.resources.disk_mib;

        let was_rolling_back = std::mem::take(&mut record.is_rolling_back);
        // After a power cut, `Starting` and `Running` both read as `Failed`. Only a rollback is decided by which it was.
        let durability = if was_rolling_back { Durability::ThisRecord } else { Durability::ThisOrPrevious };
        let recorded =
            self.journal.advance_with(durability, State::Running, &self.starter, "it can run commands");
        match recorded {
            Err(_) => self.journal.record.is_rolling_back = was_rolling_back,
            Ok(()) if was_rolling_back => self.journal.folder.remove_undo_dir(),
            Ok(()) => {}
        }
        recorded
    }

    pub fn record(&self) -> &Record {
        &self.journal.record
    }

    pub fn state(&self) -> State {
        self.record().state()
    }

    pub fn enter(&mut self, event: &Event) -> Result<()> {
        self.journal.advance(event.state, &event.identity, &event.detail)
    }

    /// Records that the guest's memory is saved. After a failure the guest can go on, since the stored record does
    /// not say that.
    pub fn suspended(&mut self, event: &Event, suspension: Suspension) -> Result<()> {
        let before = self.record().clone();
        let record = &mut self.journal.record;
        (record.resumes, record.suspension, record.helpers) = (true, Some(suspension), Vec::new());
        let Err(error) = self.enter(event) else { return Ok(()) };

        let suspended = std::mem::replace(&mut self.journal.record, before);
        let is_stored = || self.journal.folder.record().is_ok_and(|stored| stored.resumes);
        if is_stored() && self.store().is_err() && is_stored() {
            self.journal.record = suspended;
            return Ok(());
        }
        Err(error)
    }

    /// Writes the record as it is in memory.
    pub fn store(&self) -> Result<()> {
        self.journal.folder.write_record(&self.journal.record)
    }

    /// Records `Paused` without logging an event, for a quarantine, which logs its own.
    pub fn pause_without_event(&mut self, event: Event) -> Result<()> {
        self.journal.record.event = Event { state: State::Paused, ..event };
        self.store()
    }

    /// If the guest could not grow its filesystem, trying at every boot would keep it from starting.
    pub fn give_up_growing(&mut self) {
        self.journal.record.formatted_mib = self.journal.record.resources.disk_mib;
    }

    /// Records `Stopping`. Errors are ignored, since a full disk must not keep the VM from ending.
    pub fn stopping(&mut self, stop_request: &StopRequest) {
        let _ = self.record_stop(stop_request, State::Stopping);
    }

    /// Leaves the workspace starting, for another supervisor to boot it cold.
    pub fn hand_over(&self) {
        self.journal.folder.socket().remove();
        let _ = fs::remove_dir_all(self.journal.folder.origin());
    }

    pub fn close(&mut self, stop_request: &StopRequest) -> Result<()> {
        self.journal.folder.socket().remove();
        let _ = fs::remove_file(self.reserve_path());
        if self.state() == State::Suspended {
            // Its own command has not ended, though the connection to it has.
            self.journal.folder.remove_result();
            return Ok(());
        }
        let _ = fs::remove_dir_all(self.journal.folder.origin());

        let record = &mut self.journal.record;
        record.helpers = Vec::new();
        record.suspension = None;
        record.ended_on_request = stop_request.is_final;
        self.record_stop(stop_request, stop_request.state)
    }

    fn record_stop(&mut self, stop_request: &StopRequest, state: State) -> Result<()> {
        self.journal.advance(
            state,
            stop_request.identity.as_ref().unwrap_or(&self.starter),
            &stop_request.detail,
        )
    }

    fn reserve_path(&self) -> PathBuf {
        self.journal.folder.path().join("reserve")
    }
}
