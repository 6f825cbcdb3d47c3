//! Options for running a command in a guest.

use std::ffi::{OsStr, OsString};
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use protocol::exec::{Attachment, WindowSize};
use schemars::JsonSchema;
use serde::Deserialize;

use super::environment::Environment;
use super::json_forms::Time;
use super::signal_number;
use super::units::parse_bytes;
use crate::{Error, Result};

/// A command to run, and how it is attached to its caller.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Exec {
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) argv: Vec<OsString>,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) environment: Environment,

    /// Run in this folder [default: the workspace's]
    #[arg(short = 'w', long, alias = "workdir", value_name = "PATH")]
    pub(crate) cwd: Option<String>,

    /// Run as this user, by name or number [default: the workspace's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub(crate) user: Option<String>,

    /// Kill the command and its descendants after this long, as 30 (seconds), 500ms or 5m
    #[arg(long, value_name = "TIME")]
    pub(crate) timeout: Option<Time>,

    /// The most standard output to keep in JSON, as 4096 (bytes) or 1M [default: 10M]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    #[serde(skip)]
    pub(crate) stdout_limit: Option<usize>,

    /// The most standard error to keep in JSON [default: 10M]
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    #[serde(skip)]
    pub(crate) stderr_limit: Option<usize>,

    #[arg(skip)]
    #[serde(skip)]
    pub(crate) stdin: bool,
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) terminal: Option<TerminalSize>,
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) attachment: Attachment,
}

impl Exec {
    /// Runs `argv` directly, with no shell. A run with an empty `argv`, the default, runs the image's Cmd.
    pub fn new(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::default().args(argv)
    }

    /// Appends arguments.
    pub fn args(mut self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.argv.extend(words.into_iter().map(|word| word.as_ref().to_owned()));
        self
    }

    /// Sets an environment variable, overriding the workspace's.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.set(name.into(), value.into());
        self
    }

    /// Runs the command in this folder, which must exist.
    pub fn cwd(self, path: impl Into<String>) -> Self {
        Self { cwd: Some(path.into()), ..self }
    }

    /// Runs the command as `USER[:GROUP]`, by name or number.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// Keeps stdin open for [`Process::take_stdin`]. By default it is empty.
    pub fn stdin(self, open: bool) -> Self {
        Self { stdin: open, ..self }
    }

    /// Runs the command on a terminal. All its output is then stdout.
    pub fn terminal(self, size: TerminalSize) -> Self {
        Self { terminal: Some(size), ..self }
    }

    /// Kills the command and all its descendants after this long. Zero is no limit.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout.into()), ..self }
    }

    /// Starts the command in a workspace and leaves it to run, as a job whose ID is in [`Exit::job`](crate::Exit::job).
    /// With [`stdin`](Self::stdin), that stays open for [`Job::write`](crate::Job::write).
    pub fn detach(self, detach: bool) -> Self {
        Self { attachment: if detach { Attachment::Detached } else { Attachment::Attached }, ..self }
    }

    /// Keeps at most this many bytes of a stream when output is collected. The default is 10 MiB.
    pub fn limit(self, stream: Stream, bytes: usize) -> Self {
        match stream {
            Stream::Stdout => Self { stdout_limit: Some(bytes), ..self },
            Stream::Stderr => Self { stderr_limit: Some(bytes), ..self },
        }
    }

    pub(crate) fn limits(&self) -> [usize; 2] {
        [self.stdout_limit, self.stderr_limit].map(|limit| limit.unwrap_or(10 << 20))
    }
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy)]
pub struct TerminalSize(pub(crate) WindowSize);

impl TerminalSize {
    /// A terminal of this height and width.
    pub fn new(rows: u16, columns: u16) -> Self {
        Self(WindowSize { rows, columns })
    }
}

/// One of a command's outputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// A signal for a command, with its number in the guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names are those of signal(7)")]
pub enum Signal {
    Hangup = 1,
    Interrupt = 2,
    Quit = 3,
    Kill = 9,
    User1 = 10,
    User2 = 12,
    Terminate = 15,
}

impl FromStr for Signal {
    type Err = Error;

    /// Reads a name such as `SIGTERM` or `term`, or a number.
    fn from_str(text: &str) -> Result<Self> {
        let all = [
            Self::Hangup,
            Self::Interrupt,
            Self::Quit,
            Self::Kill,
            Self::User1,
            Self::User2,
            Self::Terminate,
        ];
        let found = all.into_iter().find(|signal| Some(*signal as i32) == signal_number(text));
        found.ok_or_else(|| {
            Error::invalid(
                format!("the signal \"{text:.50}\" cannot be sent"),
                "Give HUP, INT, QUIT, KILL, USR1, USR2 or TERM.",
            )
        })
    }
}
