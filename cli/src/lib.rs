//! The `microagent` command: arguments in, text or JSON out. The library does the work.
//!
//! It is a library itself, so that another program can be the same command with more device models:
//! see [`microagent::register_device`].

mod args;
mod attach;
mod commands;
mod compat;
mod help;
mod progress;
mod render;
mod verbs;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use args::{Cli, Globals};
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches};
use commands::exec::ExecArgs;
use microagent::{Error, ErrorKind};
use render::Format;

const FAILED: u8 = 1;
const USAGE: u8 = 2;
const RETRY_LATER: u8 = 75;
const TIMED_OUT: u8 = 124;

/// The status of our own failure in `run` and `exec`, where every other status may be the command's.
const OWN_FAILURE: u8 = 125;

/// The parts of the command line that decide how an error is reported.
struct Reporter {
    format: Format,
    runs_a_command: bool,
    correlation_id: Option<String>,
}

/// Runs the command that this process was started with. Call it before any thread starts.
pub fn main() -> ExitCode {
    if let Some(code) = microagent::serve_if_helper() {
        return code;
    }
    let parsed = parse(&arguments()).and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let status = match parsed {
        Ok((Cli { globals, verb }, matches)) => {
            let reporter = Reporter::new(&globals, &matches);
            verbs::dispatch(verb, &globals, reporter.format)
                .unwrap_or_else(|error| reporter.report(&error, status_for(&error)))
        }
        Err(error) => report_usage(&error),
    };
    status.into()
}

/// Parses the command line. Copying the global flags into every verb takes longer than a whole `exec` in the
/// guest, so a line that starts with its verb is first tried with a parser for that verb alone. For `exec`, even
/// building the list of verbs is a measurable cost.
fn parse(args: &[OsString]) -> Result<ArgMatches, clap::Error> {
    let verb = args.get(1).and_then(|arg| match arg.to_str()? {
        "exec" => Some(ExecArgs::augment_args(clap::Command::new("exec"))),
        other => Cli::command().find_subcommand(other).cloned(),
    });
    if let Some(verb) = verb {
        let parser = Globals::augment_args(clap::Command::new("microagent")).subcommand(verb);
        if let Ok(matches) = parser.try_get_matches_from(args) {
            return Ok(matches);
        }
    }
    help::grouped_command().try_get_matches_from(args)
}

fn status_for(error: &Error) -> u8 {
    if error.is_retryable() { RETRY_LATER } else { FAILED }
}

/// The program's arguments. Under the name `microagent-supervisor`, the `supervisor` verb is implied.
fn arguments() -> Vec<OsString> {
    let mut args: Vec<_> = std::env::args_os().collect();
    if args.first().is_some_and(|program| Path::new(program).ends_with("microagent-supervisor")) {
        args.insert(1, "supervisor".into());
    }
    args
}

impl Reporter {
    fn new(globals: &Globals, matches: &ArgMatches) -> Self {
        let verb = matches.subcommand_name().unwrap_or_default();
        let correlation_id =
            matches.subcommand().and_then(|(_, flags)| flags.try_get_one("correlation_id").ok()?.cloned());
        let inner_verb = matches.subcommand().and_then(|(_, flags)| flags.subcommand_name());
        let passes_through =
            matches!(verb, "run" | "exec" | "connect" | "logs" | "diff" | "ssh" | "ssh-config")
                || verb == "jobs" && matches!(inner_verb, Some("logs" | "attach"));
        let format = globals.format(passes_through);
        Self { format, runs_a_command: matches!(verb, "run" | "exec"), correlation_id }
    }

    fn report(&self, error: &Error, status: u8) -> u8 {
        self.format.error(error, self.correlation_id.as_deref());
        self.status(status)
    }

    fn status(&self, status: u8) -> u8 {
        if self.runs_a_command { OWN_FAILURE } else { status }
    }
}

fn report_usage(error: &clap::Error) -> u8 {
    if !error.use_stderr() {
        let _ = error.print();
        return 0;
    }

    // Parse as much of the line as possible, to learn which format the error should have.
    let partial = Cli::command().ignore_errors(true).try_get_matches_from(arguments()).unwrap_or_default();
    let reporter = Reporter::new(&Globals::from_arg_matches(&partial).unwrap_or_default(), &partial);
    if reporter.format == Format::Text
        || error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
    {
        let _ = error.print();
        return reporter.status(USAGE);
    }
    reporter.report(
        &Error::new(ErrorKind::Permanent, render::usage_message(error), "Add --help to see the usage."),
        USAGE,
    )
}
