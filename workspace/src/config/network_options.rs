//! The network options that a caller gives, and their validation.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::Args;
use net::Malformed;
use net::relay::{Forward, Target};
use net::rules::split_port;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::macros::from_string;
use super::network_settings::{Connectivity, Listener};
use super::secret::Secrets;
use super::units::check_count;
use super::{Egress, overlay};
use crate::error::Cannot;
use crate::{Error, Result};

const MAX_FORWARDS: usize = 128;
const MAX_LISTENERS: usize = 64;
const MAX_AUTHORITY_FILES: usize = 16;
pub const MAX_AUTHORITIES_KIB: u64 = 512;

/// Whether a guest has a network.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum NetworkMode {
    /// It reaches what its [`Egress`] rules allow, through its supervisor.
    #[default]
    User,
    /// It has no network device.
    Isolated,
}

from_string!(NetworkMode);

impl FromStr for NetworkMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "user" => Ok(Self::User),
            "isolated" | "none" => Ok(Self::Isolated),
            _ => Err(Error::invalid("the network modes are user and isolated", "Name one of them.")),
        }
    }
}

impl fmt::Display for NetworkMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Networking {
    /// The network mode: user, or isolated for no network device [default: user]
    #[arg(long, value_name = "MODE")]
    pub(crate) network: Option<NetworkMode>,

    /// Give the guest no network device
    #[arg(long)]
    pub(crate) no_network: bool,

    /// Publish a port, as 8080:80 (on loopback), 0.0.0.0:8080:80 or 5353:53/udp
    #[arg(short, long, value_name = "[HOST:]HOSTPORT:GUESTPORT[/udp]")]
    pub(crate) publish: Vec<String>,

    /// Use this DNS server instead of the host's resolver
    #[arg(long, value_name = "ADDR[:PORT]")]
    pub(crate) dns: Vec<String>,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) egress: Egress,

    /// Also trust the CA certificates in this PEM file, in the guest and its supervisor
    #[arg(long, value_name = "FILE")]
    pub(crate) ca_cert: Vec<PathBuf>,

    /// Forward the guest's connections to a vsock port, as 2048=HOST:PORT or 2048=unix:PATH
    #[arg(long, value_name = "PORT=TARGET")]
    pub(crate) vsock: Vec<String>,

    /// Forward a vsock port to a host service that must be up for the workspace to start, as 2048=HOST:PORT
    #[arg(long, value_name = "PORT=TARGET")]
    pub(crate) mediation: Option<String>,

    /// Start even if the --mediation service does not answer
    #[arg(long)]
    pub(crate) mediation_optional: bool,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) secrets: Secrets,
}

overlay!(Networking {
    network,
    no_network,
    publish,
    dns,
    egress,
    ca_cert,
    vsock,
    mediation,
    mediation_optional,
    secrets,
});

impl Networking {
    pub(crate) fn mode(&self) -> Option<NetworkMode> {
        self.network.or(self.no_network.then_some(NetworkMode::Isolated))
    }

    /// Whether it asks for a network, or for something that needs one.
    pub(crate) fn needs_network(&self) -> bool {
        self.network == Some(NetworkMode::User)
            || !(self.publish.is_empty() && self.dns.is_empty() && self.egress == Egress::default())
    }

    /// Removes from a spec file's settings those that these options override. Egress rules are merged instead.
    pub(crate) fn remove_overridden(&self, file: &mut Self) {
        if self.mode().is_some() {
            file.network = None;
            file.no_network = false;
        }
        if self.mode() == Some(NetworkMode::Isolated) {
            file.publish.clear();
            file.dns.clear();
            file.egress = Egress::default();
        }
        if !self.dns.is_empty() {
            file.dns.clear();
        }
        if self.mediation.is_some() {
            file.mediation_optional = false;
        }

        let host_port =
            |text: &String| text.parse::<Forward>().ok().map(|port| (port.host.port(), port.is_udp));
        file.publish.retain(|theirs| self.publish.iter().all(|ours| host_port(ours) != host_port(theirs)));
        self.secrets.remove_overridden(&mut file.secrets);
    }

    /// Validates the ports, DNS servers and egress rules one by one. It reads no files and looks for no
    /// conflicts.
    pub(crate) fn check_values(&self) -> Result<()> {
        for text in &self.publish {
            forward("--publish", text)?;
        }
        for text in &self.dns {
            name_server("--dns", text)?;
        }
        self.egress.checked()?;
        Ok(())
    }

    pub(crate) fn checked(&self) -> Result<Connectivity> {
        super::check_count("--ca-cert files", self.ca_cert.len(), MAX_AUTHORITY_FILES)?;
        if self.no_network && self.network.is_some() {
            return Err(Error::invalid(
                "both --network and --no-network were given",
                "Give one or the other.",
            ));
        }

        let listeners = self.vsock.iter().map(|text| listener("--vsock", text, Path::new("")));
        let checked = Connectivity {
            mode: self.mode().unwrap_or_default(),
            forwards: self.publish.iter().map(|text| forward("--publish", text)).collect::<Result<_>>()?,
            dns: self.dns.iter().map(|text| name_server("--dns", text)).collect::<Result<_>>()?,
            rules: self.egress.checked()?,
            guest_has_added_authorities: false,
            authorities: self.ca_cert.iter().map(|path| authorities(path)).collect::<Result<_>>()?,
            listeners: listeners.collect::<Result<_>>()?,
            mediator: match &self.mediation {
                Some(text) => Some(listener("--mediation", text, Path::new(""))?),
                None => None,
            },
            mediator_is_optional: self.mediation_optional,
            secrets: self.secrets.checked()?,
        };
        check_connectivity(&checked)?;
        Ok(checked)
    }
}

pub fn check_connectivity(given: &Connectivity) -> Result<()> {
    match conflict_in(given) {
        Some((fault, remedy)) => Err(Error::invalid(fault, remedy)),
        None => check_forwards(&given.forwards),
    }
}

/// Fails if these ports cannot all be published at once.
pub fn check_forwards(forwards: &[Forward]) -> Result<()> {
    check_count("published ports", forwards.len(), MAX_FORWARDS)?;
    let fixed = || forwards.iter().filter(|forward| forward.host.port() != 0);
    let describe = |forward: &Forward| format!("the {} port {}", forward.protocol(), forward.host);
    if let Some(wildcard) = fixed().find(|wildcard| fixed().any(|other| covers(wildcard, other))) {
        let message = format!("{} overlaps another that is published", describe(wildcard));
        return Err(Error::invalid(message, "Remove one of them."));
    }
    match repeated(fixed().map(describe)) {
        Some(port) => Err(Error::invalid(format!("{port} is given twice"), "Change one of them.")),
        None => Ok(()),
    }
}

/// The message and remedy for the first conflict or exceeded limit.
fn conflict_in(given: &Connectivity) -> Option<(String, &'static str)> {
    let needs_network = [
        ("a UDP port", given.forwards.iter().any(|forward| forward.is_udp)),
        ("--dns", !given.dns.is_empty()),
        ("an egress rule", !(given.rules.allow.is_empty() && given.rules.deny.is_empty())),
        ("--secret-host", given.secrets.iter().any(|secret| !secret.hosts.is_empty())),
    ];
    if given.mode == NetworkMode::Isolated
        && let Some((what, _)) = needs_network.iter().find(|(_, is_given)| *is_given)
    {
        return Some((
            format!("{what} needs a network, and the workspace is isolated"),
            "Give one or the other.",
        ));
    }
    if given.mediator_is_optional && given.mediator.is_none() {
        return Some((
            "--mediation-optional was given without --mediation".into(),
            "Add --mediation PORT=HOST:PORT.",
        ));
    }

    let exceeds_limits = given.listeners.len().max(given.dns.len()) > MAX_LISTENERS
        || given.authorities.len() as u64 > MAX_AUTHORITIES_KIB << 10;
    if exceeds_limits {
        let limits =
            format!("{MAX_LISTENERS} of --vsock or --dns, and {MAX_AUTHORITIES_KIB} KiB of --ca-cert");
        return Some((format!("the limits are {limits}"), "Give fewer."));
    }

    let vsock = given.vsock_ports().map(|listener| format!("the vsock port {}", listener.port));
    let port = repeated(vsock)?;
    Some((format!("{port} is given twice"), "Change one of them."))
}

/// Whether `wildcard` listens on an unspecified address that includes the address and port of `other`.
fn covers(wildcard: &Forward, other: &Forward) -> bool {
    let (address, other_address) = (wildcard.host.ip(), other.host.ip());
    wildcard.host.port() == other.host.port()
        && wildcard.is_udp == other.is_udp
        && address != other_address
        && address.is_unspecified()
        && (address.is_ipv6() || other_address.is_ipv4())
}

/// The first item that equals an earlier one.
pub fn repeated<T: Ord + Clone>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let mut seen = std::collections::BTreeSet::new();
    items.find(|item| !seen.insert(item.clone()))
}

fn invalid_value(field: &str, text: &str, fault: impl fmt::Display, remedy: &str) -> Error {
    Error::invalid(format!("{field} \"{text:.300}\" is not valid: {fault}"), remedy)
}

pub fn parsed<T: FromStr<Err = Malformed>>(field: &str, text: &str, remedy: &str) -> Result<T> {
    text.parse().map_err(|fault| invalid_value(field, text, fault, remedy))
}

pub fn forward(field: &str, text: &str) -> Result<Forward> {
    parsed(field, text, "Give one such as 8080:80, 0.0.0.0:8080:80 or 5353:53/udp.")
}

pub fn name_server(field: &str, text: &str) -> Result<SocketAddr> {
    if let Ok((host, port)) = split_port(text.trim())
        && let Ok(address) = host.parse::<IpAddr>()
    {
        return Ok(SocketAddr::new(address, port.unwrap_or(53)));
    }
    Err(invalid_value(field, text, "it is not an address", "Give one such as 9.9.9.9 or 127.0.0.1:5353."))
}

/// Parses `PORT=TARGET`. A relative socket path is resolved against `folder`.
pub fn listener(field: &str, text: &str, folder: &Path) -> Result<Listener> {
    let remedy = "Give one such as 2048=127.0.0.1:9900 or 2048=unix:/run/mediator.sock.";
    let (port, target) = text
        .split_once('=')
        .ok_or_else(|| invalid_value(field, text, "it has no PORT= before its target", remedy))?;

    let ports = protocol::CONTROL_PORT + 1..=devices::vsock::MAX_PORT;
    let port = match port.trim().parse() {
        Ok(port) if ports.contains(&port) => port,
        _ => {
            let fault = format!("its port is not from {} to {}", ports.start(), ports.end());
            return Err(invalid_value(field, text, fault, remedy));
        }
    };

    let target = match target.parse().map_err(|fault| invalid_value(field, text, fault, remedy))? {
        Target::Unix(path) => Target::Unix(std::path::absolute(folder.join(path)).cannot("find the socket")?),
        target => target,
    };
    if matches!(&target, Target::Unix(path) if std::os::unix::net::SocketAddr::from_pathname(path).is_err()) {
        return Err(invalid_value(field, text, "its full path is too long for a socket", "Move the socket."));
    }
    Ok(Listener { port, target })
}

/// Reads the CA certificates in a PEM file.
pub fn authorities(path: &Path) -> Result<String> {
    let text = super::read_text("--ca-cert", path, MAX_AUTHORITIES_KIB)?;
    let remedy = "Give a file with a -----BEGIN CERTIFICATE----- line.";
    net::secrets::certificates_in(&text).map_err(|fault| {
        invalid_value("--ca-cert", &path.to_string_lossy(), format_args!("it {fault}"), remedy)
    })
}
