//! A workspace's stored network settings: published ports, egress rules, vsock forwards and secrets.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use net::relay::{Forward, Target};
use net::rules::{Name, Rules};
use protocol::control::TRUST_VARIABLES;
use serde::{Deserialize, Serialize};

use super::network_options::NetworkMode;

/// This is a stored format. A new field needs a default that keeps older workspaces as they were.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Connectivity {
    pub mode: NetworkMode,
    pub forwards: Vec<Forward>,
    pub dns: Vec<SocketAddr>,
    /// The rules at creation. [`WorkspaceDir::rules`](crate::state::WorkspaceDir::rules) gives the current ones.
    pub rules: Rules,
    /// Extra certificate authorities, as PEM.
    pub authorities: String,
    pub listeners: Vec<Listener>,
    /// The `--mediation` forward: a host service that must accept connections before the workspace starts.
    pub mediator: Option<Listener>,
    pub mediator_is_optional: bool,
    pub secrets: Vec<StoredSecret>,
    /// Whether the guest was given the CA certificates from `egress add` at a start.
    #[serde(skip)]
    pub guest_has_added_authorities: bool,
}

/// A vsock port on the host, and the target that its connections are forwarded to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listener {
    pub port: u32,
    pub target: Target,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredSecret {
    pub name: String,
    pub source: SecretSource,
    pub hosts: Vec<Name>,
    /// What the guest sees instead of the value. `None` means that the value itself is delivered to the guest.
    pub placeholder: Option<String>,
}

/// Where a secret's value is read from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretSource {
    Env(String),
    File(PathBuf),
    Dotenv { path: PathBuf, key: String },
    Helper { command: String, folder: PathBuf },
}

impl SecretSource {
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::File(path) | Self::Dotenv { path, .. } => Some(path),
            Self::Env(_) | Self::Helper { .. } => None,
        }
    }
}

impl Connectivity {
    pub fn none() -> Self {
        Self { mode: NetworkMode::Isolated, ..Self::default() }
    }

    pub fn delivers_secrets(&self) -> bool {
        self.secrets.iter().any(|secret| secret.placeholder.is_none())
    }

    /// The files that secrets are read from.
    pub fn source_files(&self) -> impl Iterator<Item = &Path> {
        self.secrets.iter().filter_map(|secret| secret.source.file())
    }

    pub fn vsock_ports(&self) -> impl Iterator<Item = &Listener> {
        self.listeners.iter().chain(&self.mediator)
    }

    /// The environment variables to store at creation: CA bundle paths, and the secrets' placeholders.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let placeholders =
            self.secrets.iter().filter_map(|secret| Some((&*secret.name, secret.placeholder.as_deref()?)));
        TRUST_VARIABLES.into_iter().filter(|_| self.has_own_authorities()).chain(placeholders)
    }

    /// The CA bundle variables, as defaults for each command. The stored variables may predate an added CA, or an
    /// entry in [`TRUST_VARIABLES`]. Empty until the guest has the files, because some programs fail without
    /// them.
    pub fn trust_variables(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let has_inherited = !self.rules.authorities.is_empty();
        let has_files = self.has_own_authorities() || has_inherited || self.guest_has_added_authorities;
        TRUST_VARIABLES.into_iter().filter(move |_| has_files)
    }

    fn has_own_authorities(&self) -> bool {
        !self.authorities.is_empty() || self.secrets.iter().any(|secret| secret.placeholder.is_some())
    }
}
