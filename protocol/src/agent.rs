//! An agent connection: one [`AgentRequest`] from the host, and then the exchange that the request describes.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Feature;
use crate::exec::Command;
use crate::job::{JobId, JobRequest};
use crate::tunnel::{Endpoint, Listener};
use crate::user_files::FileRequest;

/// Work that init does itself, so that it needs no program from the image.
#[derive(Debug, Serialize, Deserialize)]
pub enum AgentRequest {
    /// Init sends the [tree](crate::tree) at a path.
    CopyOut {
        /// Where it is.
        path: Vec<u8>,
        /// Whether a symlink there stands for what it points to.
        follow: bool,
    },
    /// The host sends a [tree](crate::tree), and init gives an `Answer<()>`.
    CopyIn {
        /// Where it goes.
        path: Vec<u8>,
        /// Its name, if `path` is a folder to put it in.
        name: Option<Vec<u8>>,
        /// The `USER[:GROUP]` who will own it.
        user: String,
    },
    /// Init sends an OCI layer as data, and then an `Answer<()>`.
    Layer {
        /// Whether it holds the whole root, and not only what differs from the image.
        whole: bool,
    },
    /// Init gives an `Answer<Usage>`.
    Usage,
    /// Init makes an HTTP request on its loopback, and gives the status as an `Answer<u16>`.
    HttpGet {
        /// The TCP port.
        port: u16,
        /// The request's target.
        path: String,
    },
    /// Init times a pattern of work on the root disk, and gives an `Answer<Duration>`.
    DiskBench(DiskBench),
    /// Init takes `take` bytes of data, sends `give`, and then an `Answer<()>`, again and again.
    StreamBench {
        /// Bytes from the host.
        take: u32,
        /// Bytes to the host.
        give: u32,
    },
    /// Init freezes every command, and gives an `Answer<()>`.
    Freeze {
        /// This and [`Thaw`](Self::Thaw) are ignored if one with a higher turn has come.
        turn: u64,
        /// Whether to write out the disks too.
        sync: bool,
    },
    /// Init lets the commands go on, and gives an `Answer<()>`.
    Thaw {
        /// As for [`Freeze`](Self::Freeze).
        turn: u64,
    },
    /// Init sets the wall clock, and gives an `Answer<()>`.
    SetClock(SystemTime),
    /// Init answers questions about a copied [folder](crate::folder), until the host closes the connection.
    Browse {
        /// The serial number of its disk.
        disk: String,
    },
    /// Init sends part of a file as data, and then the file's length as an `Answer<u64>`.
    ReadFile {
        /// Where it is. Symlinks are followed.
        path: Vec<u8>,
        /// The bytes that are wanted.
        range: Range<u64>,
    },
    /// The host sends [one file](crate::tree::send_file), and init gives an `Answer<()>`.
    WriteFile {
        /// Where it goes. Symlinks are followed, and a file that is there passes on its owner and mode.
        path: Vec<u8>,
        /// Its mode, whatever is there.
        mode: Option<u32>,
        /// The `USER[:GROUP]` who will own a new file.
        user: String,
    },
    /// Init gives an `Answer<(Vec<Entry>, u64)>`: some of a folder's [entries](crate::folder::Entry) in
    /// order of name, and how many it has in all.
    ListFiles {
        /// Where it is. Symlinks are followed.
        path: Vec<u8>,
        /// The entries that are wanted, of which the first [`MAX_LISTED`] are given.
        range: Range<u64>,
    },
    /// Init writes out the disks, and gives an `Answer<()>`.
    Sync,
    /// Init waits for a connection to a TCP port of its loopback, and makes a [tunnel](crate::tunnel) of it.
    Accept {
        /// The port. Init listens on it from the first request until the guest ends.
        port: u16,
    },
    /// Init gives an `Answer<Vec<JobInfo>>`, oldest first.
    Jobs,
    /// Init acts on one job.
    Job(JobId, JobRequest),
    /// Init connects, and makes a [tunnel](crate::tunnel) of that.
    Connect(Endpoint),
    /// Init listens until the host closes this connection. It gives the port or the path as an `Answer<String>`, and
    /// then a `u64` for each connection, for [`Endpoint::Accepted`].
    Listen(Listener),
    /// Init gives an `Answer<Vec<Listening>>`.
    Listening,
    /// Init gives the `Answer<Account>` of this `USER[:GROUP]`.
    Account(String),
    /// Init replaces the files of these delivered secrets, each whole, and gives an `Answer<()>`.
    ReplaceSecrets(Vec<(String, Vec<u8>)>),
    /// Init starts a command as a job that has this [note](JobRequest::Note), and goes on as for [`JobRequest::Follow`].
    /// A program that does not exist is answered with [`Cause::NotFound`].
    StartJob(Command, String),
    /// Init acts on a file as a user.
    UserFiles(FileRequest),
}

impl AgentRequest {
    /// The feature that an init must have to understand this. A new request needs one.
    pub fn required_feature(&self) -> Option<Feature> {
        match self {
            Self::Sync => Some(Feature::SyncDisks),
            Self::Accept { .. } => Some(Feature::Accept),
            Self::UserFiles(_) => Some(Feature::UserFiles),
            Self::Jobs | Self::Job(..) | Self::StartJob(..) => Some(Feature::Jobs),
            Self::Connect(_) | Self::Listen(_) | Self::Listening => Some(Feature::Tunnels),
            Self::Account(_) => Some(Feature::Ssh),
            Self::ReplaceSecrets(_) => Some(Feature::ReplaceSecrets),
            Self::CopyOut { .. }
            | Self::CopyIn { .. }
            | Self::Layer { .. }
            | Self::Usage
            | Self::HttpGet { .. }
            | Self::DiskBench(_)
            | Self::StreamBench { .. }
            | Self::Freeze { .. }
            | Self::Thaw { .. }
            | Self::SetClock(_)
            | Self::Browse { .. }
            | Self::ReadFile { .. }
            | Self::WriteFile { .. }
            | Self::ListFiles { .. } => None,
        }
    }
}

/// With the longest names and links, this many entries nearly fill a message.
pub const MAX_LISTED: usize = 900;

/// Direct reads or writes of one file, one at a time.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct DiskBench {
    /// The length of the file.
    pub span: u32,
    /// The length of each transfer. If the transfers do not cover the span, they are scattered in it.
    pub block: u32,
    /// How many transfers to make.
    pub count: u32,
    /// Whether they are writes.
    pub write: bool,
    /// Flushes the disk after every so many, or never if this is 0.
    pub flush_every: u32,
}

/// What a guest says that it is using.
#[derive(Debug, Serialize, Deserialize)]
pub struct Usage {
    /// The memory that its kernel manages, in bytes.
    pub memory_total: u64,
    /// How much of that programs could still have.
    pub memory_available: u64,
    /// The size of its root filesystem, in bytes.
    pub disk_total: u64,
    /// How much of that is free.
    pub disk_available: u64,
    /// The processes and threads that commands have started.
    pub tasks: u64,
    /// The time since it booted.
    pub uptime: Duration,
}

/// What the guest's `/etc/passwd` says of a user.
#[derive(Debug, Serialize, Deserialize)]
pub struct Account {
    /// The user's name. It is empty for a number that has no entry.
    pub name: String,
    /// The home folder, if that exists.
    pub home: Option<String>,
    /// The login shell, if that exists and lets a user in.
    pub shell: Option<String>,
}

/// How a request went.
pub type Answer<T> = Result<T, Failure>;

/// Why a request failed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    /// Its class.
    pub cause: Cause,
    /// The details, for people.
    pub text: String,
}

/// The classes of [`Failure`]. Error numbers differ between the host's system and the guest's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// A file does not exist.
    NotFound,
    /// A disk is full.
    Full,
    /// A file may not be read or written.
    Denied,
    /// Anything else.
    Other,
}

impl Failure {
    /// `error`, as it concerns `subject`.
    pub fn with(subject: impl std::fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let cause = match error.kind() {
            ErrorKind::NotFound => Cause::NotFound,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Cause::Full,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Cause::Denied,
            _ => Cause::Other,
        };
        Self { cause, text: format!("{subject}: {error}") }
    }
}
