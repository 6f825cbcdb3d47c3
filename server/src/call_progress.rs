//! The current step and the notices of one call.

use std::sync::Arc;

use microagent::{Amount, Progress, Task};
use parking_lot::Mutex;

const MAX_NOTICES: usize = 20;
const MAX_RECENT_OUTPUT: usize = 2048;

#[derive(Clone)]
pub struct CallProgress {
    shared: Arc<Mutex<Shared>>,
    /// The server's log, which gets every notice too.
    log: Arc<dyn Progress>,
}

#[derive(Default)]
struct Shared {
    notices: Vec<String>,
    /// The current step: its label, how much is done, and the total.
    step: Option<(String, u64, Option<u64>)>,
    steps_begun: u64,
    recent_output: Vec<u8>,
}

struct Step {
    shared: Arc<Mutex<Shared>>,
    /// The value of `steps_begun` when this began. Only the newest step is reported.
    number: u64,
}

impl CallProgress {
    pub fn new(log: Arc<dyn Progress>) -> Self {
        Self { shared: Arc::default(), log }
    }

    pub fn activity(&self) -> Option<String> {
        self.shared.lock().step.as_ref().map(|(label, done, total)| match total {
            Some(total @ 1..) => format!("{label}: {}%", (done.saturating_mul(100) / total).min(100)),
            _ => label.clone(),
        })
    }

    /// Keeps the end of what the call's command has printed.
    pub fn add_output(&self, bytes: &[u8]) {
        let recent = &mut self.shared.lock().recent_output;
        recent.extend(&bytes[bytes.len().saturating_sub(MAX_RECENT_OUTPUT)..]);
        recent.drain(..recent.len().saturating_sub(MAX_RECENT_OUTPUT));
    }

    pub fn recent_output(&self) -> String {
        String::from_utf8_lossy(&self.shared.lock().recent_output).into()
    }

    /// Adds a notice that is of no use in the server's log.
    pub fn tell_caller(&self, message: String) {
        self.shared.lock().notices.push(message);
    }

    pub fn notices(&self) -> Vec<String> {
        self.shared.lock().notices.clone()
    }
}

impl Progress for CallProgress {
    fn notice(&self, message: &str) {
        self.log.notice(message);
        if self.shared.lock().notices.len() < MAX_NOTICES {
            self.tell_caller(message.into());
        }
    }

    fn output(&self, line: &str) {
        self.shared.lock().step = Some((format!("{line:.200}"), 0, None));
    }

    fn begin(&self, label: &str, amount: Amount) -> Box<dyn Task> {
        let total = if let Amount::Bytes(total) | Amount::Items(total) = amount { Some(total) } else { None };
        let mut shared = self.shared.lock();
        shared.step = Some((label.into(), 0, total));
        shared.steps_begun += 1;
        Box::new(Step { shared: self.shared.clone(), number: shared.steps_begun })
    }
}

impl Task for Step {
    fn advance(&self, by: u64) {
        if let Shared { step: Some((_, done, _)), steps_begun, .. } = &mut *self.shared.lock()
            && *steps_begun == self.number
        {
            *done += by;
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        let mut shared = self.shared.lock();
        if shared.steps_begun == self.number {
            shared.step = None;
        }
    }
}
