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

/// A process that takes longer is blocked in the kernel, and will freeze before it leaves.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The host's latest turn. Each comes on a connection of its own, so an earlier one can come later.
static TURN: Mutex<u64> = Mutex::new(0);

pub fn freeze(turn: u64, sync: bool) -> io::Result<()> {
    set(turn, true)?;
    let (events, started) = (File::open(format!("{WORKLOAD}/cgroup.events"))?, Instant::now());
    while let (Some(0), Some(left)) =
        (cgroup::count(&events, "frozen "), TIMEOUT.checked_sub(started.elapsed()))
    {
        poll(&mut [PollFd::new(&events, PollFlags::PRI)], left.try_into().ok().as_ref())?;
    }
    // Syncing everything could wait on a filesystem whose server has just been frozen.
    if sync { crate::root::sync_disks() } else { Ok(()) }
}

pub fn thaw(turn: u64) -> io::Result<()> {
    set(turn, false)
}

/// For a new host, which counts its turns afresh.
pub fn forget() -> io::Result<()> {
    *TURN.lock().unwrap_or_else(PoisonError::into_inner) = 0;
    thaw(0)
}

fn set(turn: u64, is_frozen: bool) -> io::Result<()> {
    let mut latest = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    if turn < *latest {
        return Ok(());
    }
    *latest = turn;
    fs::write(format!("{WORKLOAD}/cgroup.freeze"), if is_frozen { "1" } else { "0" })
}
