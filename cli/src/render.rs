//! Results and errors, as text or JSON.

use std::io::{self, Write};

use console::{measure_text_width, style};
use microagent::{Error, Result};
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Text,
}

impl Format {
    /// Prints `value` as JSON, or the lines that `text` makes. A reader that has gone is no error.
    pub fn print(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let rendered = match self {
            Self::Json => serde_json::to_string_pretty(value).map_err(io::Error::from),
            Self::Text => Ok(text()),
        };
        match rendered.and_then(|rendered| writeln!(io::stdout(), "{rendered}")) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::io("cannot write the output", &error))
            }
            _ => Ok(()),
        }
    }

    pub fn error(self, error: &Error) {
        let line = match self {
            Self::Text => {
                format!("{} {error}\n{}", style("error:").for_stderr().red().bold(), error.remediation())
            }
            Self::Json => {
                let mut error = json!(error);
                error["correlation_id"] = format!("{:016x}", getrandom::u64().unwrap_or_default()).into();
                json!({ "ok": false, "error": error }).to_string()
            }
        };
        let _ = writeln!(io::stderr(), "{line}");
    }
}

/// Something that the user should know, apart from the output.
pub fn notice(message: &str) {
    let _ = writeln!(io::stderr(), "microagent: {message}");
}

/// Lines up `rows` under `headings`.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [headings.map(str::to_owned)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| console::pad_str(cell, width + 2, console::Alignment::Left, None));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
