//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

/// A failure to find, fetch, check or convert an image. Messages may quote the image's own text.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text does not name an image.
    #[error("{0:?} is not an image reference: {1}")]
    Reference(String, String),
    /// Nothing has this name.
    #[error("{0}")]
    NotFound(String),
    /// The name fits more than one image, or an image has no name.
    #[error("{0}")]
    Ambiguous(String),
    /// The image is not for this machine.
    #[error("the image is for {found}, and {wanted} is needed")]
    Platform {
        /// The platforms that the image has.
        found: String,
        /// The platform that it had to have.
        wanted: String,
    },
    /// The image breaks its specification, or does not match its digests.
    #[error("the image is damaged: {0}")]
    Corrupt(String),
    /// The image is valid, but uses something that cannot be converted.
    #[error("the image cannot be used: {0}")]
    Unsupported(String),
    /// The image is past a stated limit.
    #[error("the image is too large: {0}")]
    TooLarge(String),
    /// The registry refused access.
    #[error("{0}")]
    Denied(String),
    /// Something other than a login blocks the request, such as a firewall. The second field is the remedy.
    #[error("{0}")]
    Blocked(String, String),
    /// The host's proxy could not be used.
    #[error(transparent)]
    Proxy(#[from] outbound::ProxyError),
    /// The registry has had too many requests.
    #[error("{0}")]
    RateLimited(String),
    /// A [`Guard`](crate::Guard) forbids an address or a stored login that the pull needs.
    #[error("{0}")]
    Barred(String),
    /// The credentials for a registry could not be read.
    #[error("{0}")]
    Credentials(String),
    /// No trusted connection to the registry could be made.
    #[error("{0}")]
    Untrusted(String),
    /// The registry refused the request, and a retry would not help.
    #[error("{0}")]
    Refused(String),
    /// A workspace is using the image.
    #[error("{0} is in use by a workspace")]
    InUse(String),
    /// The filesystem does not fit in the size asked for, in MiB.
    #[error("the image's files do not fit in {0} MiB; {1} MiB is enough")]
    TooSmall(u32, u64),
    /// The registry could not be reached, or failed.
    #[error("{0}")]
    Registry(String),
    /// One of the store's records cannot be used.
    #[error(transparent)]
    Record(#[from] base::versioned::Error),
    /// One of the store's blobs is gone or has changed.
    #[error("the image store's copy of {0} is missing or damaged")]
    DamagedBlob(base::Digest),
    /// A file could not be read or written.
    #[error("{}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
}

impl Error {
    pub(crate) fn not_stored(name: &crate::ImageName) -> Self {
        Self::NotFound(format!("{name} is not in the image store"))
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Names the file behind an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        // Our own errors cross `Read` and `Write` inside an `io::Error`.
        self.map_err(|error| {
            error.downcast().unwrap_or_else(|error| Error::Io(path.as_ref().to_owned(), error))
        })
    }
}
