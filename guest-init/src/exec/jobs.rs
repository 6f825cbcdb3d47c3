//! The table of jobs. Each has a thread that moves its output into its log, so a job waits for no reader
//! but a [`Follower`].

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use protocol::exec::{Command, WindowSize};
use protocol::job::{JobId, JobInfo, Log, MAX_LOG};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use rustix::rand::{GetRandomFlags, getrandom};

use super::job_log::{JobLog, PIECE_LEN};
use super::launch::Process;
use super::stdio::{self, END_OF_INPUT, OUTPUTS};

/// The memory for all logs together. Past it, the largest loses its oldest output.
const MAX_LOGS: usize = 8 << 20;

/// The most jobs that are remembered after their end.
const MAX_ENDED: usize = 256;

/// A job's output is left unread while a follower is this many bytes behind.
const MAX_BEHIND: u64 = 256 << 10;

/// How often a job that waits for a follower looks for its own end and deadline.
const HELD_INTERVAL: Duration = Duration::from_millis(100);

const MAX_COMMAND_CHARS: usize = 200;
const WRITE_TIMEOUT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

struct Job {
    info: JobInfo,
    log: JobLog,
    /// Present until the job has ended and no descendant holds its outputs.
    process: Option<Process>,
    stdin: Option<Arc<File>>,
    terminal: Option<File>,
    note: String,
    /// The offset of each follower.
    followers: Vec<u64>,
    /// The length of its log when it ended. Its descendants may print more.
    final_len: u64,
}

/// Oldest first.
static JOBS: Mutex<Vec<Job>> = Mutex::new(Vec::new());

/// Signalled when a job prints or ends.
static CHANGED: Condvar = Condvar::new();

/// Signalled when a follower reads on or leaves.
static FOLLOWED: Condvar = Condvar::new();

fn jobs() -> MutexGuard<'static, Vec<Job>> {
    JOBS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_job<T>(id: JobId, work: impl FnOnce(&mut Job) -> io::Result<T>) -> io::Result<T> {
    work(jobs().iter_mut().find(|job| job.info.id == id).ok_or(ErrorKind::NotFound)?)
}

impl Job {
    fn describe(&self) -> JobInfo {
        JobInfo { output_len: self.log.end(), has_stdin: self.stdin.is_some(), ..self.info.clone() }
    }

    fn is_held(&self) -> bool {
        self.followers.iter().any(|offset| offset + MAX_BEHIND < self.log.end())
    }

    /// Whether the log has a piece that no follower needs.
    fn can_drop_output(&self) -> bool {
        self.log.end_of_oldest().is_some_and(|end| self.followers.iter().all(|offset| *offset >= end))
    }

    fn remove_follower(&mut self, offset: u64) {
        if let Some(index) = self.followers.iter().position(|one| *one == offset) {
            self.followers.swap_remove(index);
        }
        FOLLOWED.notify_all();
    }

    fn process(&mut self) -> io::Result<&mut Process> {
        self.process.as_mut().ok_or(ErrorKind::NotFound.into())
    }
}

/// Makes a job of a command that has just been started.
pub fn adopt(process: Process, command: &Command) -> io::Result<JobId> {
    add(process, command, String::new(), Vec::new())
}

/// The same, with a follower from its first byte on.
pub fn adopt_followed(process: Process, command: &Command, note: String) -> io::Result<Follower> {
    add(process, command, note, vec![0]).map(|id| Follower { id, offset: 0 })
}

fn add(mut process: Process, command: &Command, note: String, followers: Vec<u64>) -> io::Result<JobId> {
    let mut random = [0; 4];
    getrandom(&mut random, GetRandomFlags::INSECURE)?;
    let mut jobs = jobs();
    let mut id = JobId::from_ne_bytes(random);
    while jobs.iter().any(|job| job.info.id == id) {
        id = id.wrapping_add(1);
    }

    let has_terminal = process.streams.is_terminal;
    let outputs = std::mem::take(&mut process.streams.outputs);
    let start = || {
        let terminal = outputs[0].as_ref().filter(|_| has_terminal).map(File::try_clone).transpose()?;
        let exit = Some(process.child.as_fd().try_clone_to_owned()?);
        let reader = Reader { id, outputs, exit, deadline: process.deadline };
        thread::Builder::new().spawn(move || reader.run()).map(|_| terminal)
    };
    let terminal = start().inspect_err(|_| _ = process.cgroup.kill())?;

    let line = command.argv.join(&b' ');
    let info = JobInfo {
        id,
        pid: process.child.pid(),
        command: String::from_utf8_lossy(&line).chars().take(MAX_COMMAND_CHARS).collect(),
        started_at: SystemTime::now(),
        ended: None,
        oom_killed: false,
        has_stdin: false,
        has_terminal,
        output_len: 0,
    };
    let stdin = process.streams.stdin.take().map(Arc::new);
    jobs.push(Job {
        info,
        log: JobLog::default(),
        process: Some(process),
        stdin,
        terminal,
        note,
        followers,
        final_len: 0,
    });
    Ok(id)
}

/// The thread of one job.
struct Reader {
    id: JobId,
    outputs: [Option<File>; 2],
    /// Becomes readable when the command exits.
    exit: Option<OwnedFd>,
    deadline: Option<Instant>,
}

impl Reader {
    fn run(mut self) -> io::Result<()> {
        let mut timed_out = false;
        while self.exit.is_some() || self.outputs.iter().any(Option::is_some) {
            let is_held = self.wait_for_followers();
            let has_exited = self.wait(is_held);
            for index in 0..OUTPUTS.len() {
                let output = self.outputs[index].as_ref();
                self.log_output(
                    index,
                    if has_exited { output.map_or(0, stdio::capacity) } else { usize::from(!is_held) },
                );
            }
            if has_exited {
                self.record_end(timed_out)?;
            } else if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                timed_out = with_job(self.id, |job| job.process()?.enforce_deadline()).unwrap_or(false);
            }
        }

        let mut jobs = jobs();
        if let Some(process) =
            jobs.iter_mut().find(|job| job.info.id == self.id).and_then(|job| job.process.take())
        {
            process.cgroup.release();
        }
        let excess = jobs.iter().filter(|job| job.process.is_none()).count().saturating_sub(MAX_ENDED);
        jobs.extract_if(.., |job| {
            job.process.is_none() && job.followers.is_empty() && job.info.id != self.id
        })
        .take(excess)
        .for_each(drop);
        Ok(())
    }

    /// Returns whether one is still too far behind.
    fn wait_for_followers(&self) -> bool {
        let is_held = |jobs: &mut Vec<Job>| jobs.iter().any(|job| job.info.id == self.id && job.is_held());
        FOLLOWED.wait_timeout_while(jobs(), HELD_INTERVAL, is_held).is_ok_and(|(_, wait)| wait.timed_out())
    }

    /// Waits for output, the deadline or the command's exit, unless it is to look only. Returns whether it has exited.
    fn wait(&self, only_looks: bool) -> bool {
        let all = self.exit.iter().map(AsFd::as_fd).chain(self.outputs.iter().flatten().map(AsFd::as_fd));
        let mut fds: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = only_looks.then_some(Duration::ZERO).or(left);
        if poll(&mut fds, left.and_then(|left| left.try_into().ok()).as_ref()).is_err() {
            crate::system::wait_for_memory();
        }
        self.exit.is_some() && !fds[0].revents().is_empty()
    }

    /// Reads until the output is empty, or at least `wanted` bytes have come.
    fn log_output(&mut self, index: usize, mut wanted: usize) {
        let mut buffer = [0; PIECE_LEN];
        while let (Some(output), 1..) = (&mut self.outputs[index], wanted) {
            match output.read(&mut buffer) {
                Ok(len @ 1..) => {
                    append(self.id, index, &buffer[..len]);
                    wanted = wanted.saturating_sub(len);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // A terminal reports EOF as an error.
                Ok(0) | Err(_) => self.outputs[index] = None,
            }
        }
    }

    fn record_end(&mut self, timed_out: bool) -> io::Result<()> {
        (self.exit, self.deadline) = (None, None);
        with_job(self.id, |job| {
            let process = job.process()?;
            let (outcome, oom_killed) = (process.outcome(timed_out)?, process.cgroup.had_oom_kill());
            (job.info.ended, job.info.oom_killed) = (Some((outcome, SystemTime::now())), oom_killed);
            (job.stdin, job.note, job.final_len) = (None, String::new(), job.log.end());
            // A terminal hangs up when its command ends.
            if job.terminal.take().is_some() {
                self.outputs = [None, None];
            }
            CHANGED.notify_all();
            Ok(())
        })
    }
}

fn append(id: JobId, output: usize, bytes: &[u8]) {
    let mut jobs = jobs();
    if let Some(job) = jobs.iter_mut().find(|job| job.info.id == id) {
        job.log.push(OUTPUTS[output], bytes);
        while job.log.memory() > MAX_LOG && job.can_drop_output() {
            job.log.drop_oldest();
        }
    }
    while jobs.iter().map(|job| job.log.memory()).sum::<usize>() > MAX_LOGS
        && let Some(largest) =
            jobs.iter_mut().rev().filter(|job| job.can_drop_output()).max_by_key(|job| job.log.memory())
    {
        largest.log.drop_oldest();
    }
    CHANGED.notify_all();
}

pub fn list() -> Vec<JobInfo> {
    jobs().iter().map(Job::describe).collect()
}

pub fn read(id: JobId, offset: u64, limit: usize, wait: Duration) -> io::Result<Log> {
    let has_no_news = |jobs: &mut Vec<Job>| {
        jobs.iter().any(|job| job.info.id == id && job.info.ended.is_none() && job.log.end() <= offset)
    };
    drop(CHANGED.wait_timeout_while(jobs(), wait, has_no_news));
    with_job(id, |job| {
        let (offset, pieces) = job.log.read(offset, limit);
        Ok(Log { job: job.describe(), offset, pieces })
    })
}

pub fn note(id: JobId) -> io::Result<String> {
    with_job(id, |job| Ok(job.note.clone()))
}

/// A reader that misses nothing, since its job waits for it.
pub struct Follower {
    id: JobId,
    offset: u64,
}

impl Follower {
    pub fn new(id: JobId, offset: u64) -> io::Result<Self> {
        with_job(id, |job| {
            let offset = offset.min(job.log.end());
            job.followers.push(offset);
            Ok(Self { id, offset })
        })
    }

    /// Returns the next output, and whether that reaches the job's end.
    pub fn read(&mut self, wait: Duration) -> io::Result<(Log, bool)> {
        let log = read(self.id, self.offset, MAX_BEHIND as usize, wait)?;
        let next = log.offset + log.pieces.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>();
        with_job(self.id, |job| {
            job.followers.push(next);
            job.remove_follower(std::mem::replace(&mut self.offset, next));
            let is_last = log.job.ended.is_some() && next >= job.final_len;
            Ok((log, is_last))
        })
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some(job) = jobs().iter_mut().find(|job| job.info.id == self.id) {
            job.remove_follower(self.offset);
        }
    }
}

/// Returns how many bytes the job took, which is 0 if it did not read in time.
pub fn write(id: JobId, bytes: &[u8]) -> io::Result<u32> {
    let stdin = with_job(id, |job| job.stdin.clone().ok_or(io::Error::other("its stdin is not open")))?;
    poll(&mut [PollFd::new(&*stdin, PollFlags::OUT)], Some(&WRITE_TIMEOUT))?;
    match (&*stdin).write(bytes) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        written => Ok(written? as u32),
    }
}

/// A terminal stays open, since more can be typed after Ctrl-D.
pub fn close_stdin(id: JobId) -> io::Result<()> {
    with_job(id, |job| match (&job.stdin, &job.terminal) {
        (Some(stdin), Some(_)) => (&**stdin).write_all(END_OF_INPUT),
        _ => {
            job.stdin = None;
            Ok(())
        }
    })
}

pub fn resize(id: JobId, size: WindowSize) -> io::Result<()> {
    with_job(id, |job| {
        stdio::resize(job.terminal.as_ref().ok_or(io::Error::other("it has no terminal"))?, size);
        Ok(())
    })
}

/// Does nothing to a job that has ended.
pub fn signal(id: JobId, number: i32) -> io::Result<()> {
    let signal = Signal::from_named_raw(number).ok_or(io::Error::other("that signal cannot be sent"))?;
    with_job(id, |job| {
        match &job.process {
            Some(process) if signal == Signal::KILL => process.cgroup.kill()?,
            Some(process) => process.child.signal(signal),
            None => {}
        }
        Ok(())
    })
}
