//! The output of one build, which is kept in memory.

use std::sync::Arc;
use std::time::SystemTime;

use microagent::{Amount, Progress, Task};
use parking_lot::Mutex;

/// Later lines are dropped. A failure's message has the last lines of its step.
const MAX_LINES: usize = 5000;

#[derive(Clone, Default)]
pub struct BuildLog(Arc<Mutex<Vec<(SystemTime, String)>>>);

impl BuildLog {
    pub fn read(&self, offset: usize, limit: usize) -> Vec<(SystemTime, String)> {
        self.0.lock().iter().skip(offset).take(limit).cloned().collect()
    }
}

impl Progress for BuildLog {
    fn notice(&self, message: &str) {
        self.output(message);
    }

    fn output(&self, line: &str) {
        let mut lines = self.0.lock();
        match lines.len() {
            ..MAX_LINES => lines.push((SystemTime::now(), base::text::printable(&format!("{line:.500}")))),
            MAX_LINES => lines.push((SystemTime::now(), "The rest of this log is not kept.".into())),
            _ => {}
        }
    }

    fn begin(&self, label: &str, _: Amount) -> Box<dyn Task> {
        self.output(label);
        Box::new(base::Silent)
    }
}
