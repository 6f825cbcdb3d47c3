//! What the caller, the supervisor and the machine say to each other.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::channel::Fd;
use crate::{Error, ErrorKind, Resources, Result};

/// The caller's first message is this number, since the supervisor may be another build. Raise it
/// with any change here.
pub const VERSION: (u32, u32) = (1, protocol::VERSION);

/// The caller's second message: a VM to run for as long as the channel is open.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    /// Where its files go. The last part is its name.
    pub folder: OsString,
    pub hostname: String,
    pub resources: Resources,
    /// The command's timeout, for the supervisor to enforce if the guest does not.
    pub timeout: Option<Duration>,
    /// Without this, the guest is emulated.
    pub kvm: Option<Fd>,
    pub kernel: Fd,
    pub image: Fd,
    pub trace: Option<Fd>,
}

#[derive(Serialize, Deserialize)]
pub enum ToSupervisor {
    /// Joins this socket to a new exec connection.
    OpenExec(Fd),
    /// An exec connection broke, for this reason. The VM is probably ending; say why.
    Explain(String),
    Finish,
}

#[derive(Serialize, Deserialize)]
pub enum FromSupervisor {
    Ready(BootTimes),
    /// The last message. The VM has been killed and its files are gone.
    Ended(Ending),
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct BootTimes {
    /// From the machine's process being started until the guest's first instruction.
    pub machine: Duration,
    /// From then until init's greeting.
    pub kernel: Duration,
    /// From then until the root is mounted.
    pub root: Duration,
}

#[derive(Serialize, Deserialize)]
pub enum Ending {
    /// As the caller asked.
    Finished,
    TimedOut,
    Failed(Error),
}

impl Ending {
    /// For a caller that did not expect the VM to end.
    pub fn into_error(self) -> Error {
        match self {
            Self::Failed(error) => error,
            _ => Error::new(ErrorKind::Transient, "the guest ended before the command started", "Try again."),
        }
    }
}

/// The supervisor's first message to the machine.
#[derive(Serialize, Deserialize)]
pub struct Parts {
    pub resources: Resources,
    /// KVM and the kernel. Without them, the machine only serves its devices to QEMU.
    pub hypervisor: Option<(Fd, Fd)>,
    pub image: Fd,
    pub writable: Fd,
    /// The host's end of init's control connection.
    pub control: Fd,
    pub trace: Option<Fd>,
}

#[derive(Serialize, Deserialize)]
pub enum ToMachine {
    /// The answer to [`FromMachine::NeedsEmulator`]: a vhost-user socket for each device.
    Emulator(Vec<Fd>),
    /// Joins this socket to a port in the guest.
    Connect(u32, Fd),
}

/// The machine faces the guest, so none of this is trusted.
#[derive(Serialize, Deserialize)]
pub enum FromMachine {
    /// Asks for QEMU, with devices of these virtio IDs.
    NeedsEmulator(Vec<u32>),
    Started,
    Ended(Result<()>),
}
