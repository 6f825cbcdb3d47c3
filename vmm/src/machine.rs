//! A running machine's threads, and their end.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use crate::Error;
use crate::error::During;

/// A running machine: a set of threads, of which the first to return ends it. Dropping it is a
/// power cut.
pub struct Machine {
    report: mpsc::Sender<Result<(), Error>>,
    endings: mpsc::Receiver<Result<(), Error>>,
    stoppers: Vec<Box<dyn FnOnce() + Send>>,
    threads: Vec<JoinHandle<()>>,
}

impl Machine {
    pub(crate) fn new() -> Self {
        let (report, endings) = mpsc::channel();
        Self { report, endings, stoppers: Vec::new(), threads: Vec::new() }
    }

    /// Blocks until the guest powers off, reboots or panics. To tell those apart, give its console
    /// to a [`Tail`](crate::console::Tail). Call it once, and then drop the machine.
    pub fn wait(&mut self) -> Result<(), Error> {
        self.endings.recv().unwrap_or(Ok(()))
    }

    pub(crate) fn spawn(
        &mut self,
        name: String,
        work: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let report = self.report.clone();
        let thread = thread::Builder::new().name(name.clone()).spawn(move || {
            let ending = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            let _ = report.send(ending.unwrap_or(Err(Error::Panicked(name))));
        });
        self.threads.push(thread.during("start a thread")?);
        Ok(())
    }

    /// Registers what makes a thread return.
    pub(crate) fn on_stop(&mut self, stop: impl FnOnce() + Send + 'static) {
        self.stoppers.push(Box::new(stop));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stoppers.drain(..).rev().for_each(|stop| stop());
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
