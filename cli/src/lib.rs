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

/// For `run` and `exec`, every other status may be the command's own.
const OWN_FAILURE: u8 = 125;

/// What was typed, as far as it bears on reporting an error.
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
    let status = match parse(&words()).and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches))) {
        Ok((Cli { globals, verb }, matches)) => {
            let reporter = Reporter::new(&globals, &matches);
            verbs::dispatch(verb, &globals, reporter.format)
                .unwrap_or_else(|error| reporter.report(&error, status_for(&error)))
        }
        Err(error) => report_usage(&error),
    };
    status.into()
}

/// Copying the global flags into every verb takes longer than a whole `exec` in the guest. So a line
/// that starts with its verb is first read by a parser that knows no other. `exec` is short enough
/// that even listing the others shows.
fn parse(words: &[OsString]) -> Result<ArgMatches, clap::Error> {
    let verb = words.get(1).and_then(|word| match word.to_str()? {
        "exec" => Some(ExecArgs::augment_args(clap::Command::new("exec"))),
        other => Cli::command().find_subcommand(other).cloned(),
    });
    let narrow = verb.map(|verb| Globals::augment_args(clap::Command::new("microagent")).subcommand(verb));
    narrow
        .and_then(|narrow| narrow.try_get_matches_from(words).ok())
        .map_or_else(|| help::grouped_command().try_get_matches_from(words), Ok)
}

fn status_for(error: &Error) -> u8 {
    if error.is_retryable() { RETRY_LATER } else { FAILED }
}

/// Under the name `microagent-supervisor`, the verb is implied.
fn words() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.first().is_some_and(|program| Path::new(program).ends_with("microagent-supervisor")) {
        words.insert(1, "supervisor".into());
    }
    words
}

impl Reporter {
    fn new(globals: &Globals, matches: &ArgMatches) -> Self {
        let verb = matches.subcommand_name().unwrap_or_default();
        let correlation_id =
            matches.subcommand().and_then(|(_, flags)| flags.try_get_one("correlation_id").ok()?.cloned());
        let format = globals.format(matches!(verb, "run" | "exec" | "connect" | "logs" | "diff"));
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
    // Read what can be read of the line, to learn how its author wants errors reported.
    let partial = Cli::command().ignore_errors(true).try_get_matches_from(words()).unwrap_or_default();
    let reporter = Reporter::new(&Globals::from_arg_matches(&partial).unwrap_or_default(), &partial);
    if reporter.format == Format::Text
        || error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
    {
        let _ = error.print();
        return reporter.status(USAGE);
    }
    reporter.report(
        &Error::new(ErrorKind::Permanent, render::usage_fault(error), "Add --help to see the usage."),
        USAGE,
    )
}
