//! Prepares a boot's network: reads its secrets, and checks that its mediator is listening.

use base::Progress;
use net::relay::Settings;
use net::secrets::{self, Interception};
use protocol::control::{self, Configuration};

use crate::config::{Connectivity, Listener, NetworkMode, SecretSource};
use crate::error::Cannot;
use crate::state::WorkspaceDir;
use crate::vm::{NetworkSetup, SecretValues};
use crate::{Error, ErrorKind, Result};

const NETWORK: control::Network =
    control::Network { address: net::GUEST, netmask: net::NETMASK, gateway: net::GATEWAY, mtu: net::MTU };

impl Listener {
    pub fn answers(&self) -> Result<()> {
        self.target.probe().map_err(|error| {
            let message = format!("the mediator at {} does not answer: {error}", self.target);
            Error::new(
                ErrorKind::Transient,
                message,
                "Start it, or create the workspace with --mediation-optional.",
            )
        })
    }
}

impl Connectivity {
    /// Returns the supervisor's network settings, and puts the guest's in `guest`. `known` secrets are not read again.
    pub fn set_up(
        &self,
        folder: &WorkspaceDir,
        guest: &mut Configuration,
        known: &SecretValues,
        progress: &dyn Progress,
    ) -> Result<NetworkSetup> {
        match self.mediator.as_ref().map_or(Ok(()), Listener::answers) {
            Err(error) if self.mediator_is_optional => progress.notice(&error.to_string()),
            answered => answered?,
        }

        let mut intercepted = Vec::new();
        let mut values = Vec::new();
        for secret in &self.secrets {
            let value = match known.iter().find(|(name, _)| *name == secret.name) {
                Some((_, value)) => value.clone(),
                None => secret.read_for_use()?,
            };
            match secret.placeholder.clone() {
                Some(placeholder) => intercepted.push(secrets::Secret {
                    placeholder,
                    value: String::from_utf8_lossy(&value).into(),
                    hosts: secret.hosts.clone(),
                }),
                None => guest.secrets.push((secret.name.clone(), value.clone())),
            }
            values.push((secret.name.clone(), value));
        }

        let hosts: Vec<_> = intercepted.iter().flat_map(|secret| secret.hosts.clone()).collect();
        let authority = if hosts.is_empty() { None } else { Some(folder.authority(&hosts)?) };
        let added = match self.mode {
            NetworkMode::User => folder.rules(&self.rules)?.authorities,
            _ => String::new(),
        };
        if !added.is_empty() {
            std::fs::write(folder.added_authorities_mark(), "").cannot("record the guest's authorities")?;
        }
        let own = authority.as_ref().map_or("", |own| &own.certificate);
        guest.authorities = [&self.authorities, &added, own].concat();
        guest.network = (self.mode == NetworkMode::User).then_some(NETWORK);

        let interception = authority.map(|authority| Interception {
            secrets: intercepted,
            authority,
            roots: self.authorities.clone(),
        });
        Ok(NetworkSetup {
            gateway: guest.network.map(|_| Settings { dns: self.dns.clone(), interception }),
            rules: self.rules.clone(),
            ports: Vec::new(),
            listeners: self.vsock_ports().cloned().collect(),
            secrets: values,
            withheld: Vec::new(),
        })
    }

    /// The variables that hold secrets, which no process that we start may inherit.
    pub fn source_variables(&self) -> Vec<String> {
        let variable = |source: &SecretSource| {
            if let SecretSource::Env(name) = source { Some(name.clone()) } else { None }
        };
        self.secrets.iter().filter_map(|secret| variable(&secret.source)).collect()
    }
}
