//! What one call is busy with, and what it has had to say.

use std::sync::Arc;

use microagent::{Amount, Progress, Task};
use parking_lot::Mutex;

use crate::progress::Bars;

const MAX_NOTICES: usize = 20;

#[derive(Clone)]
pub struct Tracker {
    news: Arc<Mutex<News>>,
    /// The operator hears notices too.
    log: Arc<Bars>,
}

#[derive(Default)]
struct News {
    notices: Vec<String>,
    /// The latest step: what it is, how much is done, and how much there is.
    step: Option<(String, u64, Option<u64>)>,
    steps_begun: u64,
}

struct Step(Arc<Mutex<News>>, u64);

impl Tracker {
    pub fn new(log: Arc<Bars>) -> Self {
        Self { news: Arc::default(), log }
    }

    pub fn activity(&self) -> Option<String> {
        self.news.lock().step.as_ref().map(|(label, done, total)| match total {
            Some(total @ 1..) => format!("{label}: {}%", (done.saturating_mul(100) / total).min(100)),
            _ => label.clone(),
        })
    }

    pub fn notices(&self) -> Vec<String> {
        self.news.lock().notices.clone()
    }
}

impl Progress for Tracker {
    fn notice(&self, message: &str) {
        self.log.notice(message);
        let notices = &mut self.news.lock().notices;
        notices.extend((notices.len() < MAX_NOTICES).then(|| message.into()));
    }

    fn begin(&self, label: &str, amount: Amount) -> Box<dyn Task> {
        let total = if let Amount::Bytes(total) | Amount::Items(total) = amount { Some(total) } else { None };
        let mut news = self.news.lock();
        (news.step, news.steps_begun) = (Some((label.into(), 0, total)), news.steps_begun + 1);
        Box::new(Step(self.news.clone(), news.steps_begun))
    }
}

impl Task for Step {
    fn advance(&self, by: u64) {
        if let News { step: Some((_, done, _)), steps_begun, .. } = &mut *self.0.lock()
            && *steps_begun == self.1
        {
            *done += by;
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        let mut news = self.0.lock();
        if news.steps_begun == self.1 {
            news.step = None;
        }
    }
}
