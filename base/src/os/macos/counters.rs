//! macOS has no counters that follow a process and its descendants.

use std::io;

/// This cannot be opened.
pub enum Counters {}

impl Counters {
    /// Always fails.
    pub fn open(_with_kvm: bool) -> io::Result<Self> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "only Linux has these counters"))
    }

    /// Cannot be called.
    pub fn take(&mut self) -> io::Result<Vec<(&'static str, u64)>> {
        match *self {}
    }
}
