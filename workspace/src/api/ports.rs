//! Publishing a workspace's ports at any time.

use std::net::IpAddr;
use std::time::Duration;

use net::relay::Forward;
use protocol::agent::AgentRequest;
use protocol::tunnel::{Listening, MAX_LISTENING};
use schemars::JsonSchema;
use serde::Serialize;

use super::network::PortForward;
use super::workspace::Workspace;
use crate::config::{NetworkMode, forward};
use crate::guest::Agent;
use crate::state::{Port, State};
use crate::vm::{ControlClient, PortChange, Request};
use crate::{Error, ErrorKind, Result};

/// The sockets of a guest that does not answer in this time are left out.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// A workspace's published ports, and what listens in it.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Ports {
    /// The host's ports that lead to the guest.
    pub published: Vec<PortForward>,
    /// What the guest says that its programs listen on. It is absent unless the workspace is running.
    pub listening: Option<Vec<GuestSocket>>,
}

/// A socket on which a program in a guest listens.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct GuestSocket {
    /// `tcp` or `udp`.
    pub protocol: &'static str,
    /// The guest's address.
    pub address: IpAddr,
    /// The guest's port.
    pub port: u16,
}

impl Workspace {
    /// Connects to a TCP port of the guest's loopback, with no port on the host. It needs no network.
    pub fn connect_to_port(&self, port: u16) -> Result<std::os::unix::net::UnixStream> {
        Agent(&*self.running_guest("connect to")?).tunnel(protocol::tunnel::Endpoint::Loopback(port))
    }

    /// Publishes a port, given as `[HOST:]HOSTPORT:GUESTPORT[/udp]`, now and at each later start. A `HOSTPORT` of 0
    /// takes any free one, which the result has if the workspace is live.
    pub fn add_port(&self, port: &str) -> Result<PortForward> {
        let forward = forward("the port", port)?;
        let definition = self.folder()?.definition()?;
        definition.safeguards.check([("publishing a port", true)])?;
        if let Some(limits) = self.context.policy.limits() {
            limits.network.check_published(&forward)?;
        }
        if forward.is_udp && definition.connectivity.mode == NetworkMode::Isolated {
            let message = format!("{} has no network, and so takes only TCP", self.name);
            return Err(Error::new(
                ErrorKind::Unsupported,
                message,
                "Create a workspace with --network user.",
            ));
        }
        let control = self.running_guest("publish a port of")?;
        self.change_ports(&control, PortChange::Add(forward))
    }

    /// Stops publishing the ports that match `[HOST:]HOSTPORT[:GUESTPORT][/tcp|/udp]`, and returns them. Connections
    /// that are open go on.
    pub fn remove_port(&self, port: &str) -> Result<Vec<PortForward>> {
        let is_named = selector(port)?;
        let control = self.control_client("remove a port of")?;
        // A waker gives its ports up only to a VM. A port that is taken can keep one from starting, and has no waker.
        if let Err(error) = self.wake(&control.folder, control.verb) {
            if error.kind() != ErrorKind::Conflict || control.folder.state()? != State::Suspended {
                return Err(error);
            }
            control.folder.dismiss_waker();
        }
        let mut ports = control.folder.ports(&control.folder.definition()?)?;
        ports.retain(|port| is_named(&port.forward) || is_named(&port.requested()));
        if ports.is_empty() {
            let remedy = format!("`microagent port list {}` shows its ports.", self.name);
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("{} does not publish {port}", self.name),
                remedy,
            ));
        }
        ports.into_iter().map(|port| self.change_ports(&control, PortChange::Remove(port))).collect()
    }

    /// The published ports, and the sockets that listen in the guest. This wakes nothing.
    pub fn ports(&self) -> Result<Ports> {
        let control = self.control_client("list the ports of")?;
        let published = control.folder.ports(&control.folder.definition()?)?;
        let ask = || Agent(&*control).ask::<Vec<Listening>>(&AgentRequest::Listening, LIST_TIMEOUT).ok();
        let describe = |Listening { is_udp, address }| GuestSocket {
            protocol: if is_udp { "udp" } else { "tcp" },
            address: address.ip(),
            port: address.port(),
        };
        let listening = if control.folder.state()? == State::Running { ask() } else { None };
        Ok(Ports {
            published: published.iter().map(|port| PortForward::of(&port.forward)).collect(),
            listening: listening
                .map(|sockets| sockets.into_iter().take(MAX_LISTENING).map(describe).collect()),
        })
    }

    fn change_ports(&self, control: &ControlClient, change: PortChange) -> Result<PortForward> {
        let folder = &control.folder;
        self.caller.check()?;
        folder.quarantine().check_allows(control.verb)?;
        let port: Port = if folder.state()?.is_live() {
            control.require_own_release()?;
            control.command(&Request::ChangePorts(change))?
        } else {
            let _owner = folder.locks().own(control.verb)?;
            let (port, ports) = change.apply_to(folder.ports(&folder.definition()?)?)?;
            folder.write_ports(ports).map(|()| port)?
        };

        let what = if let PortChange::Add(_) = change { "published" } else { "no longer published" };
        self.record_event(control, &format!("the port {} is {what}", port.forward))?;
        Ok(PortForward::of(&port.forward))
    }
}

/// Returns a test for the ports that `text` names. Whatever it leaves out matches anything.
fn selector(text: &str) -> Result<impl Fn(&Forward) -> bool + use<>> {
    let clean = text.trim().to_ascii_lowercase();
    let (ports, protocol) =
        clean.split_once('/').map_or((&*clean, None), |(ports, protocol)| (ports, Some(protocol)));
    let protocol = protocol.map(String::from);
    let (host_text, guest_port) = match Forward::parse_host(ports) {
        Ok(_) => (ports, None),
        Err(_) => (ports.rsplit_once(':').unwrap_or_default().0, Some(forward("the port", text)?.guest_port)),
    };
    let (host, has_address) = (Forward::parse_host(host_text).ok(), host_text.contains(':'));
    Ok(move |port: &Forward| {
        host.is_some_and(|host| {
            host.port() == port.host.port() && (!has_address || host.ip() == port.host.ip())
        }) && guest_port.is_none_or(|guest_port| guest_port == port.guest_port)
            && protocol.as_ref().is_none_or(|protocol| protocol == port.protocol())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_named_by_as_much_as_tells_it_apart() {
        let port = "0.0.0.0:8080:80".parse().unwrap();
        for (text, expected) in [
            ("8080", true),
            ("8080:80", true),
            (" 0.0.0.0:8080/TCP", true),
            ("0.0.0.0:8080:80/tcp", true),
            ("80", false),
            ("8080:81", false),
            ("localhost:8080", false),
            ("8080/udp", false),
        ] {
            assert_eq!(selector(text).unwrap()(&port), expected, "{text}");
        }
        assert!(selector("http").is_err());
    }
}
