//! What runs a guest's instructions.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vmm::Native;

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

const NATIVE: Backend = if cfg!(target_os = "macos") { Backend::Hvf } else { Backend::Kvm };

/// A back end that this host can run.
pub(crate) enum Selected {
    Hardware(Native),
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
            Self::Emulated if NATIVE == Self::Kvm => Ok(Selected::Emulated(None)),
            Self::Auto | NATIVE => match Native::open() {
                Err(reason @ vmm::Error::KvmUnavailable(_)) if self == Self::Auto => {
                    Ok(Selected::Emulated(Some(reason)))
                }
                opened => Ok(Selected::Hardware(opened?)),
            },
            _ => Err(self.wrong_system()),
        }
    }

    pub(crate) fn wrong_system(self) -> Error {
        let system = if self == Self::Hvf { "macOS" } else { "Linux" };
        Error::new(
            ErrorKind::Unsupported,
            format!("the {self} back end needs {system}"),
            "Use --backend auto.",
        )
    }
}

impl Selected {
    pub fn backend(&self) -> Backend {
        match self {
            Self::Hardware(_) => NATIVE,
            Self::Emulated(_) => Backend::Emulated,
        }
    }

    pub fn isolation(&self) -> Isolation {
        self.backend().isolation()
    }

    /// The system packages that it needs.
    pub fn needs(&self) -> &'static [crate::tools::Tool] {
        match self {
            #[cfg(target_os = "linux")]
            Self::Emulated(_) => &[crate::tools::QEMU],
            _ => &[],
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
