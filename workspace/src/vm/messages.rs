//! What the caller, the supervisor and the machine say to each other.

use std::ffi::OsString;
use std::time::Duration;

use base::Digest;
use devices::block::Access;
use devices::vsock::Ports;
use net::relay::{Forward, Settings};
use net::rules::Rules;
use protocol::control::Configuration;
use serde::{Deserialize, Serialize};

use super::Hypervisor;
use super::channel::{Channel, Fd};
use crate::config::{AttachedDevice, Identity, Listener, Resources};
use crate::state::{Capacity, Event, Port, Record, SavedMachine, State};
use crate::{Error, Result};

/// The caller's first message is this number, since the supervisor may be another build. Raise it
/// with any change here.
pub const VERSION: (u32, u32) = (14, protocol::VERSION);

/// The caller's second message: a VM to run.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    /// The workspace's folder, and the lock that owns it.
    pub folder: (OsString, Fd),
    /// The folder that counts it against the host's capacity, and its lock.
    pub slot: Option<(OsString, Fd)>,
    pub lifetime: Lifetime,
    /// `None` for a setup or maintenance VM, which the workspace's state does not show.
    pub boot_record: Option<BootRecord>,
    pub resources: Resources,
    pub configuration: Configuration,
    pub stop_signal: i32,
    /// `None` if the guest is emulated.
    pub hypervisor: Option<Hypervisor>,
    pub kernel: Fd,
    /// The image comes first.
    pub disks: Vec<Disk>,
    pub devices: Vec<AttachedDevice>,
    pub trace: Option<Fd>,
    /// The diagnostic log, if it is on.
    pub log: Option<Fd>,
    pub network_setup: NetworkSetup,
    pub origin: Origin,
}

/// Where a guest's memory comes from.
#[derive(Serialize, Deserialize)]
pub enum Origin {
    /// A boot of its kernel.
    Cold,
    /// A guest that is saved in this cache, or else a boot.
    Warm {
        cache: OsString,
        /// The image's digest, if the writable disk is blank. The guest can then be one that has mounted them both.
        image: Option<Digest>,
    },
    /// The workspace that is saved in this folder.
    Saved(OsString),
}

/// Secrets by name, as their sources gave them.
pub type SecretValues = Vec<(String, Vec<u8>)>;

/// What a VM is connected to.
#[derive(Default, Serialize, Deserialize)]
pub struct NetworkSetup {
    /// `None` if the VM has no network device.
    pub gateway: Option<Settings>,
    /// The egress rules that the workspace was created with.
    pub rules: Rules,
    /// The ports to publish, each with its socket if it is already bound.
    pub ports: Vec<(Port, Option<Fd>)>,
    pub listeners: Vec<Listener>,
    /// The values of the workspace's secrets, for its forks to inherit.
    pub secrets: SecretValues,
    /// The caller's variables that hold secrets, which its helpers must not inherit.
    #[serde(skip)]
    pub withheld: Vec<String>,
}

/// How long a VM lasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lifetime {
    /// Until its caller goes. Its folder is then removed.
    Throwaway,
    /// Until its caller goes.
    Attached,
    /// Until it is told to end, or its own command does.
    Detached,
}

/// What the supervisor needs in order to keep a workspace's state.
#[derive(Serialize, Deserialize)]
pub struct BootRecord {
    /// The record as it stands before this boot.
    pub record: Record,
    pub identity: Identity,
    pub detail: String,
    pub kernel_sha256: Option<Digest>,
    pub init_sha256: Digest,
    pub ttl: Option<Duration>,
    pub idle_suspend: Option<Duration>,
    /// The limits within which a connection may wake it.
    pub capacity: Capacity,
    /// A free name under `runs/`, if the workspace is to be removed when its VM ends.
    pub trash: Option<OsString>,
}

#[derive(Serialize, Deserialize)]
pub struct Disk {
    pub serial: String,
    /// The file or folder on the host that takes its writes, for errors to name.
    pub location: String,
    pub file: Fd,
    /// The layers over `file`, lowest first, each with the length of the disk that it presents.
    pub layers: Vec<(Fd, u64)>,
    pub access: Access,
}

/// How a VM should end, and what to record. Later releases send this to earlier supervisors, so a
/// new field needs a default.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StopRequest {
    pub state: State,
    pub detail: String,
    /// How long its processes get to end, before they are killed and the disks are written out. `Some(ZERO)` kills
    /// them at once. `None` cuts the power instead, and writes nothing out.
    pub grace: Option<Duration>,
    /// Who asked. If this is `None`, the stop is recorded under whoever started the VM.
    pub identity: Option<Identity>,
    /// Whether `supervise` should leave it ended.
    pub is_final: bool,
}

impl StopRequest {
    /// The time that processes get between the stop signal and the kill.
    pub const GRACE: Duration = Duration::from_secs(10);

    /// For a guest whose command has ended with `code`, or could not run. Its other processes end with it.
    pub fn after_command(code: Result<u8>) -> Self {
        let state = if matches!(code, Ok(0)) { State::Stopped } else { State::Failed };
        let detail = code
            .map_or_else(|error| error.to_string(), |code| format!("its command ended with status {code}"));
        Self::at_once(state, detail)
    }

    /// An orderly halt that the supervisor decides on itself.
    pub fn halt(detail: &str) -> Self {
        Self { grace: Some(Self::GRACE), is_final: true, ..Self::at_once(State::Halted, detail) }
    }

    /// Kills the processes, and writes out the disks.
    pub fn at_once(state: State, detail: impl Into<String>) -> Self {
        Self { state, detail: detail.into(), grace: Some(Duration::ZERO), identity: None, is_final: false }
    }
}

#[derive(Serialize, Deserialize)]
pub enum ToSupervisor {
    /// Connects this socket to a port in the guest.
    Open(u32, Fd),
    /// A connection broke, for this reason. The VM is probably ending, and the supervisor should report why.
    Explain(String),
    Finish(Box<StopRequest>),
    /// The same, for a workspace that is not wanted afterwards. It is removed by way of this path under `runs/`.
    Discard(Box<StopRequest>, OsString),
}

#[derive(Serialize, Deserialize)]
pub enum FromSupervisor {
    /// For the user, if the guest then becomes ready.
    Notice(String),
    Ready(BootTimes, protocol::Features),
    /// The last message, if the warm start from this cache entry failed. The workspace is still
    /// starting, and the caller should launch it again with [`Origin::Cold`].
    WarmStartFailed(OsString, Error),
    /// The last message. It is an error unless the VM ended as the caller asked.
    Ended(Result<(), Error>),
    /// The last message, if the VM ended as the caller asked and its folder is gone.
    Removed,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct BootTimes {
    /// From the machine's process being started until the guest's first instruction, but for `confinement`.
    pub machine: Duration,
    pub confinement: Duration,
    /// From the guest's first instruction until init has prepared itself. It is zero for a guest that was restored.
    pub kernel: Duration,
    /// From then until the root is mounted.
    pub root: Duration,
}

impl BootTimes {
    pub fn phases(self) -> [(&'static str, Duration); 4] {
        [
            ("confinement", self.confinement),
            ("machine", self.machine),
            ("kernel", self.kernel),
            ("root", self.root),
        ]
    }
}

/// The one message on a connection to the control socket. Any release must be able to end any
/// other's workspace, so `End` and `Watch` never change.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Passes this connection to a port in the guest, or closes it if the guest's protocol version differs.
    Open {
        port: u32,
        protocol: u32,
    },
    /// Ends the VM, and is otherwise like `Watch`.
    End(Box<StopRequest>),
    /// The connection closes when the supervisor has recorded the VM's end.
    Watch,
    /// Puts the stored egress rules in force, and then answers with a `Result<()>`.
    ReloadRules,
    /// `Pause`, `Resume` and `Quarantine` each record their event, and answer with a `Result<()>`.
    Pause(Event),
    Resume(Event),
    Quarantine(Event),
    /// Answers with a `Result<SecretValues>`.
    Save(SaveRequest),
    /// Records this event and exits, or else answers with an error.
    Suspend(Event),
    /// Answers with a `Result<Port>`.
    ChangePorts(PortChange),
    /// Answers with a `Result<()>`.
    ReplaceSecrets(SecretValues),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum PortChange {
    Add(Forward),
    Remove(Port),
}

impl PortChange {
    /// Returns the port that it concerns, and `ports` with the change made. A new port is the last.
    pub fn apply_to(self, mut ports: Vec<Port>) -> Result<(Port, Vec<Port>)> {
        match self {
            Self::Add(forward) => {
                let port = Port::new(forward);
                port.check_fits(&ports)?;
                ports.push(port);
                Ok((port, ports))
            }
            Self::Remove(port) => {
                ports.retain(|other| *other != port);
                Ok((port, ports))
            }
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct SaveRequest {
    /// An empty folder for the snapshot.
    pub into: OsString,
    /// Whether the guest should first write out its disks, so that they are whole without its memory.
    pub sync: bool,
    /// Whether to save only its disks.
    #[serde(default)]
    pub skips_memory: bool,
}

/// The supervisor's first message to the machine.
#[derive(Serialize, Deserialize)]
pub struct MachineConfig {
    pub resources: Resources,
    /// The hypervisor and the kernel. Without them, the machine only serves its devices to QEMU.
    pub hypervisor: Option<(Hypervisor, Fd)>,
    pub saved: Option<SavedState>,
    pub disks: Vec<Disk>,
    /// The host's end of init's control connection.
    pub control: Fd,
    /// The gateway's link to the relay. Without it, there is no network device.
    pub link: Option<Fd>,
    /// The vsock ports that the guest may call.
    pub listening: Vec<u32>,
    pub devices: Vec<AttachedDevice>,
    pub trace: Option<Fd>,
    /// Whether to send [`FromMachine::Log`].
    pub sends_log: bool,
}

/// A saved machine to restore.
#[derive(Serialize, Deserialize)]
pub struct SavedState {
    pub state: String,
    pub layers: Vec<Fd>,
    /// The list of pages that the guest is expected to touch.
    pub working_set: Option<Fd>,
    /// Whether [`MachineCommand::SaveWorkingSet`] will follow.
    pub is_watched: bool,
}

impl From<SavedMachine> for SavedState {
    fn from(SavedMachine { state, files, .. }: SavedMachine) -> Self {
        Self {
            state,
            layers: files.into_iter().map(Fd::from).collect(),
            working_set: None,
            is_watched: false,
        }
    }
}

/// A command that the machine answers with [`FromMachine::Done`].
#[derive(Serialize, Deserialize)]
pub enum MachineCommand {
    Pause,
    Resume,
    /// Makes the disk with this serial number durable.
    Flush(String),
    /// Opens these stacks for the next `Cover`. Each has the contents of one of its disks, under an empty top layer.
    OpenStacks(Vec<Disk>),
    /// Writes to those top layers from now on. It waits for no disk.
    Cover,
    /// Makes durable what was written before the last `Cover`.
    FlushCovered,
    /// The answer is its state. See [`vmm::Controls::save`].
    Save {
        kept: usize,
        layer: Fd,
        /// Whether many guests will start from it.
        is_shared: bool,
    },
    /// See [`vmm::Controls::save_working_set`].
    SaveWorkingSet(Fd),
}

impl MachineCommand {
    pub fn send_to(&self, machine: &Channel) -> std::io::Result<()> {
        machine.send(&ToMachine::MachineCommand).and_then(|()| machine.send(self))
    }
}

#[derive(Serialize, Deserialize)]
pub enum ToMachine {
    /// The answer to [`FromMachine::NeedsEmulator`]: a vhost-user socket for each device.
    Emulator(Vec<Fd>),
    /// Connects this socket to a port in the guest.
    Connect(u32, Fd),
    /// The answer to [`FromMachine::Call`]: its socket, unless it is refused.
    Answer(Ports, Option<Fd>),
    /// A [`MachineCommand`] follows. A message is lost if there is no room for its descriptors, and the machine
    /// must know whether the supervisor is waiting for a reply to it.
    MachineCommand,
}

/// The confinement layers that a machine runs under, and how long applying them took.
pub type Confined = (Vec<vmm::confinement::Layer>, Duration);

/// The machine faces the guest, so none of this is trusted.
#[derive(Serialize, Deserialize)]
pub enum FromMachine {
    /// Asks for QEMU, with devices of these virtio IDs.
    NeedsEmulator(Vec<u32>),
    Started {
        is_restored: bool,
        confinement: Confined,
    },
    Done(Result<String>),
    /// The guest is calling a vsock port.
    Call(Ports),
    /// A line for the diagnostic log.
    Log(String),
    Ended(Result<()>),
}
