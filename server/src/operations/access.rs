//! Ways into and out of a workspace that exists: its ports, SSH and its secrets.

use microagent::PortForward;
use microagent::frontend::{
    AddPortRequest, RefreshSecretsRequest, RemovePortRequest, SshConfigRequest, Target,
};
use schemars::JsonSchema;
use serde::Serialize;

use super::Effect::{Adds, Destroys, Reads};
use super::{Operation, operation};

pub fn all() -> Vec<Operation> {
    vec![
        operation(
            "port_add",
            Adds,
            "Publish a workspace's port on the host, even if its server listens only on localhost. With 0:GUESTPORT the result has a free host port.",
            |call, request: AddPortRequest| request.run(&call.host),
        ).post("~/ports"),
        operation("port_remove", Destroys, "Stop publishing a port.", |call, request: RemovePortRequest| {
            Ok(Removed { removed: request.run(&call.host)? })
        }).delete("~/ports"),
        operation("port_list", Reads, "List a workspace's published ports, and what listens in it.", |call, target: Target| {
            target.open(&call.host)?.ports()
        }).get("~/ports"),
        operation("secret_refresh", Adds, "Read a running workspace's secrets from their sources again.", |call, request: RefreshSecretsRequest| {
            Ok(Refreshed { refreshed: request.run(&call.host)? })
        }).post("~/secrets/refresh"),
        operation(
            "ssh_config",
            Reads,
            "Get a stanza with which ssh, scp and editors on the server's host reach NAME.microagent. It is only for trusted callers.",
            |call, request: SshConfigRequest| Ok(SshConfig { config: request.run(&call.host)? }),
        ).get("/ssh-config"),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Removed {
    removed: Vec<PortForward>,
}

#[derive(Serialize, JsonSchema)]
struct Refreshed {
    /// The names of the secrets.
    refreshed: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct SshConfig {
    /// Text for `~/.ssh/config`.
    config: String,
}
