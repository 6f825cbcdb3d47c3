//! The control connection: [`Hello`], then [`Request`]s, each answered by one [`Reply`].

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// Init's first message. Its encoding never changes, so any two builds can compare versions.
///
/// Init sends it before it knows anything about the workspace it will run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The sender's [`VERSION`](crate::VERSION).
    pub version: u32,
}

/// From the host to init.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Turns a blank guest into a workspace.
    Configure(Configuration),
}

/// What makes one guest differ from another.
#[derive(Debug, Serialize, Deserialize)]
pub struct Configuration {
    /// The guest's host name.
    pub hostname: String,
    /// The host's wall clock.
    pub now: SystemTime,
    /// The serial number of the read-only disk that holds the image.
    pub image_disk: String,
    /// The serial number of the disk that takes the guest's writes.
    pub writable_disk: String,
}

/// Init's answer to a [`Request`]: success, or the reason for failure.
pub type Reply = Result<(), String>;

/// The folder of the writable disk that overlayfs lays over the image.
pub const UPPER_DIR: &str = "upper";

/// The folder of the writable disk that overlayfs keeps for itself.
pub const WORK_DIR: &str = "work";
