//! The client of init's jobs. Each call is a request of its own, so any number of callers can use one job.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use base::text::{printable, timestamp};
use base64::prelude::{BASE64_STANDARD, Engine};
use protocol::agent::{AgentRequest, Cause};
use protocol::frame::{self, CHUNK, Receiver};
use protocol::job::{JobId, JobInfo, JobRequest, Log, MAX_LOG};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::agent::{AGENT_TIMEOUT, Agent};
use super::exit::ExitStatus;
use super::init_client::Guest;
use super::timed_reader::TimedReader;
use crate::config::{Signal, Stream, TerminalSize};
use crate::{Error, ErrorKind, Result};

/// The longest that one request waits in the guest. A longer wait is several.
const MAX_WAIT: Duration = Duration::from_secs(20);

/// A job that has been sent SIGKILL is usually gone at once, unless it is blocked in the kernel.
const KILL_WAIT: Duration = Duration::from_secs(10);

/// The end of the year 9999, which is the last that RFC 3339 can write.
pub(super) const LAST_TIME: Duration = Duration::from_secs(253_402_300_799);

/// A handle on a job: a command that was started [detached](crate::Exec::detach). Dropping it leaves the job as it
/// is. While a handle lasts, its workspace is not idle.
#[derive(Clone)]
pub struct Job {
    guest: Arc<dyn Guest>,
    id: JobId,
}

/// What a guest says of a job.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct JobStatus {
    /// The job's ID.
    pub id: String,
    /// Its process ID in the guest.
    pub pid: u32,
    /// The start of its command line. It is safe to print.
    pub command: String,
    /// `running`, `exited`, `signaled` or `timed_out`.
    pub status: &'static str,
    /// As a shell would report it, once the job has ended.
    pub exit_code: Option<u8>,
    /// The signal that ended it.
    pub signal: Option<u8>,
    /// Whether the guest's OOM killer killed it, or a descendant.
    pub oom_killed: bool,
    /// When it started, in RFC 3339 form.
    pub started_at: String,
    /// When it ended.
    pub completed_at: Option<String>,
    /// Whether its stdin is open.
    pub stdin: bool,
    /// Whether it has a terminal.
    pub tty: bool,
    /// The bytes that it has printed, which is the offset of the end of its log.
    pub output_bytes: u64,
}

/// Part of a job's log. Offsets count the bytes of both streams, in the order that they came.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct JobOutput {
    /// The job when this was read.
    pub job: JobStatus,
    /// The output, in order.
    pub pieces: Vec<(Stream, Vec<u8>)>,
    /// The bytes after the offset that was asked for which are no longer kept.
    pub dropped: u64,
    /// The offset to read on from.
    pub next_offset: u64,
}

/// Part of a job's log.
#[derive(Serialize, JsonSchema)]
pub struct JobDocument {
    #[serde(flatten)]
    job: JobStatus,
    /// Its standard output, in base64 unless text was asked for.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    /// The bytes after the offset that was asked for which are no longer kept.
    dropped: u64,
    /// The offset to read on from.
    next_offset: u64,
}

/// A job's output as it comes, with none dropped: the job waits for its follower. The first item comes at once, and
/// an empty one after each 20 s of silence. Dropping this leaves the job running.
pub struct FollowedJob {
    guest: Arc<dyn Guest>,
    frames: Option<Receiver<TimedReader>>,
    offset: u64,
}

impl FollowedJob {
    pub(crate) fn begin(guest: Arc<dyn Guest>, request: &AgentRequest, offset: u64) -> Result<Self> {
        Ok(Self { frames: Some(Agent(&*guest).begin(request, AGENT_TIMEOUT)?), guest, offset })
    }
}

impl Iterator for FollowedJob {
    type Item = Result<JobOutput>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut frames = self.frames.take()?;
        let log = Agent(&*self.guest).next_answer::<Option<Log>>(&mut frames).transpose()?;
        let output = log.and_then(|log| JobOutput::of(log, self.offset, MAX_LOG, &*self.guest));
        if let Ok(output) = &output {
            (self.frames, self.offset) = (Some(frames), output.next_offset);
        }
        Some(output)
    }
}

impl JobOutput {
    /// `offset` and `limit` are those that were asked for.
    fn of(log: Log, offset: u64, limit: usize, guest: &dyn Guest) -> Result<Self> {
        let len: usize = log.pieces.iter().map(|(_, bytes)| bytes.len()).sum();
        if len > limit {
            return Err(Agent(guest).connection_error(&std::io::ErrorKind::InvalidData.into()));
        }
        let stream_of =
            |stream| if stream == frame::Stream::Stderr { Stream::Stderr } else { Stream::Stdout };
        Ok(Self {
            job: JobStatus::of(log.job)?,
            pieces: log.pieces.into_iter().map(|(stream, bytes)| (stream_of(stream), bytes)).collect(),
            dropped: log.offset.saturating_sub(offset),
            next_offset: log.offset.saturating_add(len as u64),
        })
    }

    /// Its JSON form. As text, a character that the end cuts in two is left for the next read.
    #[doc(hidden)]
    pub fn document(&self, as_text: bool) -> JobDocument {
        let mut streams = [Vec::new(), Vec::new()];
        self.pieces.iter().for_each(|(stream, bytes)| streams[*stream as usize].extend(bytes));

        let mut next_offset = self.next_offset;
        if let Some((stream, piece)) = self.pieces.last().filter(|_| as_text && !self.is_last())
            && let Some(cut) = piece.utf8_chunks().last().map(|chunk| chunk.invalid())
            && str::from_utf8(cut).is_err_and(|error| error.error_len().is_none())
            && cut.len() < streams.iter().map(Vec::len).sum()
        {
            let bytes = &mut streams[*stream as usize];
            bytes.truncate(bytes.len() - cut.len());
            next_offset -= cut.len() as u64;
        }
        let [stdout, stderr] = streams.map(|bytes| {
            if as_text { String::from_utf8_lossy(&bytes).into() } else { BASE64_STANDARD.encode(bytes) }
        });
        JobDocument { job: self.job.clone(), stdout, stderr, dropped: self.dropped, next_offset }
    }

    /// Whether the job has ended, and this reaches the end of its log.
    pub fn is_last(&self) -> bool {
        self.job.exit_code.is_some() && (self.pieces.is_empty() || self.next_offset >= self.job.output_bytes)
    }
}

pub fn format_id(id: JobId) -> String {
    format!("{id:08x}")
}

fn no_such_job(id: &str) -> Error {
    let remedy = "`microagent jobs list NAME` shows the IDs. Jobs are forgotten when a workspace halts.";
    Error::new(ErrorKind::NotFound, format!("there is no job {id:.50}"), remedy)
}

impl JobStatus {
    fn of(info: JobInfo) -> Result<Self> {
        let time = |time: SystemTime| timestamp(time.min(UNIX_EPOCH + LAST_TIME));
        let (outcome, completed_at) = info.ended.unzip();
        let status = outcome.map(ExitStatus::of).transpose()?;
        Ok(Self {
            id: format_id(info.id),
            pid: info.pid,
            command: printable(&info.command),
            status: status.as_ref().map_or("running", ExitStatus::name),
            exit_code: status.as_ref().map(ExitStatus::code),
            signal: status.as_ref().and_then(ExitStatus::signal),
            oom_killed: info.oom_killed,
            started_at: time(info.started_at),
            completed_at: completed_at.map(time),
            stdin: info.has_stdin,
            tty: info.has_terminal,
            output_bytes: info.output_len,
        })
    }
}

impl Agent<'_> {
    pub fn jobs(&self) -> Result<Vec<JobStatus>> {
        self.ask::<Vec<JobInfo>>(&AgentRequest::Jobs, AGENT_TIMEOUT)?.into_iter().map(JobStatus::of).collect()
    }
}

impl Job {
    pub(crate) fn new(guest: Arc<dyn Guest>, id: &str) -> Result<Self> {
        Ok(Self { guest, id: JobId::from_str_radix(id.trim(), 16).map_err(|_| no_such_job(id))? })
    }

    /// The job's ID.
    pub fn id(&self) -> String {
        format_id(self.id)
    }

    /// The job as it is now.
    pub fn status(&self) -> Result<JobStatus> {
        self.wait(Some(Duration::ZERO))
    }

    /// Waits until the job has ended, or `timeout` has passed. It then has no exit code.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<JobStatus> {
        Ok(self.read(u64::MAX, 0, timeout)?.job)
    }

    /// Reads up to `limit` bytes of its log from `offset` on. If there are none yet, this waits for some or for the
    /// job's end, until `timeout` has passed. The newest 1 MiB of a log is kept.
    pub fn read(&self, offset: u64, limit: usize, timeout: Option<Duration>) -> Result<JobOutput> {
        let started = Instant::now();
        let limit = limit.min(MAX_LOG);
        loop {
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(started.elapsed()));
            let wait = left.min(MAX_WAIT);
            let log: Log = self.ask(JobRequest::Read { offset, limit: limit as u32, wait })?;
            if log.job.ended.is_none() && log.job.output_len <= offset && wait < left {
                continue;
            }

            return JobOutput::of(log, offset, limit, &*self.guest);
        }
    }

    /// Follows its output from `offset` on. An offset past the end stands for the end.
    pub fn follow(&self, offset: u64) -> Result<FollowedJob> {
        let request = AgentRequest::Job(self.id, JobRequest::Follow(offset));
        FollowedJob::begin(self.guest.clone(), &request, offset)
    }

    /// The note that it was [started](crate::Workspace::spawn_job) with, until it ends.
    pub fn note(&self) -> Result<String> {
        self.ask(JobRequest::Note)
    }

    /// Writes all of `bytes` to its stdin, and blocks while the job is not reading.
    pub fn write(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let part = &bytes[..bytes.len().min(CHUNK / 4)];
            let taken: u32 = self.ask(JobRequest::Write(part.into()))?;
            bytes = &bytes[part.len().min(taken as usize)..];
        }
        Ok(())
    }

    /// Ends its stdin. On a terminal, this types Ctrl-D.
    pub fn close_stdin(&self) -> Result<()> {
        self.ask(JobRequest::CloseStdin)
    }

    /// Resizes its terminal.
    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        self.ask(JobRequest::Resize(size.0))
    }

    /// Signals its process group. [`Signal::Kill`] reaches all its descendants, and waits for its end.
    pub fn signal(&self, signal: Signal) -> Result<JobStatus> {
        self.ask::<()>(JobRequest::Signal(signal as i32))?;
        self.wait(Some(if signal == Signal::Kill { KILL_WAIT } else { Duration::ZERO }))
    }

    fn ask<T: DeserializeOwned>(&self, request: JobRequest) -> Result<T> {
        let answer = Agent(&*self.guest).try_ask(&AgentRequest::Job(self.id, request), AGENT_TIMEOUT)?;
        answer.map_err(|failure| match failure.cause {
            Cause::NotFound => no_such_job(&self.id()),
            _ => {
                let remedy = "A job takes input only while it runs, if it was started with -i. Only -t gives it a terminal.";
                Error::new(ErrorKind::Conflict, failure.text, remedy)
            }
        })
    }
}
