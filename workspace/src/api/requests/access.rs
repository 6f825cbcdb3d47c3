//! Requests about a workspace's ports, secrets and SSH.

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Target;
use crate::Result;
use crate::api::{Host, PortForward};
use crate::ssh::SshOptions;

#[derive(Args, Deserialize, JsonSchema)]
pub struct AddPortRequest {
    #[command(flatten)]
    #[serde(flatten)]
    target: Target,
    /// [HOST:]HOSTPORT:GUESTPORT[/udp]; a HOSTPORT of 0 takes any free one
    port: String,
}

impl AddPortRequest {
    pub fn run(self, host: &Host) -> Result<PortForward> {
        self.target.open(host)?.add_port(&self.port)
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct RemovePortRequest {
    #[command(flatten)]
    #[serde(flatten)]
    target: Target,
    /// [HOST:]HOSTPORT[:GUESTPORT][/udp]
    port: String,
}

impl RemovePortRequest {
    pub fn run(self, host: &Host) -> Result<Vec<PortForward>> {
        self.target.open(host)?.remove_port(&self.port)
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct RefreshSecretsRequest {
    #[command(flatten)]
    #[serde(flatten)]
    target: Target,
    /// The names of the secrets [default: all]
    #[arg(value_name = "SECRET")]
    #[serde(default)]
    secrets: Vec<String>,
}

impl RefreshSecretsRequest {
    pub fn run(self, host: &Host) -> Result<Vec<String>> {
        self.target.open(host)?.refresh_secrets(&self.secrets)
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct SshConfigRequest {
    /// The workspace [default: all, present and future]
    name: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    options: SshOptions,
}

impl SshConfigRequest {
    pub fn run(self, host: &Host) -> Result<String> {
        host.ssh_config(self.name.as_deref(), self.options)
    }
}
