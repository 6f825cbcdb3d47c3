//! Shows BuildKit's plain output line by line, and turns the end of it into an error.

use std::collections::VecDeque;

use base::Progress;

use super::image_names;
use crate::Error;
use crate::guest::{Exit, ExitStatus};
use crate::state::Decision;

const MAX_LINE_LEN: usize = 4096;

/// Enough for the failed step's last output, the excerpt of the Dockerfile and the error.
const KEPT_LINES: usize = 200;

/// BuildKit puts this line around the last output of a step that failed.
const STEP_OUTPUT_MARK: &str = "------";

pub struct Report<'a> {
    dockerfile: &'a str,
    progress: &'a dyn Progress,
    unfinished: Vec<u8>,
    lines: VecDeque<String>,
}

impl<'a> Report<'a> {
    pub fn new(dockerfile: &'a str, progress: &'a dyn Progress) -> Self {
        Self { dockerfile, progress, unfinished: Vec::new(), lines: VecDeque::new() }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if byte != b'\n' {
                self.unfinished.push(byte);
            }
            if byte == b'\n' || self.unfinished.len() == MAX_LINE_LEN {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        let line = image_names::restore_in(String::from_utf8_lossy(&self.unfinished).trim_end());
        self.unfinished.clear();
        self.progress.output(&line);
        if self.lines.len() == KEPT_LINES {
            self.lines.pop_front();
        }
        self.lines.push_back(line);
    }

    /// The message starts with the place of the fault, such as `Dockerfile:3`, and a colon.
    pub fn into_error(mut self, exit: &Exit, denials: &[Decision]) -> Error {
        if matches!(exit.status, ExitStatus::TimedOut) {
            return Error::invalid(
                format!("{}: the build ran out of time", self.dockerfile),
                "Raise --timeout.",
            );
        }
        let lines = &*self.lines.make_contiguous();
        let is_place = |line: &&String| {
            let number = line.strip_prefix(self.dockerfile).and_then(|rest| rest.strip_prefix(':'));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let place = lines.iter().rfind(is_place).map_or(self.dockerfile, String::as_str);

        let reason = lines.iter().rev().find_map(|line| line.strip_prefix("ERROR: "));
        let reason = reason.or(exit.status.start_failure()).unwrap_or("the builder ended with no reason");
        let mut message = format!("{place}: {}", reason.trim_start_matches("failed to solve: "));

        let mut blocks = lines.rsplit(|line| line == STEP_OUTPUT_MARK).skip(1);
        let step_output = blocks.next().filter(|_| blocks.next().is_some()).unwrap_or_default();
        message.extend(step_output.iter().skip(1).map(|line| format!("\n  {line:.500}")));
        message.extend(denials.iter().map(|denial| format!("\n  microagent: {denial}")));

        let remedy = match exit.full_disk {
            Some(_) => "Run `microagent gc` to empty the builder's disk, or make the steps write less.",
            None if reason.ends_with("exit code: 137") || exit.oom_killed => "Raise --memory.",
            None => "Correct it, and build again. The steps before it are cached.",
        };
        Error::invalid(message, remedy)
    }
}
