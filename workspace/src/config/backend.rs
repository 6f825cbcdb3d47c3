//! The back end that runs a guest: a hypervisor or an emulator.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// A way to run guests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

/// What isolates a guest from the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Isolation {
    /// The processor's virtualisation.
    Hardware,
    /// The correctness of an emulator.
    Emulated,
}

impl Backend {
    pub(crate) fn isolation(self) -> Isolation {
        if self == Self::Emulated { Isolation::Emulated } else { Isolation::Hardware }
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
