//! A command's exit status.

use std::time::SystemTime;

use base::text::printable;
use protocol::exec::{Outcome, StartFailure};

use crate::state::{Decision, FullDisk};
use crate::{Error, ErrorKind, Result};

/// How and when a command ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Exit {
    /// How it ended.
    pub status: ExitStatus,
    /// The ID of its [job](crate::Workspace::job), if it was started [detached](crate::Exec::detach).
    pub job: Option<String>,
    /// Whether the guest's OOM killer killed the command, or a descendant.
    pub oom_killed: bool,
    /// One of the guest's disks that was full, if the command failed.
    pub full_disk: Option<FullDisk>,
    /// The first ten distinct egress denials in its workspace while it ran. A run has
    /// these in [`Summary::denials`](crate::Summary::denials) instead.
    pub denials: Vec<Decision>,
    /// When the command was sent to the guest.
    pub started_at: SystemTime,
    /// When its end was reported.
    pub completed_at: SystemTime,
}

/// How a command ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExitStatus {
    /// It exited with this status.
    Exited(u8),
    /// The signal with this number ended it.
    Signaled(u8),
    /// It was killed because its timeout passed.
    TimedOut,
    /// It was left running.
    Detached,
    /// Its program does not exist. The text says more.
    NotFound(String),
    /// Its program cannot be executed. The text says why.
    NotExecutable(String),
}

impl ExitStatus {
    /// The status as a shell would report it: 124 for a timeout, 126 and 127 for a program that
    /// could not start, and 128 plus the number for a signal.
    pub fn code(&self) -> u8 {
        match self {
            Self::Exited(code) => *code,
            Self::Signaled(signal) => signal | 128,
            Self::TimedOut => 124,
            Self::Detached => 0,
            Self::NotExecutable(_) => 126,
            Self::NotFound(_) => 127,
        }
    }

    /// Its name in JSON.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Exited(_) => "exited",
            Self::Signaled(_) => "signaled",
            Self::TimedOut => "timed_out",
            Self::Detached => "detached",
            Self::NotFound(_) | Self::NotExecutable(_) => "failed_to_start",
        }
    }

    pub(crate) fn signal(&self) -> Option<u8> {
        if let Self::Signaled(signal) = self { Some(*signal) } else { None }
    }

    /// Why the command never ran, if it did not.
    pub fn start_failure(&self) -> Option<&str> {
        match self {
            Self::NotFound(reason) | Self::NotExecutable(reason) => Some(reason),
            _ => None,
        }
    }

    /// Converts init's report. A bad user or working directory, or a lack of resources, is an error and not a
    /// status.
    pub(crate) fn of(outcome: Outcome) -> Result<Self> {
        match outcome {
            Outcome::Exited(code) => Ok(Self::Exited(code)),
            Outcome::Signaled(signal) => Ok(Self::Signaled(signal)),
            Outcome::TimedOut => Ok(Self::TimedOut),
            Outcome::Detached => Ok(Self::Detached),
            Outcome::NotStarted(start_failure, reason) => match start_failure {
                StartFailure::NotFound => Ok(Self::NotFound(printable(&reason))),
                StartFailure::NotExecutable => Ok(Self::NotExecutable(printable(&reason))),
                StartFailure::User => {
                    Err(Error::invalid(reason, "Give --user a name that the image has, or a number."))
                }
                StartFailure::Workdir => Err(Error::invalid(reason, "Give --workdir or --cwd a folder.")),
                StartFailure::Resources => {
                    Err(Error::new(ErrorKind::ResourceExhausted, reason, "Raise --memory or --size-mib."))
                }
            },
        }
    }
}
