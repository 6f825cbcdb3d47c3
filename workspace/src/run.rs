//! One command in a VM of its own, which ends with it.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use protocol::exec::{Obstacle, Outcome};

use crate::backend::Selected;
use crate::error::{Cannot, printable};
use crate::exec::{Connection, Step};
use crate::process::{Ending, Launch, Supervisor};
use crate::{Backend, Controller, Error, ErrorKind, Exec, ExitStatus, Host, ImageInfo, Isolation};
use crate::{Output, Resources, Result, Spec, Stdin, Stream};

/// What ran, and how it ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Summary {
    /// The workspace's name.
    pub workspace: String,
    /// The back end that ran it. This is never `Auto`.
    pub backend: Backend,
    /// What kept the guest in.
    pub isolation: Isolation,
    /// What it booted from.
    pub image: ImageInfo,
    /// Its size.
    pub resources: Resources,
    /// How the command ended.
    pub status: ExitStatus,
    /// Whether the guest killed the command, or a descendant, for want of memory.
    pub oom_killed: bool,
    /// When the command was sent to the guest.
    pub started_at: SystemTime,
    /// When its end was reported.
    pub exited_at: SystemTime,
    pub(crate) phases: Vec<(&'static str, Duration)>,
}

/// A command that is running. If this is dropped, or its process dies, the VM ends and its files
/// are removed.
pub struct Run {
    connection: Connection,
    supervisor: Supervisor,
    clock: Stopwatch,
    /// Complete but for the command's end.
    summary: Summary,
    ended: Option<std::io::Result<(Outcome, bool)>>,
}

struct Stopwatch {
    last: Instant,
    laps: Vec<(&'static str, Duration)>,
}

impl Stopwatch {
    /// Ends a phase, whose last part another process has timed as the phases in `within`.
    fn lap(&mut self, name: &'static str, within: &[(&'static str, Duration)]) {
        let elapsed = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        self.laps.push((name, elapsed.saturating_sub(within.iter().map(|(_, time)| *time).sum())));
        self.laps.extend(within);
    }
}

impl Host {
    /// Runs a command to its end, and collects its output.
    pub fn run(&self, spec: &Spec, exec: &Exec) -> Result<Output> {
        self.spawn(spec, exec)?.collect()
    }

    /// Boots a VM and starts a command in it. On first use this fetches the image and builds the
    /// kernel.
    pub fn spawn(&self, spec: &Spec, exec: &Exec) -> Result<Run> {
        let mut clock = Stopwatch { last: Instant::now(), laps: Vec::new() };
        let reference =
            spec.image.as_ref().ok_or_else(|| Error::invalid("no image was given", "Name one."))?.parse()?;
        let ((name, hostname), resources, draft) =
            (spec.names()?, spec.resources()?, spec.draft_command(exec, &*self.progress)?);
        let selected = self.select_backend()?;
        let image = self.store().get(&reference, spec.pull.unwrap_or_default().into())?;
        let command = draft.complete(&image.config, &hostname)?;
        let kernel = self.kernel_to_boot(spec.kernel.as_deref())?;
        let create = |path| File::create(path).cannot(format_args!("write the trace {path:?}"));
        let trace = spec.trace_devices.as_ref().map(create).transpose()?;
        clock.lap("prepare", &[]);

        let (backend, isolation, info) =
            (selected.backend(), selected.isolation(), ImageInfo::of(image.listed));
        let launch = Launch {
            folder: self.runs_dir().join(&name).into(),
            hostname,
            resources,
            timeout: exec.timeout,
            kvm: if let Selected::Kvm(kvm) = selected { Some(kvm.into()) } else { None },
            kernel: kernel.into(),
            image: image.disk.into(),
            trace: trace.map(Into::into),
        };
        let (mut supervisor, times) = Supervisor::launch(&self.supervisor, launch)?;
        clock.lap("processes", &[("machine", times.machine), ("kernel", times.kernel), ("root", times.root)]);

        let (ours, theirs) = UnixStream::pair().cannot("connect to the guest")?;
        supervisor.open_exec(theirs);
        let started_at = SystemTime::now();
        let connection = Connection::start(ours, &command).map_err(|error| match error.kind() {
            std::io::ErrorKind::InvalidData => {
                Error::invalid("the command and its environment are over 4 MiB", "Shorten them.")
            }
            _ => supervisor.explain(&error).into_error(),
        })?;
        let summary = Summary {
            workspace: name,
            backend,
            isolation,
            image: info,
            resources,
            status: ExitStatus::TimedOut,
            oom_killed: false,
            started_at,
            exited_at: started_at,
            phases: Vec::new(),
        };
        Ok(Run { connection, supervisor, clock, summary, ended: None })
    }
}

impl Run {
    /// A handle for signals and the like.
    pub fn controller(&self) -> Controller {
        self.connection.controller.clone()
    }

    /// The command's stdin, once, if [`Exec::stdin`] kept it open.
    pub fn take_stdin(&mut self) -> Option<Stdin> {
        self.connection.stdin.take()
    }

    /// Blocks for the next piece of output. After `None`, [`wait`](Self::wait) says why there is no
    /// more. A command whose output is not read waits, so nothing piles up.
    pub fn read(&mut self) -> Option<(Stream, &[u8])> {
        if self.ended.is_none() {
            self.ended = Some(match self.connection.step() {
                Ok(Step::Wrote(stream)) => return Some((stream, self.connection.data())),
                Ok(Step::Ended { outcome, oom_killed }) => Ok((outcome, oom_killed)),
                Err(error) => Err(error),
            });
        }
        None
    }

    /// Waits for the command, discarding any output not yet read, and ends the VM.
    pub fn wait(mut self) -> Result<Summary> {
        drop(self.take_stdin());
        let ended = loop {
            self.read();
            if let Some(ended) = self.ended.take() {
                break ended;
            }
        };
        let Self { mut supervisor, mut clock, mut summary, .. } = self;
        summary.exited_at = SystemTime::now();
        clock.lap("command", &[]);
        let (outcome, oom_killed) = match ended {
            Ok(ended) => supervisor.finish().map(|()| ended)?,
            Err(error) => match supervisor.explain(&error) {
                Ending::TimedOut => (Outcome::TimedOut, false),
                ending => return Err(ending.into_error()),
            },
        };
        clock.lap("cleanup", &[]);
        Ok(Summary { status: status_of(outcome)?, oom_killed, phases: clock.laps, ..summary })
    }
}

fn status_of(outcome: Outcome) -> Result<ExitStatus> {
    match outcome {
        Outcome::Exited(code) => Ok(ExitStatus::Exited(code)),
        Outcome::Signaled(signal) => Ok(ExitStatus::Signaled(signal)),
        Outcome::TimedOut => Ok(ExitStatus::TimedOut),
        Outcome::NotStarted(obstacle, reason) => match obstacle {
            Obstacle::NotFound => Ok(ExitStatus::NotFound(printable(&reason))),
            Obstacle::NotExecutable => Ok(ExitStatus::NotExecutable(printable(&reason))),
            Obstacle::User => {
                Err(Error::invalid(reason, "Give --user a name that the image has, or a number."))
            }
            Obstacle::Workdir => Err(Error::invalid(reason, "Give --workdir a folder.")),
            Obstacle::Resources => {
                Err(Error::new(ErrorKind::ResourceExhausted, reason, "Raise --memory or --size-mib."))
            }
        },
    }
}
