//! Tells the user what a slow request is waiting for.

use std::collections::HashSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use base::Progress;
use parking_lot::Mutex;

const NOTICE_AFTER: Duration = Duration::from_secs(5);

pub struct SlowRequestNotices<'a> {
    progress: &'a dyn Progress,
    reported: Mutex<HashSet<String>>,
}

impl<'a> SlowRequestNotices<'a> {
    pub fn new(progress: &'a dyn Progress) -> Self {
        Self { progress, reported: Mutex::default() }
    }

    /// Runs `work`, and shows a notice if it is slow, at most once for each `subject`.
    pub fn watch<T>(&self, subject: &str, work: impl FnOnce() -> T) -> T {
        let (working, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            // Without the thread, only the notice is lost.
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                let is_slow = ended.recv_timeout(NOTICE_AFTER) == Err(RecvTimeoutError::Timeout);
                if is_slow && self.reported.lock().insert(subject.into()) {
                    let seconds = NOTICE_AFTER.as_secs();
                    self.progress.notice(&format!("no answer in {seconds} s from {subject}; still waiting"));
                }
            });
            let _working = working;
            work()
        })
    }
}
