//! A workspace's network settings, as its status shows them.

use std::net::{IpAddr, SocketAddr};

use net::rules::Rules;
use schemars::JsonSchema;
use serde::Serialize;

use crate::config::{Connectivity, NetworkMode, StoredSecret};

/// How a guest reaches other machines.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Network {
    /// Whether the guest has a network.
    pub mode: NetworkMode,
    /// The published ports.
    pub port_forwards: Vec<PortForward>,
    /// The name servers that are asked instead of the host's resolver.
    pub dns: Vec<SocketAddr>,
    /// The egress allow rules.
    pub allow: Vec<String>,
    /// The egress deny rules.
    pub deny: Vec<String>,
    /// Whether even public addresses need an allow rule.
    pub lock_allowlist: bool,
    /// The host's vsock ports that the guest may connect to, besides the mediator's.
    pub vsock_listeners: Vec<VsockListener>,
}

/// A published port.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PortForward {
    /// `tcp` or `udp`.
    pub protocol: &'static str,
    /// The host's address.
    pub host: IpAddr,
    /// The host's port. It is 0 for one that takes any, until the workspace has been started.
    pub host_port: u16,
    /// The guest's port.
    pub guest_port: u16,
}

impl PortForward {
    pub(crate) fn of(forward: &net::relay::Forward) -> Self {
        Self {
            protocol: forward.protocol(),
            host: forward.host.ip(),
            host_port: forward.host.port(),
            guest_port: forward.guest_port,
        }
    }
}

/// A vsock port of the host.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct VsockListener {
    /// The port number.
    pub port: u32,
    /// Where connections are forwarded: `HOST:PORT` or `unix:PATH`.
    pub target: String,
}

/// A guest's vsock channel to its mediator, a service on the host.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Mediation {
    enabled: bool,
    /// Whether the workspace refuses to start when the mediator is unreachable.
    pub required: bool,
    /// The vsock port that the guest connects to.
    pub port: u32,
    /// Where connections are forwarded.
    pub target: String,
    fail_closed: bool,
}

/// A secret that a guest may use, without its value.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SecretInfo {
    /// The secret's name.
    pub name: String,
    /// The hosts that receive the secret.
    pub hosts: Vec<String>,
    /// Whether the guest gets the real value instead of a placeholder.
    pub deliver: bool,
}

fn to_strings<T: ToString>(items: &[T]) -> Vec<String> {
    items.iter().map(T::to_string).collect()
}

impl Connectivity {
    pub fn describe(&self, rules: &Rules) -> Network {
        let listeners =
            self.listeners.iter().map(|one| VsockListener { port: one.port, target: one.target.to_string() });
        Network {
            mode: self.mode,
            port_forwards: self.forwards.iter().map(PortForward::of).collect(),
            dns: self.dns.clone(),
            allow: to_strings(&rules.allow),
            deny: to_strings(&rules.deny),
            lock_allowlist: rules.locked,
            vsock_listeners: listeners.collect(),
        }
    }

    pub fn describe_mediation(&self) -> Option<Mediation> {
        let mediator = self.mediator.as_ref()?;
        let required = !self.mediator_is_optional;
        Some(Mediation {
            enabled: true,
            required,
            port: mediator.port,
            target: mediator.target.to_string(),
            fail_closed: required,
        })
    }

    pub fn describe_secrets(&self) -> Vec<SecretInfo> {
        let describe = |one: &StoredSecret| SecretInfo {
            name: one.name.clone(),
            hosts: to_strings(&one.hosts),
            deliver: one.placeholder.is_none(),
        };
        self.secrets.iter().map(describe).collect()
    }
}
