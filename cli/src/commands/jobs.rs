//! `jobs`.

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use microagent::frontend::{JobTarget, KillJobRequest, Target, WaitJobRequest, success};
use microagent::{Error, Host, Job, JobOutput, JobStatus, Result, Stream};
use serde_json::json;
use signal_hook::consts::SIGWINCH;
use signal_hook::iterator::Signals;

use crate::attach::{self, RawMode};
use crate::render::{Format, notice, table, write_error};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List a workspace's jobs
    #[command(visible_alias = "ls")]
    List(Target),
    /// Print a job's output
    Logs {
        #[command(flatten)]
        target: JobTarget,
        /// Keep printing until the job ends. JSON is then one object on each line
        #[arg(short, long)]
        follow: bool,
        /// Start after this many bytes of its output
        #[arg(long, value_name = "BYTES", default_value_t = 0)]
        offset: u64,
    },
    /// Wait for a job to end, and exit with its status
    Wait(WaitJobRequest),
    /// End a job and its descendants, or send it another signal
    Kill(KillJobRequest),
    /// Print a job's output and pass stdin to it, until it ends or Ctrl-] detaches
    Attach {
        #[command(flatten)]
        target: JobTarget,
        /// Start after this many bytes of its output
        #[arg(long, value_name = "BYTES", default_value_t = 0)]
        offset: u64,
    },
}

pub fn run(host: &Host, verb: Verb, format: Format) -> Result<u8> {
    match verb {
        Verb::List(target) => {
            let jobs = target.open(host)?.jobs()?;
            let row =
                |job: &JobStatus| [job.id.clone(), state(job), job.started_at.clone(), job.command.clone()];
            format.print(&json!({ "ok": true, "jobs": jobs }), || {
                table(["ID", "STATUS", "STARTED", "COMMAND"], jobs.iter().map(row))
            })?;
            Ok(0)
        }
        Verb::Logs { target, follow, offset } => {
            print_log(&target.open(host)?, offset, follow, format).map(|_| 0)
        }
        Verb::Wait(request) => {
            let job = request.run(host)?;
            report(&job, format)?;
            Ok(job.exit_code.unwrap_or(crate::TIMED_OUT))
        }
        Verb::Kill(request) => report(&request.run(host)?, format).map(|()| 0),
        Verb::Attach { target, offset } => attach(&target.open(host)?, offset, format),
    }
}

fn state(job: &JobStatus) -> String {
    job.exit_code.map_or(job.status.into(), |code| format!("{} ({code})", job.status.replace('_', " ")))
}

fn report(job: &JobStatus, format: Format) -> Result<()> {
    format.print(&success(job), || format!("{}: {}", job.id, state(job)))
}

/// Returns the job as it was at the last read.
fn print_log(job: &Job, mut offset: u64, follow: bool, format: Format) -> Result<JobStatus> {
    loop {
        let output = job.read(offset, usize::MAX, (!follow).then_some(Duration::ZERO))?;
        let is_open = match format {
            Format::Json if follow => format.print_next(&success(&output.document(false)), String::new)?,
            Format::Json => format.print(&success(&output.document(false)), String::new).map(|()| true)?,
            Format::Text => write_pieces(&output)?,
        };
        if !follow || !is_open || output.is_last() {
            return Ok(output.job);
        }
        offset = output.next_offset;
    }
}

/// Returns false once a pipe is closed.
fn write_pieces(output: &JobOutput) -> Result<bool> {
    if output.dropped > 0 {
        notice(&format!("{} bytes of its output are no longer kept", output.dropped));
    }
    for (stream, bytes) in &output.pieces {
        let sink: &mut dyn Write =
            if *stream == Stream::Stdout { &mut io::stdout() } else { &mut io::stderr() };
        match sink.write_all(bytes).and_then(|()| sink.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(false),
            written => written.map_err(|error| write_error(*stream, &error))?,
        }
    }
    Ok(true)
}

/// Exits with the job's status, or with 0 after detaching. The end of our stdin ends the job's.
fn attach(job: &Job, offset: u64, format: Format) -> Result<u8> {
    let failed = |error| Error::io("cannot attach to the job", &error);
    let status = job.status()?;
    let is_typed = io::stdin().is_terminal();
    if status.tty && is_typed && status.exit_code.is_none() {
        let (job, mut resizes) = (job.clone(), Signals::new([SIGWINCH]).map_err(failed)?);
        job.resize(attach::terminal_size())?;
        let follow_size = move || resizes.forever().for_each(|_| _ = job.resize(attach::terminal_size()));
        thread::Builder::new().spawn(follow_size).map_err(failed)?;
    }

    let raw_mode = RawMode::enter(status.tty && status.stdin);
    if status.stdin {
        let (job, restorer) = (job.clone(), raw_mode.clone());
        let input = if is_typed { attach::Input::Keys } else { attach::Input::Stdin };
        let pass_input = move || {
            if attach::copy_input(&input, |bytes| job.write(bytes).is_ok()) {
                drop(restorer);
                notice("detached; the job runs on");
                std::process::exit(0);
            }
            let _ = job.close_stdin();
        };
        thread::Builder::new().spawn(pass_input).map_err(failed)?;
    }
    Ok(print_log(job, offset, true, format)?.exit_code.unwrap_or(0))
}
