//! Jobs: commands that were started [detached](crate::exec::Attachment::Detached). Init keeps them and their
//! recent output in memory, so they carry on wherever that memory is restored.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::exec::{Outcome, WindowSize};
use crate::frame::Stream;

/// A job's ID. It is random, so one from an earlier boot names no job of a later one.
pub type JobId = u32;

/// The most output that is kept of one job, and the most that one read gives.
pub const MAX_LOG: usize = 1 << 20;

/// The longest that init leaves a follower with no message.
pub const FOLLOW_INTERVAL: Duration = Duration::from_secs(20);

/// What to do with one job. An unknown ID is answered with [`Cause::NotFound`](crate::agent::Cause::NotFound).
#[derive(Debug, Serialize, Deserialize)]
pub enum JobRequest {
    /// Init gives an `Answer<Log>`, once there is output past `offset`, the job has ended, or `wait` has passed.
    Read {
        /// Where to start, counting the bytes of both outputs in the order that they came.
        offset: u64,
        /// The most bytes to give.
        limit: u32,
        /// The longest that init waits.
        wait: Duration,
    },
    /// Init writes to the job's stdin for up to a second, and gives the number of bytes as an `Answer<u32>`.
    Write(Vec<u8>),
    /// Init ends the job's stdin, and gives an `Answer<()>`.
    CloseStdin,
    /// Init resizes the job's terminal, and gives an `Answer<()>`.
    Resize(WindowSize),
    /// Init sends a signal to the job's process group, or SIGKILL to all its descendants, and gives an `Answer<()>`.
    Signal(i32),
    /// Init gives an `Answer<Option<Log>>` at once, with the output from this offset on. It gives another whenever
    /// there is more or [`FOLLOW_INTERVAL`] has passed, and `None` after the job's end. Meanwhile the job waits for
    /// the host, so that nothing is dropped.
    Follow(u64),
    /// Init gives the text that the job was started with as an `Answer<String>`. It is empty once the job has ended.
    Note,
}

/// What init knows of a job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobInfo {
    /// Its ID.
    pub id: JobId,
    /// Its process ID.
    pub pid: u32,
    /// The start of its command line.
    pub command: String,
    /// When it started.
    pub started_at: SystemTime,
    /// How and when it ended.
    pub ended: Option<(Outcome, SystemTime)>,
    /// Whether the OOM killer killed it or a descendant.
    pub oom_killed: bool,
    /// Whether its stdin is open.
    pub has_stdin: bool,
    /// Whether it has a terminal.
    pub has_terminal: bool,
    /// The bytes that it has printed, kept or not.
    pub output_len: u64,
}

/// Part of a job's output.
#[derive(Debug, Serialize, Deserialize)]
pub struct Log {
    /// The job as it was when this was read.
    pub job: JobInfo,
    /// The offset of the first piece. It is past the one that was asked for if older output has been dropped.
    pub offset: u64,
    /// The output, in order.
    pub pieces: Vec<(Stream, Vec<u8>)>,
}
