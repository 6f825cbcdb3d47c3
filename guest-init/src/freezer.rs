//! Freezes every command while the host pauses or saves the guest.
//!
//! A guest that is restored wakes up frozen, so no command runs before it has its own clock, name and
//! randomness.

use std::fs::{self, File};
use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use crate::cgroup::{self, WORKLOAD};

/// How long to wait for the freeze. A process that takes longer is blocked in the kernel, and will freeze before
/// it returns to user space.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The highest sequence number (`turn`) of any freeze or thaw request. Each request has its own connection, so
/// they can arrive out of order.
static LATEST_TURN: Mutex<u64> = Mutex::new(0);

pub fn freeze(turn: u64, sync: bool) -> io::Result<()> {
    set_frozen(turn, true)?;

    let events = File::open(format!("{WORKLOAD}/cgroup.events"))?;
    let started = Instant::now();
    while cgroup::count(&events, "frozen ") == Some(0)
        && let Some(left) = TIMEOUT.checked_sub(started.elapsed())
    {
        poll(&mut [PollFd::new(&events, PollFlags::PRI)], left.try_into().ok().as_ref())?;
    }

    // Syncing everything could wait on a filesystem whose server has just been frozen.
    if sync { crate::root::sync_disks() } else { Ok(()) }
}

pub fn thaw(turn: u64) -> io::Result<()> {
    set_frozen(turn, false)
}

/// Resets the sequence number and thaws. A restored guest has a new host, which starts its own count.
pub fn forget() -> io::Result<()> {
    *LATEST_TURN.lock().unwrap_or_else(PoisonError::into_inner) = 0;
    thaw(0)
}

fn set_frozen(turn: u64, is_frozen: bool) -> io::Result<()> {
    let mut latest = LATEST_TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if turn < *latest {
        return Ok(());
    }
    *latest = turn;
    fs::write(format!("{WORKLOAD}/cgroup.freeze"), if is_frozen { "1" } else { "0" })
}
