//! The limits as an operator gives them.

use std::path::PathBuf;

use clap::Args;

use crate::config::{Security, setters};

/// What the callers of a [bounded](crate::Host::within) host may use. By default that is the images in the store,
/// public registries and the public internet, and nothing else of this machine.
#[derive(Debug, Clone, Default, PartialEq, Args)]
#[command(about = None, long_about = None, next_help_heading = "What callers may use")]
pub struct Bounds {
    /// Let callers use a host file or folder and all that is in it; with :ro, only to read
    #[arg(long, value_name = "PATH[:ro]")]
    pub(crate) allow_path: Vec<PathBuf>,

    /// Let callers use a secret, with --secret-host or --secret-deliver; a NAME alone is env:NAME
    #[arg(long, value_name = "[NAME=]SOURCE")]
    pub(crate) allow_secret: Vec<String>,

    /// Send the allowed secret NAME only to these hosts, and never into a guest
    #[arg(long, value_name = "NAME=HOST[,HOST]")]
    pub(crate) secret_host: Vec<String>,

    /// Let the allowed secret NAME go into a guest, where callers can read it, or to any host
    #[arg(long, value_name = "NAME")]
    pub(crate) secret_deliver: Vec<String>,

    /// Let callers use a private HOST or CIDR, with an optional :PORT, for guests and for pulls
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    pub(crate) egress_allow: Vec<String>,

    /// Let callers publish ports on this address of the host
    #[arg(long, value_name = "ADDRESS[:PORT]", value_delimiter = ',')]
    pub(crate) allow_publish: Vec<String>,

    /// Let callers' pulls use the stored login for this registry
    #[arg(long, value_name = "REGISTRY", value_delimiter = ',')]
    pub(crate) allow_login: Vec<String>,

    /// The security profile that workspaces get, which callers can only tighten
    #[arg(long, value_name = "PROFILE")]
    pub(crate) security: Option<Security>,

    /// The most workspaces that callers may have, running or not
    #[arg(long, value_name = "COUNT")]
    pub(crate) max_workspaces: Option<u64>,
}

impl Bounds {
    setters! {
        /// The security profile that workspaces get, which callers can only tighten.
        security => security: Security;
        /// The most workspaces that callers may have, running or not.
        max_workspaces => max_workspaces: u64;
    }

    /// Lets callers name this file or folder, and all that is in it. With `:ro` at its end, only to read.
    pub fn allow_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.allow_path.push(path.into());
        self
    }

    /// Lets callers use the secret `name`, from a source as [`Secret::new`](crate::Secret::new) takes it.
    /// It also needs [`secret_host`](Self::secret_host) or [`secret_deliver`](Self::secret_deliver).
    pub fn allow_secret(mut self, name: &str, source: &str) -> Self {
        self.allow_secret.push(format!("{name}={source}"));
        self
    }

    /// Lets the secret `name` go to `host`. It then goes only to such hosts, and never into a guest.
    pub fn secret_host(mut self, name: &str, host: &str) -> Self {
        self.secret_host.push(format!("{name}={host}"));
        self
    }

    /// Lets the secret `name` go into a guest, where callers can read it, or to any host.
    pub fn secret_deliver(mut self, name: &str) -> Self {
        self.secret_deliver.push(name.into());
        self
    }

    /// Lets callers' pulls reach a private `HOST` or `CIDR`, with an optional `:PORT`, and lets callers
    /// allow it for their guests.
    pub fn egress_allow(mut self, rule: impl Into<String>) -> Self {
        self.egress_allow.push(rule.into());
        self
    }

    /// Lets callers publish ports on an `ADDRESS[:PORT]` of the host.
    pub fn allow_publish(mut self, address: impl Into<String>) -> Self {
        self.allow_publish.push(address.into());
        self
    }

    /// Lets callers' pulls use the login that is stored for a registry.
    pub fn allow_login(mut self, registry: impl Into<String>) -> Self {
        self.allow_login.push(registry.into());
        self
    }
}
