//! Threads for a device's slow work, so that its own thread goes on serving. They start only as they are needed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use base::os::events::Doorbell;
use parking_lot::Mutex;

/// Each job has a thread to itself, so none waits behind another.
const MAX_JOBS: usize = 32;
const STACK_LEN: usize = 256 << 10;

type Job<T> = Box<dyn FnOnce() -> T + Send>;

/// Its descriptor becomes ready when a job has finished.
pub struct Workers<T> {
    jobs: Sender<Job<T>>,
    results: Receiver<thread::Result<T>>,
    shared: Arc<Shared<T>>,
    threads: usize,
    /// The jobs whose results have not been taken.
    in_flight: usize,
}

struct Shared<T> {
    jobs: Mutex<Receiver<Job<T>>>,
    results: Sender<thread::Result<T>>,
    doorbell: Doorbell,
}

impl<T: Send + 'static> Workers<T> {
    pub fn new() -> io::Result<Self> {
        let (jobs, waiting) = mpsc::channel();
        let (finished, results) = mpsc::channel();
        let shared =
            Arc::new(Shared { jobs: Mutex::new(waiting), results: finished, doorbell: Doorbell::new()? });
        Ok(Self { jobs, results, shared, threads: 0, in_flight: 0 })
    }

    pub fn has_room(&self) -> bool {
        self.in_flight < MAX_JOBS
    }

    /// If the host has no thread to spare, the job runs before this returns.
    pub fn start(&mut self, job: impl FnOnce() -> T + Send + 'static) {
        if self.in_flight >= self.threads {
            let shared = self.shared.clone();
            let spawned = thread::Builder::new().stack_size(STACK_LEN).spawn(move || shared.work());
            self.threads += usize::from(spawned.is_ok());
        }
        self.in_flight += 1;
        if self.threads < self.in_flight {
            self.shared.run(Box::new(job))
        } else {
            _ = self.jobs.send(Box::new(job))
        }
    }

    /// Takes the result of a job that has finished. With `waits`, it is `None` only when no job is left.
    pub fn take(&mut self, waits: bool) -> Option<T> {
        let left = self.in_flight.checked_sub(1)?;
        let result = if waits { self.results.recv().ok() } else { self.results.try_recv().ok() }?;
        self.in_flight = left;
        if waits {
            // The device's own thread may have work that there was no room for.
            self.shared.doorbell.ring();
        }
        Some(result.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl<T> Shared<T> {
    fn work(&self) {
        // A closure, so that the lock is not held for the body of the loop.
        let next = || self.jobs.lock().recv();
        while let Ok(job) = next() {
            self.run(job);
        }
    }

    fn run(&self, job: Job<T>) {
        let _ = self.results.send(catch_unwind(AssertUnwindSafe(job)));
        self.doorbell.ring();
    }
}

impl<T> AsFd for Workers<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.doorbell.as_fd()
    }
}

impl<T> std::fmt::Debug for Workers<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} jobs on {} threads", self.in_flight, self.threads)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_waits_holds_up_no_other() {
        let (mut workers, (release, released)) = (Workers::new().unwrap(), mpsc::channel());
        workers.start(move || released.recv().unwrap());
        for number in 1..100 {
            workers.start(move || number);
            assert_eq!(workers.take(true), Some(number));
        }
        assert_eq!((workers.take(false), workers.threads), (None, 2));
        release.send(0).unwrap();
        assert_eq!([workers.take(true), workers.take(true)], [Some(0), None]);
    }
}
