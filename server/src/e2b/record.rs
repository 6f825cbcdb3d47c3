//! What is stored with a workspace to make it a sandbox.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use microagent::Resources;
use serde::{Deserialize, Serialize};

use super::network::Network;
use super::new_token;
use super::templates::Startup;

/// The name of the record in the workspace's folder.
pub const NOTE: &str = "e2b";

/// This is a stored format. A new field needs a default that keeps older sandboxes as they were.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub access_token: String,
    pub traffic_token: String,
    pub started_at: SystemTime,
    pub ends_at: SystemTime,
    pub paused_at: Option<SystemTime>,
    pub cpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    pub settings: Settings,
}

/// What a caller chose for a sandbox. A fork has the same.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub template_id: String,
    pub template_name: Option<String>,
    pub startup: Startup,
    pub metadata: BTreeMap<String, String>,
    pub network: Network,
    /// How long it runs after it has resumed by itself.
    pub timeout: Duration,
    pub pauses_at_timeout: bool,
    pub keeps_memory_at_timeout: bool,
    pub resumes_when_used: bool,
    /// How long it is kept while it is paused. `None` is for ever.
    pub retention: Option<Duration>,
}

impl Record {
    pub fn new(resources: Resources, settings: Settings) -> Self {
        let now = SystemTime::now();
        Self {
            access_token: new_token(),
            traffic_token: new_token(),
            started_at: now,
            ends_at: now + settings.timeout,
            paused_at: None,
            cpus: resources.cpus,
            memory_mib: resources.memory_mib,
            disk_mib: resources.disk_mib,
            settings,
        }
    }

    /// When it is next to be paused or removed.
    pub fn deadline(&self) -> Option<SystemTime> {
        self.paused_at.map_or(Some(self.ends_at), |paused_at| Some(paused_at + self.settings.retention?))
    }
}
