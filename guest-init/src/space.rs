//! Finds out whether a filesystem that commands write to is full.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

use protocol::exec::{DiskKind, FullDisk};
use rustix::fs::{StatVfs, fstatvfs};

/// ext4 refuses writes a little before its last block is taken.
const MIN_FREE_BYTES: u64 = 1 << 20;

static TRACKED: Mutex<Vec<(OwnedFd, FullDisk)>> = Mutex::new(Vec::new());

/// Tracks the filesystem that is mounted on `mountpoint` now. A command may later mount something there that
/// hangs, so the path is not looked up again. A clone of the mount is kept, so that the original is not busy.
pub fn track(mountpoint: &str, kind: DiskKind) {
    if let Ok(mount) = crate::root::detached_copy(mountpoint) {
        let disk = FullDisk { mountpoint: mountpoint.into(), kind };
        TRACKED.lock().unwrap_or_else(PoisonError::into_inner).push((mount, disk));
    }
}

/// The first filesystem that is full.
pub fn full_disk() -> Option<FullDisk> {
    let tracked = TRACKED.lock().unwrap_or_else(PoisonError::into_inner);
    let found = tracked.iter().find(|(mount, _)| fstatvfs(mount).is_ok_and(|usage| is_full(&usage)));
    found.map(|(_, disk)| disk.clone())
}

fn is_full(usage: &StatVfs) -> bool {
    let free = usage.f_bavail.saturating_mul(usage.f_frsize);
    let total = usage.f_blocks.saturating_mul(usage.f_frsize);
    let lacks_inodes = usage.f_files > 0 && usage.f_favail == 0;
    free < MIN_FREE_BYTES.min(total / 32) || lacks_inodes
}
