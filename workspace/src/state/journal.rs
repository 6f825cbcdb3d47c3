//! A workspace's state, and the journal that records each change.

use std::fs::{self, File};
use std::time::Duration;

use base::Digest;
use serde::{Deserialize, Serialize};
use vmm::confinement::Layer as Confinement;

use super::{Definition, Event, Log, State, WorkspaceDir};
use crate::config::{Identity, Resources};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

const ORPHANED: &str = "its supervisor died, and the VM with it";

/// This is a stored format. A new field needs a default that keeps older workspaces as they were.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    /// The last change of state.
    pub event: Event,
    /// A number that differs for each boot.
    pub boot: u64,
    /// The resources of the current boot, or of the last one.
    pub resources: Resources,
    /// The size of the writable disk's filesystem, which the next boot grows to fill the disk.
    pub formatted_mib: u32,
    /// Absent for a run that was given a kernel of its own.
    pub kernel_sha256: Option<Digest>,
    pub init_sha256: Digest,
    /// Whether a caller, and not the guest, ended the last boot. `supervise` then leaves it ended.
    pub ended_on_request: bool,
    /// The protocol version of the running guest's init.
    pub protocol: u32,
    /// What the live guest's init can do.
    #[serde(default)]
    pub init_features: protocol::Features,
    /// The PIDs of the supervisor's children. They are used for statistics, and are never signalled.
    pub helpers: Vec<u32>,
    /// Whether its next start will restore saved memory. Its disks must not change until then.
    pub resumes: bool,
    /// Whether its memory comes from a guest that had secrets delivered.
    pub holds_secrets: bool,
    /// The sandbox layers around its VMM in the current boot, or in the last one.
    pub confinement: Vec<Confinement>,
    /// Whether its disks are being replaced by a snapshot's. See [`undo`](super::rollback_backup).
    #[serde(default)]
    pub is_rolling_back: bool,
    /// Present from when it is suspended until it runs again.
    #[serde(default)]
    pub suspension: Option<Suspension>,
    /// The version of the messages that its supervisor takes.
    #[serde(default)]
    pub supervisor_version: u32,
}

/// The settings of the boot that was suspended, with which it goes on. This is a stored format.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Suspension {
    pub runs_workload: bool,
    /// What is left of its time to live.
    pub ttl: Option<Duration>,
    pub idle_suspend: Option<Duration>,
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
            suspension: None,
            supervisor_version: 0,
        }
    }

    pub fn state(&self) -> State {
        self.event.state
    }

    /// Whether the memory that its guest has, or will go on from, may hold a secret's value.
    pub fn memory_holds_secrets(&self, definition: &Definition) -> bool {
        self.holds_secrets || definition.connectivity.delivers_secrets()
    }

    pub fn check_not_resuming(&self, verb: &str, name: &str) -> Result<()> {
        if self.resumes {
            let message =
                format!("cannot {verb} {name}, because its snapshot's memory has not been restored yet");
            return Err(Error::new(ErrorKind::Conflict, message, "Start it first."));
        }
        Ok(())
    }

    /// Updates a live record whose supervisor is gone. The state is `Failed`, unless a caller left a
    /// [`KillNote`].
    pub fn orphaned(self, folder: &WorkspaceDir) -> Self {
        match folder.kill_note().filter(|kill_note| kill_note.boot == self.boot) {
            Some(KillNote { event, .. }) => Self { event, ended_on_request: true, ..self },
            None => Self { event: Event::new(&self.event.identity, State::Failed, ORPHANED), ..self },
        }
    }
}

/// Written by a caller just before it kills a supervisor, so that the death is not recorded as a failure.
#[derive(Serialize, Deserialize)]
pub struct KillNote {
    pub boot: u64,
    pub event: Event,
}

/// What a power cut leaves of a change of state, once that has returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// This record or an earlier one, whole. It takes one wait for the disk.
    AnyRecord,
    /// The workspace, even if it is new, the event, and this record or the one before it. It takes one wait.
    ThisOrPrevious,
    /// The event and this record. It takes two.
    ThisRecord,
}

/// Records changes of state, for the workspace's owner. See [`locks`](super::locks).
pub struct Journal {
    pub folder: WorkspaceDir,
    pub record: Record,
}

impl Journal {
    /// Loads the record for a new owner. If it is still live, the last owner was a supervisor that died, and that
    /// is recorded. A rollback that did not finish is undone.
    pub fn open(folder: &WorkspaceDir) -> Result<Self> {
        let mut journal = Self { folder: folder.clone(), record: folder.record()? };
        if journal.record.state().is_live() {
            folder.socket().remove();
            folder.dismiss_waker();
            journal.record = Record { suspension: None, ..journal.record.orphaned(folder) };
            journal.commit()?;
        }
        if journal.record.is_rolling_back {
            journal.record = folder.undo_rollback(journal.record)?;
        }
        Ok(journal)
    }

    /// Leaves a suspended workspace `Stopped`, without its saved memory. Its guest wrote out the disks before that
    /// was saved. Any other workspace is left as it is.
    pub fn discard_suspension(&mut self, identity: &Identity, detail: &str) -> Result<()> {
        if self.record.state() != State::Suspended {
            return Ok(());
        }
        let record = &mut self.record;
        (record.resumes, record.suspension, record.ended_on_request) = (false, None, true);
        self.advance(State::Stopped, identity, detail)?;
        self.folder.dismiss_waker();
        let _ = fs::remove_dir_all(self.folder.origin());
        Ok(())
    }

    /// Moves to `state`, if that transition is valid. The record in memory changes even if the disk is full.
    pub fn advance(&mut self, state: State, identity: &Identity, detail: &str) -> Result<()> {
        self.advance_with(Durability::ThisRecord, state, identity, detail)
    }

    pub fn advance_with(
        &mut self,
        durability: Durability,
        state: State,
        identity: &Identity,
        detail: &str,
    ) -> Result<()> {
        if !self.record.state().may_become(state) {
            return Err(self.record.state().refuses(&format!("mark as {state}"), self.folder.name()));
        }
        log::debug!("{} is now {state}", self.folder.name());
        self.record.event = Event::new(identity, state, detail);
        self.commit_with(durability)
    }

    /// Stores the record, and adds its event to the log.
    pub fn commit(&self) -> Result<()> {
        self.commit_with(Durability::ThisRecord)
    }

    fn commit_with(&self, durability: Durability) -> Result<()> {
        let mut events = self.folder.events();
        let logged = self.folder.append_event(&mut events, &self.record.event);
        if self.folder.is_temporary() {
            return self.folder.write_record(&self.record).and(logged.map(drop));
        }

        let action = format_args!("sync {}", self.folder.path().display());
        let folder = File::open(self.folder.path()).cannot(action)?;
        let parent;
        let others = match durability {
            Durability::AnyRecord => Vec::new(),
            Durability::ThisOrPrevious => {
                parent = File::open(self.folder.path().join("..")).cannot(action)?;
                logged.iter().copied().chain([&folder, &parent]).collect()
            }
            Durability::ThisRecord => logged.iter().copied().collect(),
        };
        self.folder.write_record_beside(&self.record, &others)?;
        if durability == Durability::ThisRecord {
            folder.sync_all().cannot(action)?;
        }
        logged.map(drop)
    }
}

impl WorkspaceDir {
    /// Appends to the event log. This does not change the state, so it needs no lock.
    pub fn log_event(&self, event: &Event) -> Result<()> {
        let mut events = self.events();
        let file = self.append_event(&mut events, event)?;
        if self.is_temporary() {
            return Ok(());
        }
        file.sync_data().cannot(format_args!("record an event in {}", self.path().display()))
    }

    fn append_event<'a>(&self, events: &'a mut Log, event: &Event) -> Result<&'a File> {
        let line = serde_json::to_vec(event).map_err(std::io::Error::from);
        let logged = line.and_then(|line| events.append_line(&line));
        logged.cannot(format_args!("record an event in {}", self.path().display()))
    }
}
