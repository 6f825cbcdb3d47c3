//! What runs a guest's instructions.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vmm::kvm::Kvm;

use crate::{Error, ErrorKind, Result};

/// A way to run guests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backend {
    /// The host's hypervisor where it has one that works, and otherwise `Emulated`, with a notice.
    #[default]
    Auto,
    /// Linux's hypervisor.
    Kvm,
    /// macOS's hypervisor.
    Hvf,
    /// QEMU's software CPU, with the same devices. It is slower, and a weaker boundary.
    Emulated,
}

/// What keeps a guest in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Isolation {
    /// The processor's virtualisation.
    Hardware,
    /// The correctness of an emulator.
    Emulated,
}

/// A back end that this host can run.
pub(crate) enum Selected {
    Kvm(Kvm),
    /// With the reason, if the caller did not ask for it.
    Emulated(Option<vmm::Error>),
}

impl Backend {
    pub(crate) fn isolation(self) -> Isolation {
        if self == Self::Emulated { Isolation::Emulated } else { Isolation::Hardware }
    }

    /// A host that has KVM but denies it to this user gets an error, never the weaker boundary.
    pub(crate) fn select(self) -> Result<Selected> {
        match self {
            Self::Emulated => Ok(Selected::Emulated(None)),
            Self::Hvf => {
                Err(Error::new(ErrorKind::Unsupported, "the hvf back end needs macOS", "Use --backend auto."))
            }
            Self::Kvm | Self::Auto => match Kvm::open() {
                Err(reason @ vmm::Error::KvmUnavailable(_)) if self == Self::Auto => {
                    Ok(Selected::Emulated(Some(reason)))
                }
                opened => Ok(Selected::Kvm(opened?)),
            },
        }
    }
}

impl Selected {
    pub fn backend(&self) -> Backend {
        match self {
            Self::Kvm(_) => Backend::Kvm,
            Self::Emulated(_) => Backend::Emulated,
        }
    }

    pub fn isolation(&self) -> Isolation {
        self.backend().isolation()
    }

    /// The system packages that it needs.
    pub fn needs(&self) -> &'static [crate::tools::Tool] {
        match self {
            Self::Kvm(_) => &[],
            Self::Emulated(_) => &[crate::tools::QEMU],
        }
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "kvm" | "linux-kvm" | "firecracker" => Ok(Self::Kvm),
            "hvf" | "apple-vf" => Ok(Self::Hvf),
            "emulated" => Ok(Self::Emulated),
            _ => Err(Error::invalid("the back ends are auto, kvm, hvf and emulated", "Name one of them.")),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
