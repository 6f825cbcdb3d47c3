//! A workspace's published ports. Only its owner writes them, which is its supervisor while it is live.

use net::relay::Forward;
use serde::{Deserialize, Serialize};

use super::{Definition, WorkspaceDir};
use crate::config::check_forwards;
use crate::{Error, ErrorKind, Result};

const PORTS: &str = "ports.json";

/// This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// With the host's port that it last had, if it takes any.
    pub forward: Forward,
    /// Whether any free port of the host will do.
    pub takes_any: bool,
}

#[derive(Serialize, Deserialize)]
struct Ports {
    ports: Vec<Port>,
}

impl Port {
    pub fn new(forward: Forward) -> Self {
        Self { forward, takes_any: forward.host.port() == 0 }
    }

    /// As the caller gave it.
    pub fn requested(self) -> Forward {
        let mut forward = self.forward;
        if self.takes_any {
            forward.host.set_port(0);
        }
        forward
    }

    /// Fails if it cannot be published beside `others`.
    pub fn check_fits(self, others: &[Self]) -> Result<()> {
        let all: Vec<_> = others.iter().chain([&self]).map(|port| port.forward).collect();
        let remedy = "`microagent port list` shows its ports, and `microagent port rm` removes one.";
        check_forwards(&all).map_err(|error| Error::new(ErrorKind::Conflict, error, remedy))
    }
}

impl WorkspaceDir {
    /// The ports that it has now. They are those of its `definition` until they first change.
    pub fn ports(&self, definition: &Definition) -> Result<Vec<Port>> {
        let created_with = || definition.connectivity.forwards.iter().copied().map(Port::new).collect();
        Ok(self.read::<Ports>(PORTS)?.map_or_else(created_with, |stored| stored.ports))
    }

    /// The same, as callers gave them.
    pub fn requested_ports(&self, definition: &Definition) -> Result<Vec<Forward>> {
        Ok(self.ports(definition)?.into_iter().map(Port::requested).collect())
    }

    pub fn write_ports(&self, ports: Vec<Port>) -> Result<()> {
        self.write(PORTS, &Ports { ports })
    }
}
