//! Why a machine could not start or keep running.

use std::io;

/// A failure of the VMM.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This host cannot run Linux under KVM, for the reason given.
    #[error("KVM cannot run Linux here: {0}")]
    KvmUnavailable(&'static str),
    /// KVM would work, but not for this user.
    #[error("permission to open /dev/kvm was denied")]
    KvmDenied,
    /// This Mac cannot run virtual machines.
    #[error("Hypervisor.framework is not available on this Mac")]
    HvfUnavailable,
    /// Hypervisor.framework would work, but not for this program.
    #[error("this program is not signed with the entitlement com.apple.security.hypervisor")]
    HvfDenied,
    /// The kernel file is not one that this machine can boot.
    #[error("the kernel cannot be booted: {0}")]
    Kernel(String),
    /// A snapshot is damaged, or needs something that this host lacks.
    #[error("the saved memory cannot be restored here: {0}")]
    Snapshot(String),
    /// The machine asked for is beyond what the back end offers.
    #[error("{0}")]
    Unsupported(String),
    /// A vCPU reached a state that it cannot run from.
    #[error("a vCPU stopped unexpectedly: {0}")]
    Vcpu(String),
    /// The thread of this vCPU or device panicked.
    #[error("the {0} thread panicked")]
    Panicked(String),
    /// The host has no space for what the guest wrote to this device.
    #[error("the host has no space for the device {device}: {source}")]
    #[non_exhaustive]
    StorageFull {
        /// The name in the device's description.
        device: String,
        /// The error from the host.
        source: io::Error,
    },
    /// A call to the host failed.
    #[error("could not {action}: {source}")]
    #[non_exhaustive]
    Host {
        /// What was being done.
        action: String,
        /// The error from the host.
        source: io::Error,
    },
}

/// Names the action behind a host error.
pub(crate) trait During<T> {
    fn during(self, action: &str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &str) -> Result<T, Error> {
        self.map_err(|source| Error::Host { action: action.to_owned(), source: source.into() })
    }
}
