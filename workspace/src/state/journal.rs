//! A workspace's state, and the journal that records each change.

use base::Digest;
use serde::{Deserialize, Serialize};
use vmm::confinement::Layer as Confinement;

use super::{Event, State, WorkspaceDir};
use crate::config::{Identity, Resources};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const ORPHANED: &str = "its supervisor died, and the VM with it";

/// This is a stored format. A new field needs a default that keeps older workspaces as they were.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    /// The last change of state.
    pub event: Event,
    /// Tells one boot from the next.
    #[serde(default)]
    pub boot: u64,
    /// Of this boot, or the last.
    pub resources: Resources,
    /// The size of the writable disk's filesystem, which the next boot grows to fill the disk.
    pub formatted_mib: u32,
    /// Absent for a run that was given a kernel of its own.
    pub kernel_sha256: Option<Digest>,
    pub init_sha256: Digest,
    /// Whether a caller, and not the guest, ended the last boot. `supervise` then leaves it ended.
    pub ended_on_request: bool,
    /// The version of the messages that the live guest speaks.
    pub protocol: u32,
    /// What the live guest's init can do.
    #[serde(default)]
    pub init_features: protocol::Features,
    /// The live supervisor's children. They are only ever measured, never signalled.
    pub helpers: Vec<u32>,
    /// Whether its first start will go on from saved memory, so that its disks must not change till then.
    #[serde(default)]
    pub resumes: bool,
    /// Whether its memory comes from a guest that had secrets delivered.
    #[serde(default)]
    pub holds_secrets: bool,
    /// What its machine is under at this boot, or was at the last.
    #[serde(default)]
    pub confinement: Vec<Confinement>,
    /// Whether its disks are being replaced by a snapshot's. See [`undo`](super::undo).
    #[serde(default)]
    pub is_rolling_back: bool,
}

impl Record {
    pub fn prepared(
        event: Event,
        resources: Resources,
        kernel_sha256: Option<Digest>,
        init_sha256: Digest,
    ) -> Self {
        Self {
            event,
            boot: 0,
            resources,
            formatted_mib: resources.disk_mib,
            kernel_sha256,
            init_sha256,
            ended_on_request: false,
            protocol: protocol::VERSION,
            init_features: Default::default(),
            helpers: Vec::new(),
            resumes: false,
            holds_secrets: false,
            confinement: Vec::new(),
            is_rolling_back: false,
        }
    }

    pub fn state(&self) -> State {
        self.event.state
    }

    pub fn check_not_resuming(&self, verb: &str, name: &str) -> Result<()> {
        let message = format!("cannot {verb} {name}, because it has yet to go on from its snapshot's memory");
        if self.resumes { Err(Error::new(ErrorKind::Conflict, message, "Start it first.")) } else { Ok(()) }
    }

    /// What a live record means once its supervisor is gone: a failure, unless a caller killed it.
    pub fn orphaned(self, folder: &WorkspaceDir) -> Self {
        match folder.kill_note().filter(|kill_note| kill_note.boot == self.boot) {
            Some(KillNote { event, .. }) => Self { event, ended_on_request: true, ..self },
            None => Self { event: Event::new(&self.event.identity, State::Failed, ORPHANED), ..self },
        }
    }
}

/// Left by a caller that is about to kill a supervisor, for whoever first finds it dead.
#[derive(Serialize, Deserialize)]
pub struct KillNote {
    pub boot: u64,
    pub event: Event,
}

/// Records changes of state, for the workspace's owner. See [`locks`](super::locks).
pub struct Journal {
    pub folder: WorkspaceDir,
    pub record: Record,
}

impl Journal {
    /// For a new owner. If the record is still live, the last owner was a supervisor that died. A rollback
    /// that did not finish is undone.
    pub fn open(folder: &WorkspaceDir) -> Result<Self> {
        let mut journal = Self { folder: folder.clone(), record: folder.record()? };
        if journal.record.state().is_live() {
            folder.socket().remove();
            journal.record = journal.record.orphaned(folder);
            journal.commit()?;
        }
        if journal.record.is_rolling_back {
            journal.record = folder.undo_rollback(journal.record)?;
        }
        Ok(journal)
    }

    /// Moves to `state`, if the table allows it. The record in memory moves even if the disk is full.
    pub fn advance(&mut self, state: State, identity: &Identity, detail: &str) -> Result<()> {
        if !self.record.state().may_become(state) {
            return Err(self.record.state().refuses(&format!("mark as {state}"), self.folder.name()));
        }
        log::debug!("{} is now {state}", self.folder.name());
        self.record.event = Event::new(identity, state, detail);
        self.commit()
    }

    /// Stores the record, and adds its event to the log.
    pub fn commit(&self) -> Result<()> {
        let logged = self.folder.log_event(&self.record.event);
        self.folder.write_record(&self.record).and(logged)
    }
}

impl WorkspaceDir {
    /// Anyone may add an event that changes no state.
    pub fn log_event(&self, event: &Event) -> Result<()> {
        let line = serde_json::to_vec(event).map_err(std::io::Error::from);
        let logged = line.and_then(|line| self.events().append_line(&line, !self.is_temporary()));
        logged.cannot(format_args!("record an event in {}", self.path().display()))
    }
}
