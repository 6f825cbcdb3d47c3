//! `port`.

use std::net::SocketAddr;

use microagent::frontend::{AddPortRequest, RemovePortRequest, Target, success};
use microagent::{GuestSocket, Host, PortForward, Ports, Result};
use serde_json::json;

use crate::render::{Format, table};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Publish a guest's port on the host, now and at each later start
    Add(AddPortRequest),
    /// Stop publishing a port
    #[command(visible_alias = "remove")]
    Rm(RemovePortRequest),
    /// List the published ports, and what listens in the guest
    #[command(visible_alias = "ls")]
    List(Target),
}

pub fn run(host: &Host, verb: Verb, format: Format) -> Result<u8> {
    match verb {
        Verb::Add(request) => {
            let port = request.run(host)?;
            format.print(&success(&port), || format!("Published {}", describe(&port)))
        }
        Verb::Rm(request) => {
            let removed = request.run(host)?;
            let text = || {
                removed
                    .iter()
                    .map(|port| format!("Removed {}", describe(port)))
                    .collect::<Vec<_>>()
                    .join("\n")
            };
            format.print(&json!({ "ok": true, "removed": removed }), text)
        }
        Verb::List(target) => {
            let ports = target.open(host)?.ports()?;
            format.print(&success(&ports), || list(&ports))
        }
    }
    .map(|()| 0)
}

pub fn describe(port: &PortForward) -> String {
    format!("{}/{} on {}", port.guest_port, port.protocol, SocketAddr::new(port.host, port.host_port))
}

/// A row for each of the guest's ports that is published or listened on.
fn list(ports: &Ports) -> String {
    let listening = ports.listening.as_deref().unwrap_or_default();
    let published = ports.published.iter().map(|port| (port.guest_port, port.protocol));
    let all: std::collections::BTreeSet<_> =
        published.chain(listening.iter().map(|socket| (socket.port, socket.protocol))).collect();

    let joined = |texts: Vec<String>| if texts.is_empty() { "-".into() } else { texts.join(", ") };
    let row = |(number, protocol)| {
        let hosts =
            ports.published.iter().filter(|port| (port.guest_port, port.protocol) == (number, protocol));
        let sockets = listening
            .iter()
            .filter(|socket: &&GuestSocket| (socket.port, socket.protocol) == (number, protocol));
        [
            format!("{number}/{protocol}"),
            joined(hosts.map(|port| SocketAddr::new(port.host, port.host_port).to_string()).collect()),
            joined(sockets.map(|socket| socket.address.to_string()).collect()),
        ]
    };
    table(["GUEST PORT", "PUBLISHED ON", "LISTENING ON"], all.into_iter().map(row))
}
