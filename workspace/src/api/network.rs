//! A workspace's ways to other machines, as its status shows them.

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
    /// Whether it has a network.
    pub mode: NetworkMode,
    /// Its published ports.
    pub port_forwards: Vec<PortForward>,
    /// The name servers that are asked instead of the host's resolver.
    pub dns: Vec<SocketAddr>,
    /// Its allow rules.
    pub allow: Vec<String>,
    /// Its deny rules.
    pub deny: Vec<String>,
    /// Whether even public addresses need an allow rule.
    pub lock_allowlist: bool,
    /// The vsock ports that it may call, besides its mediator's.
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
    /// The host's port.
    pub host_port: u16,
    /// The guest's port.
    pub guest_port: u16,
}

/// A vsock port of the host.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct VsockListener {
    /// Its number.
    pub port: u32,
    /// Where it leads: `HOST:PORT` or `unix:PATH`.
    pub target: String,
}

/// A guest's channel to its mediator.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Mediation {
    enabled: bool,
    /// Whether the workspace refuses to start without it.
    pub required: bool,
    /// The vsock port that the guest calls.
    pub port: u32,
    /// Where that leads.
    pub target: String,
    fail_closed: bool,
}

/// A secret that a guest may use. Its value is never known here.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SecretInfo {
    /// Its name.
    pub name: String,
    /// The hosts that receive it.
    pub hosts: Vec<String>,
    /// Whether the guest is given it.
    pub deliver: bool,
}

fn texts<T: ToString>(items: &[T]) -> Vec<String> {
    items.iter().map(T::to_string).collect()
}

impl Connectivity {
    pub fn describe(&self, rules: &Rules) -> Network {
        let forward = |forward: &net::relay::Forward| PortForward {
            protocol: forward.protocol(),
            host: forward.host.ip(),
            host_port: forward.host.port(),
            guest_port: forward.guest_port,
        };
        let listeners =
            self.listeners.iter().map(|one| VsockListener { port: one.port, target: one.target.to_string() });
        Network {
            mode: self.mode,
            port_forwards: self.forwards.iter().map(forward).collect(),
            dns: self.dns.clone(),
            allow: texts(&rules.allow),
            deny: texts(&rules.deny),
            lock_allowlist: rules.locked,
            vsock_listeners: listeners.collect(),
        }
    }

    pub fn describe_mediation(&self) -> Option<Mediation> {
        let (mediator, required) = (self.mediator.as_ref()?, !self.mediator_is_optional);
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
            hosts: texts(&one.hosts),
            deliver: one.placeholder.is_none(),
        };
        self.secrets.iter().map(describe).collect()
    }
}
