//! Graceful shutdown: stops the processes, and then flushes the disks.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{exec, hold, reaper, root};

/// How long to wait for killed processes to exit, and for their last output to reach the host.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub fn shut_down(signal: i32, grace: Duration) -> Result<()> {
    let _ = hold::thaw(u64::MAX);
    if !grace.is_zero() {
        reaper::signal_all(signal);
        reaper::signal_all(libc::SIGCONT);
        reaper::hang_up_terminals();
        wait_until(grace, reaper::is_alone);
    }
    wait_until(KILL_TIMEOUT, || {
        reaper::signal_all(libc::SIGKILL);
        reaper::is_alone() && exec::all_reported()
    });
    root::freeze_disks()
}

fn wait_until(timeout: Duration, done: impl Fn() -> bool) {
    let started = Instant::now();
    while !done() && started.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(2));
    }
}
