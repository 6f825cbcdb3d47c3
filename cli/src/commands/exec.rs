//! `exec` and `connect`.

use std::ffi::OsString;
use std::fs::File;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use microagent::frontend::Target;
use microagent::{Error, Exec, Exit, ExitStatus, Host, Process, Result};

use crate::attach::{self, Input};
use crate::render::{Format, notice};

#[derive(clap::Args)]
pub struct Streams {
    /// Pass stdin to the command
    #[arg(short, long)]
    interactive: bool,

    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
}

impl Streams {
    pub fn apply(&self, exec: Exec) -> Exec {
        let exec = exec.stdin(self.interactive);
        if self.tty { exec.terminal(attach::terminal_size()) } else { exec }
    }

    pub fn is_raw(&self) -> bool {
        self.interactive && self.tty
    }
}

#[derive(clap::Args)]
pub struct ExecArgs {
    #[command(flatten)]
    target: Target,

    /// The command, which runs with no shell
    #[arg(required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,

    #[command(flatten)]
    streams: Streams,

    /// Pass this file to the command as its stdin; - means this program's stdin
    #[arg(long, value_name = "PATH")]
    stdin: Option<PathBuf>,

    /// Start the command as a job, and print its ID; with -i, its stdin stays open for `jobs attach`
    #[arg(short, long, conflicts_with = "stdin")]
    detach: bool,

    /// Ignored, since output always streams
    #[arg(long, hide = true)]
    stream: bool,

    #[command(flatten)]
    exec: Exec,
}

#[derive(clap::Args)]
pub struct ConnectArgs {
    #[command(flatten)]
    target: Target,

    /// Run this line, and return with its output and status
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    send: Option<OsString>,

    #[command(flatten)]
    exec: Exec,
}

pub fn exec(host: &Host, mut args: ExecArgs, format: Format) -> Result<u8> {
    args.streams.interactive |= args.stdin.is_some();
    let input = match args.stdin {
        Some(path) if path != Path::new("-") => Input::File(open_stdin_file(&path)?),
        _ => Input::Stdin,
    };
    let process =
        args.target.open(host)?.spawn(&args.streams.apply(args.exec.args(args.argv)).detach(args.detach))?;
    if args.detach {
        return report_job(process, format);
    }
    let raw = args.streams.is_raw() && matches!(input, Input::Stdin);
    attach_and_wait(process, input, raw, format)
}

fn report_job(process: Process, format: Format) -> Result<u8> {
    let output = process.collect()?;
    if format == Format::Json || output.exit.job.is_some() {
        format.print(&output, || output.exit.job.clone().unwrap_or_default())?;
    }
    Ok(if format == Format::Json { output.exit.status.code() } else { report_exit(&output.exit) })
}

fn open_stdin_file(path: &Path) -> Result<File> {
    let failed = |error| Error::io(format_args!("cannot read --stdin {}", path.display()), &error);
    let file = File::open(path).map_err(failed)?;
    if file.metadata().map_err(failed)?.is_dir() {
        return Err(failed(std::io::ErrorKind::IsADirectory.into()));
    }
    Ok(file)
}

pub fn connect(host: &Host, args: ConnectArgs, format: Format) -> Result<u8> {
    let workspace = args.target.open(host)?;
    if let Some(line) = args.send {
        return attach_and_wait(workspace.spawn_line(line, &args.exec)?, Input::Stdin, false, format);
    }

    let has_terminal = std::io::stdin().is_terminal() && format == Format::Text;
    let exec = if has_terminal { args.exec.terminal(attach::terminal_size()) } else { args.exec };
    let shell = workspace.connect(&exec)?;
    if has_terminal {
        notice(&format!("connected to {}; Ctrl-] detaches", workspace.name()));
    }
    attach_and_wait(shell, Input::Keys, has_terminal, format)
}

fn attach_and_wait(mut process: Process, input: Input, raw: bool, format: Format) -> Result<u8> {
    let raw_mode = attach::forward_input(&mut process, input, raw)?;
    if format == Format::Json {
        let output = process.collect()?;
        drop(raw_mode);
        format.print(&output, String::new)?;
        return Ok(output.exit.status.code());
    }

    attach::forward_output(&mut process)?;
    drop(raw_mode);
    let exit = process.wait()?;
    if raw && exit.status == ExitStatus::Detached {
        notice("detached; the shell runs on, and the same `microagent connect` returns to it");
    }
    Ok(report_exit(&exit))
}

/// Prints notices for what the exit status alone would not say, and returns that status.
pub fn report_exit(exit: &Exit) -> u8 {
    if let Some(reason) = exit.status.start_failure() {
        notice(reason);
    }
    if exit.status == ExitStatus::TimedOut {
        notice("the command was killed at its --timeout");
    }
    if exit.oom_killed {
        notice("the guest ran out of memory and killed a process; raise --memory");
    }
    if let Some(disk) = &exit.full_disk {
        notice(&disk.to_string());
    }
    if exit.status.code() != 0 {
        for denial in &exit.denials {
            notice(&denial.to_string());
        }
        if !exit.denials.is_empty() {
            notice("`microagent egress add NAME` adds rules to a workspace that exists");
        }
    }
    exit.status.code()
}
