//! The diagnostic log: where the lines of `log::debug!` go in each of our processes.
//!
//! While it is off, a line costs one comparison. Only our own crates' lines are kept, because other libraries log
//! headers and URLs, which can hold credentials.

use std::fs::File;
use std::io::Write;
use std::time::SystemTime;

use log::{LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

use crate::text::{escape_controls, timestamp};

const MAX_LINE_CHARS: usize = 2000;

/// Where this process's lines go.
pub enum Destination {
    /// A file or a terminal. Each line shows the time, this name of the process, and its ID.
    File(File, &'static str),
    /// A function that passes each line to another process.
    Forward(Box<dyn Fn(String) + Send>),
}

struct Logger(Mutex<Option<Destination>>);

static LOGGER: Logger = Logger(Mutex::new(None));

/// Turns the log on. A program that has installed a logger of its own keeps that for this process's lines.
pub fn start(destination: Destination) {
    *LOGGER.0.lock() = Some(destination);
    if log::set_logger(&LOGGER).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

/// Turns the log off, and closes its file.
pub fn stop() {
    LOGGER.0.lock().take();
}

/// Whether lines are being kept.
pub fn is_on() -> bool {
    LOGGER.0.lock().is_some()
}

/// A copy of the log's file, for a child process to write to.
pub fn share() -> Option<File> {
    match &*LOGGER.0.lock() {
        Some(Destination::File(file, _)) => file.try_clone().ok(),
        _ => None,
    }
}

/// Writes a line for `source`, which has no file of its own. The line is not trusted.
pub fn relay(source: &str, line: &str) {
    if let Some(Destination::File(file, _)) = &*LOGGER.0.lock() {
        write_line(file, source, line);
    }
}

/// One write, so that the lines of several processes do not mix.
fn write_line(mut file: &File, source: &str, line: &str) {
    let line = escape_controls(&format!("{line:.MAX_LINE_CHARS$}"), "");
    let (time, id) = (timestamp(SystemTime::now()), std::process::id());
    let _ = file.write_all(format!("{time} {id} {source}: {line}\n").as_bytes());
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("microagent")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = record.args().to_string();
        match &*self.0.lock() {
            Some(Destination::File(file, process)) => write_line(file, process, &line),
            Some(Destination::Forward(forward)) => forward(line),
            None => {}
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_our_lines_alone_and_escapes_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        start(Destination::File(file.reopen().unwrap(), "caller"));
        log::debug!("ours");
        log::debug!(target: "reqwest::connect", "proxy user:password");
        relay("init", "a\n\x1b[2J");
        stop();
        log::debug!("too late");

        let text = std::fs::read_to_string(file.path()).unwrap();
        let lines: Vec<_> = text.lines().map(|line| line.splitn(3, ' ').nth(2).unwrap()).collect();
        assert_eq!(lines, ["caller: ours", r"init: a\n\u{1b}[2J"]);
    }
}
