//! An orderly end: processes first, then disks.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{exec, hold, reaper, root};

/// How long killed processes get to go, and their last output to reach the host.
const LAST_CALL: Duration = Duration::from_secs(5);

pub fn shut_down(signal: i32, grace: Duration) -> Result<()> {
    let _ = hold::thaw(u64::MAX);
    if !grace.is_zero() {
        reaper::signal_everyone(signal);
        reaper::signal_everyone(libc::SIGCONT);
        reaper::hang_up_terminals();
        wait_until(grace, reaper::is_alone);
    }
    wait_until(LAST_CALL, || {
        reaper::signal_everyone(libc::SIGKILL);
        reaper::is_alone() && exec::all_reported()
    });
    root::seal_disks()
}

fn wait_until(limit: Duration, done: impl Fn() -> bool) {
    let started = Instant::now();
    while !done() && started.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(2));
    }
}
