//! What a caller asks of an import.

use std::path::PathBuf;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Pairs, deserialize_pairs, parse_pair, setters};
use crate::policy::Bounds;

/// Settings for [`Host::import`](crate::Host::import). By default the workspace loses every setting that names
/// something of this host: a path, a secret's source, a published port or a private address.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Import {
    /// The new workspace's name [default: the one that it had]
    #[arg(long)]
    pub(crate) name: Option<String>,

    /// Attach a label, besides those that it has
    #[arg(short, long, value_name = "KEY[=VALUE]", value_parser = parse_pair)]
    #[serde(deserialize_with = "deserialize_pairs")]
    #[schemars(with = "Pairs")]
    pub(crate) label: Vec<(String, String)>,

    /// Keep every setting. The file can then run commands on this host, and read its files
    #[arg(long)]
    pub(crate) trust: bool,

    /// Let it keep folders, disks and sockets at or under this host path; with :ro, only to read
    #[arg(long, value_name = "PATH[:ro]")]
    allow_path: Vec<PathBuf>,

    /// Let it keep a secret from this source, with --secret-host or --secret-deliver; a NAME alone is env:NAME
    #[arg(long, value_name = "[NAME=]SOURCE")]
    allow_secret: Vec<String>,

    /// The hosts to which the allowed secret NAME may be sent
    #[arg(long, value_name = "NAME=HOST[,HOST]")]
    secret_host: Vec<String>,

    /// Let the allowed secret NAME go into the guest, or to any host
    #[arg(long, value_name = "NAME")]
    secret_deliver: Vec<String>,

    /// Let it keep its rules for a private HOST or CIDR, with an optional :PORT
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    egress_allow: Vec<String>,

    /// Let it keep the ports that it publishes on this address of the host
    #[arg(long, value_name = "ADDRESS[:PORT]", value_delimiter = ',')]
    allow_publish: Vec<String>,

    #[arg(skip)]
    #[serde(skip)]
    bounds: Option<Bounds>,
}

impl Import {
    setters! {
        /// Names the new workspace.
        name => name: impl Into<String>;
        /// Lets it keep the settings that are within these bounds.
        allow => bounds: Bounds;
    }

    /// Attaches a label, besides those that it has.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.label.push((key.into(), value.into()));
        self
    }

    /// Keeps every setting. The file can then run commands on this host, and read its files.
    pub fn trust(self, trust: bool) -> Self {
        Self { trust, ..self }
    }

    pub(crate) fn bounds(&self) -> Bounds {
        let Self {
            allow_path,
            allow_secret,
            secret_host,
            secret_deliver,
            egress_allow,
            allow_publish,
            bounds,
            ..
        } = self.clone();
        bounds.unwrap_or(Bounds {
            allow_path,
            allow_secret,
            secret_host,
            secret_deliver,
            egress_allow,
            allow_publish,
            ..Bounds::default()
        })
    }
}
