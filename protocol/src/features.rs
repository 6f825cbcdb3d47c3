//! What an init can do besides what the first release's could.
//!
//! Saved memory holds the init that it was saved with, so the host asks what a guest has and never assumes it.

use serde::{Deserialize, Serialize};

/// One ability of init. Its number is its bit in [`Features`], and is never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    /// It takes [`AgentRequest::Sync`](crate::agent::AgentRequest::Sync).
    SyncDisks = 0,
    /// It obeys [`Configuration::sends_log`](crate::control::Configuration::sends_log).
    Log = 1,
    /// It takes [`AgentRequest::Accept`](crate::agent::AgentRequest::Accept).
    Accept = 2,
    /// It keeps [jobs](crate::job).
    Jobs = 3,
    /// It makes [tunnels](crate::tunnel), and lists the sockets that listen.
    Tunnels = 4,
    /// It takes every [`Look`](crate::folder::Look), and so can change a copied folder.
    ChangeFolders = 5,
    /// It takes [`AgentRequest::Account`](crate::agent::AgentRequest::Account), and has an
    /// [SFTP server](crate::SFTP_SERVER).
    Ssh = 6,
    /// It takes [`AgentRequest::ReplaceSecrets`](crate::agent::AgentRequest::ReplaceSecrets).
    ReplaceSecrets = 7,
    /// It takes [`AgentRequest::UserFiles`](crate::agent::AgentRequest::UserFiles).
    UserFiles = 8,
}

impl Feature {
    /// Every feature that this build's init has.
    pub const ALL: [Self; 9] = [
        Self::SyncDisks,
        Self::Log,
        Self::Accept,
        Self::Jobs,
        Self::Tunnels,
        Self::ChangeFolders,
        Self::Ssh,
        Self::ReplaceSecrets,
        Self::UserFiles,
    ];

    /// What it lets init do, as in "init cannot …".
    pub fn describe(self) -> &'static str {
        match self {
            Self::SyncDisks => "write out its disks on request",
            Self::Log => "report its steps",
            Self::Accept => "pass connections to the host",
            Self::Jobs => "keep jobs",
            Self::Tunnels => "connect the host to its sockets",
            Self::ChangeFolders => "take the host's changes to a folder",
            Self::Ssh => "serve SSH",
            Self::ReplaceSecrets => "replace a delivered secret",
            Self::UserFiles => "act on files as a user",
        }
    }
}

/// A set of features. The default is empty, as for the first release. Bits that a host does not know are ignored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(u32);

impl Features {
    /// Those of this build's init.
    pub fn current() -> Self {
        Self(Feature::ALL.iter().map(|feature| 1 << *feature as u32).sum())
    }

    /// Whether `feature` is in the set.
    pub fn has(self, feature: Feature) -> bool {
        self.0 & (1 << feature as u32) != 0
    }
}
