//! The addresses that callers may use: for their guests, their published ports and their pulls.

use std::net::IpAddr;

use net::relay::{Forward, Target, is_own};
use net::rules::{Claim, Destination, Name, Reserved, Rules, Verdict};

use super::bounds::Bounds;
use super::denied;
use super::paths::Paths;
use crate::Result;
use crate::config::{Connectivity, egress_rule};

pub struct NetworkLimits {
    /// What may be reached besides the public internet.
    ceiling: Rules,
    publish: Rules,
    logins: Vec<String>,
}

impl NetworkLimits {
    pub fn new(bounds: &Bounds) -> Result<Self> {
        let rules = |flag, texts: &[String]| {
            let allow = texts.iter().map(|text| egress_rule(flag, text)).collect::<Result<_>>()?;
            Ok::<_, crate::Error>(Rules { allow, ..Rules::default() })
        };
        Ok(Self {
            ceiling: rules("--egress-allow", &bounds.egress_allow)?,
            publish: Rules { locked: true, ..rules("--allow-publish", &bounds.allow_publish)? },
            logins: bounds.allow_login.clone(),
        })
    }

    /// Sets the operator's rules as a workspace's ceiling, since a name's address is known only when it is used.
    pub fn cap(&self, rules: &mut Rules) {
        rules.ceiling = Some(self.ceiling.clone().into());
    }

    /// Refuses a rule now if the ceiling would only overrule it later.
    pub fn check_rules(&self, rules: &Rules) -> Result<()> {
        let overruled = rules.allow.iter().find(|rule| self.ceiling.would_overrule(rule, is_own));
        overruled.map_or(Ok(()), |rule| Err(denied_private(rule)))
    }

    pub fn check(&self, connectivity: &Connectivity, paths: &Paths) -> Result<()> {
        let requested = match &connectivity.rules.ceiling {
            Some(ceiling) => &ceiling.allow,
            None => &connectivity.rules.allow,
        };
        if let Some(rule) = requested.iter().find(|rule| !self.ceiling.allow.contains(rule)) {
            return Err(denied_private(rule));
        }

        connectivity.forwards.iter().try_for_each(|forward| self.check_published(forward))?;

        if let Some(server) =
            connectivity.dns.iter().find(|at| !self.allows_address(None, at.ip(), at.port()))
        {
            return Err(denied_private(server));
        }

        connectivity.vsock_ports().try_for_each(|listener| match &listener.target {
            Target::Unix(path) => paths.check_socket(path),
            Target::Tcp(host, port) if self.allows_unresolved(host, *port) => Ok(()),
            target => Err(denied_private(target)),
        })
    }

    pub fn check_published(&self, &Forward { host, .. }: &Forward) -> Result<()> {
        let to = Destination {
            address: Some(host.ip()),
            port: host.port(),
            reserved: None,
            names: vec![],
            is_unchecked: false,
        };
        if allows(&self.publish, &to) {
            return Ok(());
        }
        let needed = if host.port() == 0 { host.ip().to_string() } else { host.to_string() };
        Err(denied(format_args!("publishing {host}"), format_args!("--allow-publish {needed}")))
    }

    fn allows_address(&self, name: Option<Name>, address: IpAddr, port: u16) -> bool {
        let reserved = Reserved::of(address, is_own);
        let names = name.into_iter().collect();
        allows(
            &self.ceiling,
            &Destination { address: Some(address), port, reserved, names, is_unchecked: false },
        )
    }

    /// A name that something else resolves could lead anywhere, so the operator must have allowed that exact name.
    fn allows_unresolved(&self, host: &str, port: u16) -> bool {
        match (host.parse(), host.parse::<Name>()) {
            (Ok(address), _) => self.allows_address(None, address, port),
            (_, Ok(name)) if self.ceiling.name_exactly(&name) => {
                let to = Destination {
                    address: None,
                    port,
                    reserved: None,
                    names: vec![name],
                    is_unchecked: true,
                };
                allows(&Rules { locked: true, ..self.ceiling.clone() }, &to)
            }
            _ => false,
        }
    }

    pub fn describe(&self) -> Vec<String> {
        self.ceiling.allow.iter().map(ToString::to_string).collect()
    }
}

fn allows(rules: &Rules, to: &Destination) -> bool {
    let claim = to.names.first().cloned().map_or(Claim::Nameless, Claim::Name);
    matches!(rules.judge(to, &claim), Verdict::Allow { .. })
}

fn denied_private(place: impl std::fmt::Display) -> crate::Error {
    denied(format_args!("reaching {place}"), format_args!("--egress-allow {place}"))
}

impl rootfs::Guard for NetworkLimits {
    fn allows_login(&self, registry: &str) -> bool {
        self.logins.iter().any(|allowed| allowed.trim().eq_ignore_ascii_case(registry))
    }

    fn allows_unchecked(&self, host: &str, port: u16) -> bool {
        let names = host.parse().into_iter().collect();
        allows(&self.ceiling, &Destination { address: None, port, reserved: None, names, is_unchecked: true })
    }

    fn denial_reason(&self, host: &str, address: Option<IpAddr>, port: u16) -> Option<String> {
        let name = host.parse::<Name>().ok();
        let Some(address) = address else {
            let is_open = name.is_some_and(|name| !name.is_local()) || self.allows_unresolved(host, port);
            return (!is_open).then(|| "its name is a local one".into());
        };
        let range = Reserved::of(address, is_own).filter(|_| !self.allows_address(name, address, port))?;
        Some(format!("{} addresses are denied", range.what))
    }
}
