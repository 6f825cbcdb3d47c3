//! One error type: what went wrong, of what kind, and what to do about it.

use std::fmt::Display;
use std::io;

use base::text::printable;
use base::versioned;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of microagent's own. A command that fails inside a guest is not one.
///
/// Its text is safe to print: control characters from guests and images are escaped.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    remediation: String,
    retryable: bool,
}

/// The class of an [`Error`], for programs to act on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The same request may succeed later.
    Transient,
    /// The request, or something it needs, is wrong.
    Permanent,
    /// Something else has the name, or is in the way.
    Conflict,
    /// Something that was named does not exist.
    NotFound,
    /// The host is short of memory, disk space or descriptors.
    ResourceExhausted,
    /// This host or release cannot do it.
    Unsupported,
    /// Permission was refused.
    PolicyDenied,
}

impl Error {
    /// An error with its cause and its remedy.
    pub fn new(kind: ErrorKind, message: impl Display, remediation: impl Display) -> Self {
        Self {
            kind,
            message: printable(&message.to_string()),
            remediation: printable(&remediation.to_string()),
            retryable: matches!(kind, ErrorKind::Transient | ErrorKind::ResourceExhausted),
        }
    }

    /// An error for a failed system call. `action` says what could not be done.
    pub fn io(action: impl Display, error: &io::Error) -> Self {
        use io::ErrorKind::*;
        use rustix::io::Errno;
        let (kind, remedy) = match (error.kind(), Errno::from_io_error(error)) {
            (StorageFull | QuotaExceeded, _) => {
                (ErrorKind::ResourceExhausted, "Free some disk space, or give --state-dir on a larger disk.")
            }
            (OutOfMemory | WouldBlock, _) | (_, Some(Errno::MFILE | Errno::NFILE)) => (
                ErrorKind::ResourceExhausted,
                "Wait for other workspaces to end, or raise the limits on memory, processes and open files.",
            ),
            (PermissionDenied | ReadOnlyFilesystem, _) => (
                ErrorKind::PolicyDenied,
                "Check the path's permissions. --state-dir moves microagent's own files.",
            ),
            (NotFound, _) => (ErrorKind::NotFound, "Check the path."),
            (IsADirectory | NotADirectory | AlreadyExists, _) => (ErrorKind::Permanent, "Check the path."),
            _ => (ErrorKind::Permanent, RUN_DOCTOR),
        };
        Self::new(kind, format!("{action}: {error}"), remedy)
    }

    /// Like [`Error::io`], for a user's file at or under `path`. The remedy names `path`, not the state
    /// directory.
    pub(crate) fn users_file(action: impl Display, path: &std::path::Path, error: &io::Error) -> Self {
        let failed = Self::io(action, error);
        let remedy = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                format!("Free some space on the disk that holds {}.", path.display())
            }
            _ => format!("Check that {} can be written to.", path.display()),
        };
        Self::new(failed.kind, failed.message, remedy)
    }

    pub(crate) fn invalid(message: impl Display, remediation: impl Display) -> Self {
        Self::new(ErrorKind::Permanent, message, remediation)
    }

    /// Rebuilds an error from a less trusted process, escaping its text and recomputing `retryable`.
    pub(crate) fn sanitized(self) -> Self {
        Self::new(self.kind, self.message, self.remediation)
    }

    /// Prefixes the message with `subject` and a colon.
    pub(crate) fn about(self, subject: impl Display) -> Self {
        Self::new(self.kind, format!("{subject}: {}", self.message), self.remediation)
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What the user can do about it.
    pub fn remediation(&self) -> &str {
        &self.remediation
    }

    /// Whether the same request may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.retryable
    }
}

/// The remedy when a snapshot's memory cannot be restored.
pub const COLD_BOOT_REMEDY: &str = "Add --cold to boot from its disks alone.";

pub const RUN_DOCTOR: &str = "Run `microagent doctor` to check this host.";

/// Says what could not be done when a system call fails.
pub trait Cannot<T> {
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Cannot<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|error| Error::io(format_args!("cannot {action}"), &error.into()))
    }
}

#[doc(hidden)]
impl From<&versioned::Error> for Error {
    fn from(error: &versioned::Error) -> Self {
        match error {
            versioned::Error::Io(path, error) => Self::io(path.display(), error),
            versioned::Error::Damaged(..) => {
                Self::invalid(error, "Delete that file, then fetch or install it again.")
            }
            versioned::Error::NewerFormat(..) => {
                Self::new(ErrorKind::Unsupported, error, "Upgrade microagent, or use another --state-dir.")
            }
        }
    }
}

#[doc(hidden)]
impl From<versioned::Error> for Error {
    fn from(error: versioned::Error) -> Self {
        Self::from(&error)
    }
}

#[doc(hidden)]
impl From<rootfs::Error> for Error {
    fn from(error: rootfs::Error) -> Self {
        use ErrorKind::*;
        use rootfs::Error as Image;
        let (kind, remedy) = match &error {
            Image::Io(path, error) => return Self::io(path.display(), error),
            Image::Reference(..) => (
                Permanent,
                "Name an image as ubuntu, registry/repo:tag, oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE.",
            ),
            Image::NotFound(_) => (
                NotFound,
                "Check the name. `microagent setup` makes local/busybox, and `microagent images load` adds archives.",
            ),
            Image::Ambiguous(_) => {
                (Permanent, "Choose one as oci:PATH:TAG, or name it with `images load --tag`.")
            }
            Image::Platform { .. } => (Unsupported, "Use an image built for that architecture."),
            Image::Corrupt(_) => (Permanent, "Fetch, export or build the image again."),
            Image::Unsupported(_) => (Unsupported, "Rebuild the image without it."),
            Image::TooLarge(_) => (Permanent, "Use a smaller image."),
            Image::Denied(_) => (
                PolicyDenied,
                "Check the name, and log in with `docker login` or `podman login`, or set DOCKER_CONFIG.",
            ),
            Image::Blocked(_, remedy) => (PolicyDenied, remedy.as_str()),
            Image::Proxy(error) => return error.into(),
            Image::RateLimited(_) => (
                Transient,
                "Log in with `docker login`, which raises most limits, or use --registry-mirror, or wait.",
            ),
            Image::Barred(_) => (
                PolicyDenied,
                "Check the name. The server's operator can add --egress-allow HOST:PORT or --allow-login REGISTRY.",
            ),
            Image::Credentials(_) => {
                (Permanent, "Correct it, or run `docker login` or `podman login` again.")
            }
            Image::Untrusted(_) => (
                PolicyDenied,
                "Install ca-certificates, trust its authority with --registry-ca FILE, or allow plain HTTP with --insecure-registry HOST.",
            ),
            Image::Refused(_) => (Permanent, "Check the name, and that the registry holds the whole image."),
            Image::InUse(_) => {
                (Conflict, "It can go once the workspaces that use it are gone, and its runs have ended.")
            }
            Image::TooSmall(..) => (Permanent, "Raise --size-mib."),
            Image::Registry(_) => (Transient, "Check the network and the registry's name, then try again."),
            Image::Record(error) => return error.into(),
            Image::DamagedBlob(_) => (
                Permanent,
                "Remove its image with `microagent images rm`, or all with `images prune --all`, and fetch it again.",
            ),
        };
        Self::new(kind, &error, remedy)
    }
}

#[doc(hidden)]
impl From<vmm::Error> for Error {
    fn from(error: vmm::Error) -> Self {
        use ErrorKind::*;
        use vmm::Error as Vmm;
        let (kind, remedy) = match &error {
            Vmm::Host { action, source, .. } => return Self::io(format_args!("cannot {action}"), source),
            Vmm::KvmUnavailable(_) => (
                Unsupported,
                "Turn on virtualisation in the firmware or the cloud instance, or use --backend emulated.",
            ),
            Vmm::KvmDenied => (
                PolicyDenied,
                "Run `sudo usermod -aG kvm $USER` and log in again, or accept a weaker boundary with --backend emulated.",
            ),
            Vmm::HvfUnavailable => {
                (Unsupported, "Use a Mac with Apple Silicon and macOS 15 or later, not a virtual one.")
            }
            Vmm::HvfDenied => (
                PolicyDenied,
                "Build it with `make dist`, or run `codesign --force --sign - --entitlements packaging/entitlements.plist` on it.",
            ),
            Vmm::Kernel(_) => {
                (Permanent, "Give an uncompressed kernel for this host, or run `microagent kernel build`.")
            }
            Vmm::Snapshot(_) => (Unsupported, COLD_BOOT_REMEDY),
            Vmm::Unsupported(_) => (Unsupported, "Ask for a different machine, or use another back end."),
            _ => (Permanent, RUN_DOCTOR),
        };
        Self::new(kind, error, remedy)
    }
}

#[doc(hidden)]
impl From<&outbound::ProxyError> for Error {
    fn from(error: &outbound::ProxyError) -> Self {
        use outbound::ProxyFault::{Forbidden, LoginNeeded, LoginRefused, LoginUnsupported};
        let kind = match error.fault {
            _ if error.may_pass() => ErrorKind::Transient,
            Forbidden(..) | LoginNeeded | LoginRefused | LoginUnsupported => ErrorKind::PolicyDenied,
            _ => ErrorKind::Permanent,
        };
        Self::new(kind, error, error.remedy())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_text_cannot_drive_a_terminal() {
        let error = Error::invalid("a\x1b]0;title\x07\r\u{9b}\u{202e}\nnaïve", "");
        assert_eq!(error.to_string(), "a\\u{1b}]0;title\\u{7}\\r\\u{9b}\\u{202e}\nnaïve");
    }
}
