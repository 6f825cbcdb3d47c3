//! Progress bars on stderr. They draw nothing unless it is a terminal.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use microagent::{Amount, Progress, Task};

use crate::render;

/// Set up on first use, since most commands have nothing slow to show.
pub struct Bars {
    bars: OnceLock<MultiProgress>,
    for_programs: bool,
}

impl Bars {
    /// For programs there are no bars, and each notice is a line of JSON.
    pub fn new(for_programs: bool) -> Self {
        let bars = if for_programs {
            OnceLock::from(MultiProgress::with_draw_target(ProgressDrawTarget::hidden()))
        } else {
            OnceLock::new()
        };
        Self { bars, for_programs }
    }
}

struct Bar(ProgressBar);

impl Progress for Bars {
    fn notice(&self, message: &str) {
        match self.bars.get() {
            _ if self.for_programs => render::to_stderr(&serde_json::json!({ "notice": message })),
            Some(bars) => bars.suspend(|| render::notice(message)),
            None => render::notice(message),
        }
    }

    fn output(&self, line: &str) {
        let print = || _ = writeln!(io::stderr(), "{}", base::text::escape_controls(line, "\t"));
        match self.bars.get() {
            _ if self.for_programs => render::to_stderr(&serde_json::json!({ "output": line })),
            Some(bars) => bars.suspend(print),
            None => print(),
        }
    }

    fn begin(&self, label: &str, amount: Amount) -> Box<dyn Task> {
        let (bar, template) = match amount {
            Amount::Bytes(len) => (ProgressBar::new(len), "{msg} [{bar:30}] {bytes}/{total_bytes}"),
            Amount::Items(len) => (ProgressBar::new(len), "{msg} [{bar:30}] {percent}% {elapsed}"),
            _ => (ProgressBar::no_length(), "{msg} {spinner} {elapsed}"),
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = self.bars.get_or_init(MultiProgress::new).add(bar);
        let bar = bar.with_style(style.progress_chars("=> ")).with_message(label.to_owned());
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(120));
        }
        Box::new(Bar(bar.with_finish(ProgressFinish::AndClear)))
    }
}

impl Task for Bar {
    fn advance(&self, by: u64) {
        self.0.inc(by);
    }
}
