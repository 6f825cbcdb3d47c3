//! Results and errors, as text or JSON.

use std::io::{self, Write};

use base::text::escape_controls;
use console::{measure_text_width, style};
use microagent::frontend::failure;
use microagent::{Error, ErrorKind, Result, Stream};
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Text,
}

impl Format {
    /// Prints `value` as JSON, or the lines that `text` makes. A closed pipe is not an error.
    pub fn print(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let rendered = match self {
            Self::Json => serde_json::to_string_pretty(value).map_err(io::Error::from),
            Self::Text => Ok(text()),
        };
        check_stdout_write(rendered.and_then(|rendered| writeln!(io::stdout(), "{rendered}"))).map(drop)
    }

    /// Prints one item of a series, on one line if it is JSON. Returns false once the pipe is closed.
    pub fn print_next(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<bool> {
        let rendered = if self == Self::Json { json!(value).to_string() } else { text() };
        check_stdout_write(writeln!(io::stdout(), "{rendered}"))
    }

    pub fn error(self, error: &Error, correlation_id: Option<&str>) {
        match self {
            Self::Text => to_stderr(&format!(
                "{} {error}\n{}",
                style("error:").for_stderr().red().bold(),
                error.remediation()
            )),
            Self::Json => to_stderr(&failure(error, correlation_id)),
        }
    }
}

/// Checks a write to stdout. Returns false if the pipe is closed, which is not an error.
pub fn check_stdout_write(written: io::Result<()>) -> Result<bool> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(write_error(Stream::Stdout, &error)),
        written => Ok(written.is_ok()),
    }
}

/// The error for a failed write to our own stdout or stderr, which names the file behind it.
pub fn write_error(stream: Stream, error: &io::Error) -> Error {
    let (name, fd) = if stream == Stream::Stdout { ("stdout", 1) } else { ("stderr", 2) };
    let file = std::fs::read_link(format!("/dev/fd/{fd}")).map(|path| format!(" ({})", path.display()));
    let message = format!("cannot write to {name}{}: {error}", file.unwrap_or_default());
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            let remedy = format!("Free some space there, or send {name} somewhere else.");
            Error::new(ErrorKind::ResourceExhausted, message, remedy)
        }
        _ => Error::new(ErrorKind::Permanent, message, format!("Send {name} somewhere else.")),
    }
}

/// The message of a clap error, without the usage that follows it.
pub fn usage_message(error: &clap::Error) -> String {
    error.to_string().trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().into()
}

pub fn to_stderr(line: &impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Prints a notice on stderr.
pub fn notice(message: &str) {
    to_stderr(&format_args!("microagent: {message}"));
}

/// Formats name and value pairs in two columns, and leaves out empty values.
pub fn key_values<const N: usize>(rows: [(&str, String); N]) -> String {
    let line = |(name, value): (&str, String)| {
        format!("{name:14}{}", escape_controls(&value, "\n").replace('\n', "\n              "))
    };
    rows.into_iter().filter(|(_, value)| !value.is_empty()).map(line).collect::<Vec<_>>().join("\n")
}

/// Lines up `rows` under `headings`.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut all_rows = vec![headings.map(str::to_owned)];
    all_rows.extend(rows.into_iter().map(|row| row.map(|cell| escape_controls(&cell, ""))));

    let width =
        |column: usize| all_rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| console::pad_str(cell, width + 2, console::Alignment::Left, None));
        cells.collect::<String>().trim_end().to_owned()
    };
    all_rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
