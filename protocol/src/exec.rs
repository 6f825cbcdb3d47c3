//! An exec connection: one [`Command`], then [`Input`] and stdin one way, and [`Event`]s and
//! output the other. If the host closes the connection first, init kills the command.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::frame::Stream;

/// How many bytes of stdin the host may send ahead of [`Event::StdinTaken`].
///
/// With this bound init can always read the connection, so a signal never waits behind input
/// that the command is not reading.
pub const STDIN_WINDOW: usize = 1 << 20;

/// A process to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct Command {
    /// The program and its arguments. A program with no slash is looked up on `PATH`.
    pub argv: Vec<Vec<u8>>,
    /// Names and values. A later entry replaces an earlier one. Init adds `HOME` if it is absent.
    pub env: Vec<(Vec<u8>, Vec<u8>)>,
    /// `USER[:GROUP]`, by name or number. Empty means root.
    pub user: String,
    /// The working directory.
    pub workdir: String,
    /// Whether to create `workdir` if it is missing.
    pub make_workdir: bool,
    /// Whether the host will send stdin.
    pub stdin: bool,
    /// Runs the command on a pseudo-terminal of this size. All its output is then stdout.
    pub terminal: Option<WindowSize>,
    /// How long the command may run before it and all its descendants are killed.
    pub timeout: Option<Duration>,
    /// How the command is tied to this connection.
    pub attachment: Attachment,
    /// The privileges that the command gives up.
    pub limits: Limits,
}

/// Restrictions on a command's privileges. The default restricts nothing.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Limits {
    /// A bit mask of the capabilities that the command may have. `None` allows all.
    pub capabilities: Option<u64>,
    /// Whether to set `no_new_privs`, so that exec never grants privileges.
    pub no_new_privileges: bool,
    /// Whether the command sees the root as read-only, except for `/tmp` and other mounts.
    pub read_only_root: bool,
}

/// How a command is tied to its connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attachment {
    /// Its streams pass over the connection until it ends.
    #[default]
    Attached,
    /// It is started and left to run, as a [job](crate::job). An init without those discards its output.
    Detached,
    /// The connection reattaches to a matching command that was left by [`Input::Detach`], and is sent its recent
    /// output. If there is none, the command is started.
    Resumed,
    /// The workspace's own command. If the connection breaks it keeps running, and the next connection reattaches.
    Own,
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    /// Height.
    pub rows: u16,
    /// Width.
    pub columns: u16,
}

/// From the host, while the command runs.
#[derive(Debug, Serialize, Deserialize)]
pub enum Input {
    /// For stdin, this is EOF. For stdout or stderr, the host has stopped reading, so writes should fail.
    Close(Stream),
    /// Sends the signal with this Linux number to the command's process group.
    Signal(i32),
    /// The terminal changed size.
    Resize(WindowSize),
    /// Leaves the command running for a later [`Attachment::Resumed`].
    Detach,
    /// Makes a [job](crate::job) of the command, once it has taken the input that was sent. Its log starts with the
    /// output that the host has not been sent.
    BecomeJob,
}

/// From init, while the command runs.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// This many bytes of stdin were written to the command, and no longer count against [`STDIN_WINDOW`].
    StdinTaken(u32),
    /// The last message. All output written before the command ended has been sent.
    Ended {
        /// How it ended.
        outcome: Outcome,
        /// Whether the OOM killer killed the command or a descendant.
        oom_killed: bool,
        /// A filesystem that was full, if the command failed.
        #[serde(default, deserialize_with = "crate::appended")]
        full_disk: Option<FullDisk>,
        /// The job that it has become, if it was started detached.
        #[serde(default, deserialize_with = "crate::appended")]
        job: Option<crate::job::JobId>,
    },
}

/// A filesystem with no room for more data, or for more files.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FullDisk {
    /// Where it is mounted.
    pub mountpoint: String,
    /// Its kind, which determines the setting that sizes it.
    pub kind: DiskKind,
}

/// The kinds of filesystem that commands write to.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum DiskKind {
    /// The root, a copied folder or a bundle.
    Managed,
    /// A disk that the user supplied.
    Attached,
    /// A [`Tmpfs`](crate::control::Tmpfs).
    Tmpfs,
    /// `/dev/shm`.
    SharedMemory,
}

/// How a command ended.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Outcome {
    /// It exited with this status.
    Exited(u8),
    /// The signal with this Linux number ended it.
    Signaled(u8),
    /// It was killed at its timeout.
    TimedOut,
    /// It keeps running without this connection.
    Detached,
    /// It never ran, for this reason.
    NotStarted(StartFailure, String),
}

/// What kept a command from starting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StartFailure {
    /// The program does not exist.
    NotFound,
    /// The program exists but cannot be executed.
    NotExecutable,
    /// The user or group is not in the image.
    User,
    /// The working directory cannot be made or entered.
    Workdir,
    /// The guest lacks memory, disk space or descriptors.
    Resources,
}
