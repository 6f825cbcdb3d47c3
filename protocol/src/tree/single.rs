//! Sends trees of a single entry that does not exist on the sender's disk.

use std::io::Write;

use super::{Entry, Fault, Item, Totals};
use crate::frame;

const ONE_ENTRY: Totals = Totals { entries: 1, bytes: 0, skipped: 0 };

/// Sends a tree that is one new, empty folder.
pub fn send_empty_folder(mode: u32, mut sink: impl Write) -> Result<Totals, Fault> {
    frame::send(&mut sink, &Item::Folder(new_entry(mode)))?;
    frame::send(&mut sink, &Item::End)?;
    Ok(ONE_ENTRY)
}

/// Sends a tree that is one new symlink.
pub fn send_symlink(target: &[u8], sink: impl Write) -> Result<Totals, Fault> {
    frame::send(sink, &Item::Symlink(new_entry(0o777), target.into()))?;
    Ok(ONE_ENTRY)
}

fn new_entry(mode: u32) -> Entry {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    Entry { name: Vec::new(), mode, modified: (now.as_secs() as i64, now.subsec_nanos()) }
}
