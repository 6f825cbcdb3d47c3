//! A running machine's threads, and how they are stopped.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use crate::Error;
use crate::error::During;

/// A running machine: a set of threads, of which the first to return ends it. Dropping it is a
/// power cut.
pub struct Machine {
    result_sender: mpsc::Sender<Result<(), Error>>,
    results: mpsc::Receiver<Result<(), Error>>,
    stop_callbacks: Vec<Box<dyn FnOnce() + Send>>,
    threads: Vec<JoinHandle<()>>,
}

impl Machine {
    pub(crate) fn new() -> Self {
        let (result_sender, results) = mpsc::channel();
        Self { result_sender, results, stop_callbacks: Vec::new(), threads: Vec::new() }
    }

    /// Blocks until the guest powers off, reboots or panics. To tell those apart, give its console
    /// to a [`Tail`](crate::console::Tail). Call it once, and then drop the machine.
    pub fn wait(&mut self) -> Result<(), Error> {
        self.results.recv().unwrap_or(Ok(()))
    }

    pub(crate) fn spawn(
        &mut self,
        name: String,
        work: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let result_sender = self.result_sender.clone();
        let thread = thread::Builder::new().name(name.clone()).spawn(move || {
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            let _ = result_sender.send(result.unwrap_or(Err(Error::Panicked(name))));
        });
        self.threads.push(thread.during("start a thread")?);
        Ok(())
    }

    /// Registers a callback that makes a thread return when the machine is dropped.
    pub(crate) fn on_stop(&mut self, stop: impl FnOnce() + Send + 'static) {
        self.stop_callbacks.push(Box::new(stop));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stop_callbacks.drain(..).rev().for_each(|stop| stop());
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
