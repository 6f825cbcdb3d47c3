//! What a workspace is using.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use base::text::timestamp;
use protocol::agent::{AgentRequest, Usage};
use schemars::JsonSchema;
use serde::Serialize;

use super::workspace::Workspace;
use crate::Result;
use crate::config::Resources;
use crate::guest::Agent;
use crate::state::State;

/// The usage of a guest that does not answer in this time is left out.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);

/// What a workspace is using. For one that is not live, only its disks count.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Stats {
    /// The workspace's name.
    pub name: String,
    /// The workspace's state.
    pub state: State,
    /// When this was measured, in RFC 3339 form.
    pub observed_at: String,
    /// The memory, CPUs and disk of the current or last boot.
    pub resources: Resources,
    /// The CPU time that the workspace's host processes have used in this boot.
    pub cpu_seconds: f64,
    /// The resident memory of the workspace's host processes.
    pub memory_bytes: u64,
    /// Resident memory, with each shared page divided among the processes that share it.
    pub proportional_memory_bytes: u64,
    /// The space that the workspace's files take on the host.
    pub disk_bytes: u64,
    /// The usage that the guest reports, which a hostile guest can forge.
    pub guest: Option<GuestUsage>,
}

/// What a guest says that it is using.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct GuestUsage {
    /// The memory that the guest kernel manages.
    pub memory_total_bytes: u64,
    /// The memory that is still available to programs.
    pub memory_available_bytes: u64,
    /// The size of the root filesystem.
    pub disk_total_bytes: u64,
    /// The free space on the root filesystem.
    pub disk_available_bytes: u64,
    /// The processes and threads that commands have started.
    pub tasks: u64,
    /// The time since the guest booted.
    pub uptime_seconds: u64,
}

impl Workspace {
    /// The workspace's current use of CPU, memory and disk.
    pub fn stats(&self) -> Result<Stats> {
        let mut stats = self.host_stats()?;
        if stats.state == State::Running
            && let Ok(usage) =
                Agent(&*self.control_client("measure")?).ask::<Usage>(&AgentRequest::Usage, USAGE_TIMEOUT)
        {
            stats.guest = Some(GuestUsage {
                memory_total_bytes: usage.memory_total,
                memory_available_bytes: usage.memory_available,
                disk_total_bytes: usage.disk_total,
                disk_available_bytes: usage.disk_available,
                tasks: usage.tasks,
                uptime_seconds: usage.uptime.as_secs(),
            });
        }
        Ok(stats)
    }

    /// The usage that the host can measure without waking the guest.
    pub(crate) fn host_stats(&self) -> Result<Stats> {
        let folder = self.folder()?;
        let (record, supervisor) = folder.observe()?;
        let files = std::fs::read_dir(folder.path()).into_iter().flatten().flatten();
        let mut stats = Stats {
            name: self.name.clone(),
            state: folder.quarantine().visible_event(&record).state,
            observed_at: timestamp(SystemTime::now()),
            resources: record.resources,
            cpu_seconds: 0.0,
            memory_bytes: 0,
            proportional_memory_bytes: 0,
            disk_bytes: files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum(),
            guest: None,
        };

        let ids =
            supervisor.into_iter().flat_map(|id| [id].into_iter().chain(record.helpers.iter().copied()));
        // A process that has just ended has nothing to add.
        for usage in ids.filter_map(base::os::process::usage) {
            stats.cpu_seconds += usage.cpu.as_secs_f64();
            stats.memory_bytes += usage.resident_bytes;
            stats.proportional_memory_bytes += usage.proportional_bytes;
        }
        Ok(stats)
    }
}
