//! `run`.

use std::ffi::OsString;
use std::time::Duration;

use microagent::{Exec, ExitStatus, Host, Result, Spec, Summary};

use crate::attach;
use crate::render::{Format, notice};

#[derive(clap::Args)]
#[command(
    override_usage = "microagent run [OPTIONS] IMAGE [ARGV]...\n       microagent run [OPTIONS] --image IMAGE --exec LINE"
)]
pub struct RunArgs {
    /// The image, then the command. Every word after the image belongs to the guest
    #[arg(value_name = "IMAGE [ARGV]", trailing_var_arg = true, required_unless_present = "image")]
    words: Vec<OsString>,

    /// Pass stdin to the command
    #[arg(short, long)]
    interactive: bool,

    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,

    /// Kill the command after this long, as 30 (seconds), 500ms or 5m; 0 is no limit
    #[arg(long, value_name = "TIME", value_parser = microagent::parse_duration)]
    timeout: Option<Duration>,

    /// Remove the workspace afterwards, which is the default
    #[arg(long)]
    rm: bool,

    #[command(flatten)]
    spec: Spec,
}

pub fn run(host: &Host, args: RunArgs, format: Format) -> Result<u8> {
    let (mut spec, mut words) = (args.spec, args.words.into_iter().peekable());
    if let Some(image) = words.next_if(|_| !spec.has_image()) {
        spec = spec.image(image.to_string_lossy());
        words.next_if(|word| word == "--");
    }
    let mut exec = Exec::new(words).stdin(args.interactive);
    if args.tty {
        exec = exec.terminal(attach::terminal_size());
    }
    if let Some(timeout) = args.timeout.filter(|timeout| !timeout.is_zero()) {
        exec = exec.timeout(timeout);
    }

    let mut run = host.spawn(&spec, &exec)?;
    let raw_mode = attach::forward_input(&mut run, args.interactive && args.tty)?;
    if format == Format::Json {
        let output = run.collect()?;
        drop(raw_mode);
        format.print(&output, String::new)?;
        return Ok(output.summary.status.code());
    }
    attach::forward_output(&mut run)?;
    drop(raw_mode);
    let summary = run.wait()?;
    explain(&summary);
    Ok(summary.status.code())
}

/// Says what the exit status alone would not.
fn explain(summary: &Summary) {
    match &summary.status {
        ExitStatus::NotFound(reason) | ExitStatus::NotExecutable(reason) => notice(reason),
        ExitStatus::TimedOut => notice("the command was killed at its --timeout"),
        _ => {}
    }
    if summary.oom_killed {
        notice(&format!(
            "the guest ran out of its {} MiB and killed a process; raise --memory",
            summary.resources.memory_mib
        ));
    }
}
