//! Chooses a back end that this host can run.

use vmm::Native;

use crate::Result;
use crate::assets::Tool;
use crate::config::{Backend, Isolation};

const NATIVE: Backend = if cfg!(target_os = "macos") { Backend::Hvf } else { Backend::Kvm };

/// A back end that this host can run.
pub enum SelectedBackend {
    Hardware(Native),
    /// With the reason, if the caller did not ask for it.
    Emulated(Option<vmm::Error>),
}

impl SelectedBackend {
    /// A host that has KVM but denies it to this user gets an error, never the weaker boundary.
    pub fn select(wanted: Backend) -> Result<Self> {
        match wanted {
            Backend::Emulated if NATIVE == Backend::Kvm => Ok(Self::Emulated(None)),
            Backend::Auto | NATIVE => match Native::open() {
                Err(reason @ vmm::Error::KvmUnavailable(_)) if wanted == Backend::Auto => {
                    Ok(Self::Emulated(Some(reason)))
                }
                opened => Ok(Self::Hardware(opened?)),
            },
            _ => Err(wanted.wrong_system()),
        }
    }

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
    pub fn needs(&self) -> &'static [Tool] {
        match self {
            #[cfg(target_os = "linux")]
            Self::Emulated(_) => &[crate::assets::QEMU],
            _ => &[],
        }
    }
}
