//! File operations that differ between Linux and macOS.

use std::fs::File;
use std::io;

use rustix::fs::{FallocateFlags, OFlags, fallocate};

/// Opens a folder only to reach what is in it, which needs no right to list it.
pub const SEARCH_ONLY: OFlags = OFlags::PATH;

/// Frees the space of a range, which then reads as zeros.
pub fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)?)
}

/// The process's umask.
pub fn umask() -> Option<u32> {
    procfs::process::Process::myself().and_then(|own| own.status()).ok()?.umask
}
