//! The diagnostic log: where the lines of `log::debug!` go in each of our processes.
//!
//! While it is off, a line costs one comparison. Only our own crates' lines are kept, because other libraries log
//! headers and URLs, which can hold credentials.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, SystemTime};

use log::{LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

use crate::text::{escape_controls, timestamp};

const MAX_LINE_CHARS: usize = 2000;

const MAX_QUEUED_LINES: usize = 1000;

/// How long [`stop`] waits for queued lines to be written.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Where this process's lines go. A written line shows the time, this process's ID and the name that is given here.
pub enum Destination {
    /// A file or a terminal. The thread that logs waits for the write.
    File(File, &'static str),
    /// A file or a terminal, for a process that must never wait for its reader.
    Queue(Queue, &'static str),
    /// A function that passes each line to another process.
    Forward(Box<dyn Fn(String) + Send>),
}

/// Lines that a thread of their own will write. When it is full, further lines are dropped.
pub struct Queue {
    lines: SyncSender<String>,
    /// Disconnects once the thread has closed the file.
    closed: Receiver<()>,
}

impl Queue {
    /// Starts the thread that writes to `file`.
    pub fn new(mut file: File) -> io::Result<Self> {
        let (lines, queued) = mpsc::sync_channel::<String>(MAX_QUEUED_LINES);
        let (is_open, closed) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            for line in queued {
                let _ = file.write_all(line.as_bytes());
            }
            drop(file);
            drop(is_open);
        })?;
        Ok(Self { lines, closed })
    }
}

impl Destination {
    /// Each line is one write, so that the lines of several processes do not mix.
    fn write(&self, source: Option<&str>, line: String) {
        let format = |process: &str| {
            let line = escape_controls(&format!("{line:.MAX_LINE_CHARS$}"), "");
            let time = timestamp(SystemTime::now());
            format!("{time} {} {}: {line}\n", std::process::id(), source.unwrap_or(process))
        };
        match self {
            Self::File(file, process) => _ = { file }.write_all(format(process).as_bytes()),
            Self::Queue(queue, process) => _ = queue.lines.try_send(format(process)),
            Self::Forward(forward) => forward(line),
        }
    }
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
    let destination = LOGGER.0.lock().take();
    if let Some(Destination::Queue(Queue { lines, closed }, _)) = destination {
        drop(lines);
        let _ = closed.recv_timeout(DRAIN_TIMEOUT);
    }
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
    if let Some(destination) = &*LOGGER.0.lock() {
        destination.write(Some(source), line.into());
    }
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
        if let Some(destination) = &*self.0.lock() {
            destination.write(None, line);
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

    #[test]
    fn a_queue_never_waits_for_a_reader_that_has_stopped() {
        let (reader, writer) = io::pipe().unwrap();
        let queue =
            Destination::Queue(Queue::new(std::os::fd::OwnedFd::from(writer).into()).unwrap(), "supervisor");
        for _ in 0..3 * MAX_QUEUED_LINES {
            queue.write(None, "x".repeat(1000));
        }
        drop(queue);

        let written = io::read_to_string(reader).unwrap().lines().count();
        assert!((MAX_QUEUED_LINES..2 * MAX_QUEUED_LINES).contains(&written), "{written}");
    }
}
