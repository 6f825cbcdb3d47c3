//! Graceful shutdown: stops the processes, and then flushes the disks.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{exec, freezer, log, reaper, root};

/// How long to wait for killed processes to exit, and for their last output to reach the host.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub fn shut_down(signal: i32, grace: Duration) -> Result<()> {
    let _ = freezer::thaw(u64::MAX);
    if !grace.is_zero() {
        log::step(format_args!("sending signal {signal}, and waiting up to {grace:?}"));
        reaper::signal_all(signal);
        reaper::signal_all(libc::SIGCONT);
        reaper::hang_up_terminals();
        wait_until(grace, reaper::is_alone);
    }
    log::step("killing the processes that are left");
    wait_until(KILL_TIMEOUT, || {
        reaper::signal_all(libc::SIGKILL);
        reaper::is_alone() && exec::all_reported()
    });
    log::step("writing out the disks");
    root::freeze_disks()
}

fn wait_until(timeout: Duration, done: impl Fn() -> bool) {
    let started = Instant::now();
    while !done() && started.elapsed() < timeout {
        std::thread::sleep(Duration::from_millis(2));
    }
}
