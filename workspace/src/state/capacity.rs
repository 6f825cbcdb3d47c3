//! Admission: a VM starts only if the host has room for it beside those that are live.
//!
//! Each live VM locks a folder under `slots/`, with its memory size in the name. The lock is released
//! when its supervisor dies, so the count cannot drift.

use std::fs::{self, File};

use base::ScratchFolder;
use base::text::random_id;
use serde::{Deserialize, Serialize};

use super::state_dir::StateDir;
use crate::config::host_memory_mib;
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Capacity {
    pub workspaces: Option<u64>,
    pub memory_mib: Option<u64>,
}

impl StateDir {
    /// Reserves a slot for a VM with this much memory, until the returned folder is dropped.
    pub fn admit(&self, capacity: Capacity, memory_mib: u32) -> Result<ScratchFolder> {
        let slots = self.path().join("slots");
        let count = || -> std::io::Result<_> {
            fs::create_dir_all(&slots)?;
            let lock = File::open(&slots)?;
            lock.lock()?;
            ScratchFolder::collect_abandoned(&slots);
            let size = |slot: fs::DirEntry| slot.path().extension()?.to_str()?.parse::<u64>().ok();
            let sizes: Vec<_> = fs::read_dir(&slots)?.flatten().filter_map(size).collect();
            Ok((lock, sizes))
        };
        let (_lock, live) = count().cannot("count the live workspaces")?;

        let full = |message: String, variable: &str| {
            let remedy = format!("Wait for a workspace to end, halt one, or raise {variable}.");
            Err(Error::new(ErrorKind::ResourceExhausted, message, remedy))
        };
        if let Some(limit) = capacity.workspaces.filter(|limit| live.len() as u64 >= *limit) {
            return full(
                format!("{} workspaces are live, and the limit is {limit}", live.len()),
                "MICROAGENT_MAX_WORKSPACES",
            );
        }
        let taken: u64 = live.iter().sum();
        let limit = capacity.memory_mib.unwrap_or_else(host_memory_mib);
        if taken + u64::from(memory_mib) > limit {
            let message = format!(
                "live workspaces have {taken} MiB of memory, and {memory_mib} more would pass {limit} MiB"
            );
            return full(message, "MICROAGENT_MAX_MEMORY_MIB");
        }

        ScratchFolder::acquire(&slots.join(format!("{}.{memory_mib}", random_id())))
            .cannot("count this workspace")
    }
}
