//! The `microagent` command: arguments in, text or JSON out. The library does the work.

mod args;
mod attach;
mod commands;
mod progress;
mod render;

use std::process::ExitCode;

use args::{Cli, Verb};
use clap::{CommandFactory, FromArgMatches, Parser};
use microagent::{Error, ErrorKind};

const FAILED: u8 = 1;
const USAGE: u8 = 2;
const RETRY_LATER: u8 = 75;

/// For `run`, every other status may be the command's own.
const OWN_FAILURE: u8 = 125;

fn main() -> ExitCode {
    if let Some(code) = microagent::serve_if_helper() {
        return code;
    }
    let Cli { globals, verb } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return report_usage(&error).into(),
    };
    let passes_through = matches!(verb, Verb::Run(_));
    let format = globals.format(passes_through);
    let status = commands::dispatch(verb, &globals, format).unwrap_or_else(|error| {
        format.error(&error);
        match (passes_through, error.is_retryable()) {
            (true, _) => OWN_FAILURE,
            (false, true) => RETRY_LATER,
            (false, false) => FAILED,
        }
    });
    status.into()
}

fn report_usage(error: &clap::Error) -> u8 {
    if !error.use_stderr() {
        let _ = error.print();
        return 0;
    }
    // Read what can be read of the line, to learn how its author wants errors reported.
    let partial = Cli::command().ignore_errors(true).try_get_matches().unwrap_or_default();
    let passes_through = partial.subcommand_name() == Some("run");
    let globals = args::Globals::from_arg_matches(&partial).unwrap_or_default();
    match globals.format(passes_through) {
        format @ render::Format::Json
            if error.kind() != clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            let text = error.to_string();
            let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            format.error(&Error::new(ErrorKind::Permanent, cause, "Add --help to see the usage."));
        }
        _ => _ = error.print(),
    }
    if passes_through { OWN_FAILURE } else { USAGE }
}
