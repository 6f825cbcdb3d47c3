//! What an operator lets callers use, when those are as little trusted as guests.
//!
//! [`Bounds`] is what the operator typed, and [`OperatorLimits`] is that once it has been checked. Whatever is about to
//! touch something that a caller has named asks the [`Policy`] first.

mod bounds;
mod network;
mod ownership;
mod paths;
mod secrets;
mod security;

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use protocol::tree::Rules;

use self::network::NetworkLimits;
use crate::config::{AttachedDevice, Connectivity, Security, VolumeKind, current_project};
use crate::state::{Base, Definition, StateDir};
use crate::sync::is_reserved_for_git;
use crate::{Error, ErrorKind, Result};

pub use self::bounds::Bounds;
pub use self::paths::{Access, Paths};
pub use self::secrets::Grant;

pub struct OperatorLimits {
    pub paths: Paths,
    pub secrets: Vec<Grant>,
    pub network: Arc<NetworkLimits>,
    pub security: Option<Security>,
    max_workspaces: Option<u64>,
}

/// The error for something that the limits deny. `flag` is what the operator could add to allow it.
pub fn denied(what: impl Display, flag: impl Display) -> Error {
    let remedy = format!("Do without it, or ask the server's operator for {flag}.");
    Error::new(ErrorKind::PolicyDenied, format!("this server does not allow {what}"), remedy)
}

/// The limits on a host's callers. By default the caller is trusted, and every check passes.
#[derive(Clone, Default)]
pub struct Policy(Option<Arc<OperatorLimits>>);

impl Policy {
    pub fn bounded(bounds: &Bounds, state: &StateDir) -> Result<Self> {
        let secrets = Grant::all(&bounds.allow_secret, &bounds.secret_host, &bounds.secret_deliver)?;
        let project = match bounds.security {
            Some(Security::Permissive) => Some(current_project()?),
            _ => None,
        };
        let private = secrets.iter().filter_map(|grant| grant.source.file()).chain([state.path()]);
        let limits = OperatorLimits {
            paths: Paths::new(bounds.allow_path.iter().chain(&project), private)?,
            secrets,
            network: Arc::new(NetworkLimits::new(bounds)?),
            security: bounds.security,
            max_workspaces: bounds.max_workspaces,
        };
        Ok(Self(Some(Arc::new(limits))))
    }

    /// Absent for a caller who is trusted.
    pub fn limits(&self) -> Option<&OperatorLimits> {
        self.0.as_deref()
    }

    pub fn check_trusted(&self, what: &str) -> Result<()> {
        if self.0.is_none() {
            return Ok(());
        }
        let remedy = "The server's operator can do it with the microagent command.";
        Err(Error::new(ErrorKind::PolicyDenied, format!("this server does not allow {what}"), remedy))
    }

    pub fn check_path(&self, path: &Path, access: Access) -> Result<()> {
        match &self.0 {
            Some(limits) => limits.paths.check(path, access),
            None => Ok(()),
        }
    }

    /// Makes a copy out of a guest leave git's own folders alone, since git runs what their settings say.
    pub fn restrict_copy_rules(&self, rules: Rules) -> Rules {
        if self.0.is_some() { rules.skipping_names(is_reserved_for_git) } else { rules }
    }

    /// Makes a definition that was taken from another workspace keep to the limits.
    pub fn restrict_definition(&self, mut definition: Definition) -> Result<Definition> {
        if let Some(limits) = &self.0 {
            limits.network.cap(&mut definition.connectivity.rules);
            limits.check_definition(&definition)?;
        }
        Ok(definition)
    }
}

impl OperatorLimits {
    pub fn check_connectivity(&self, connectivity: &Connectivity) -> Result<()> {
        secrets::check(&self.secrets, connectivity)?;
        self.network.check(connectivity, &self.paths)
    }

    /// Checks a stored definition, since servers with different limits can share a state directory.
    fn check_definition(&self, definition: &Definition) -> Result<()> {
        if let Base::File(path) = &definition.base {
            self.paths.check(path, Access::Read)?;
        }
        if let Some(path) = &definition.kernel {
            self.paths.check(path, Access::Read)?;
        }
        if let Some(path) = &definition.trace_devices {
            self.paths.check(path, Access::Write)?;
        }
        for volume in definition.volumes.iter().filter(|volume| !volume.is_detached) {
            self.check_volume(&volume.source, volume.kind, volume.read_only)?;
        }

        self.check_devices(&definition.devices)?;
        definition.safeguards.check_at_least(self.security)?;
        self.check_connectivity(&definition.connectivity)
    }

    /// A device's options can name anything on the host, and only its model knows what they mean.
    pub fn check_devices(&self, devices: &[AttachedDevice]) -> Result<()> {
        if devices.is_empty() { Ok(()) } else { Err(denied("attaching a device", "--trust-callers")) }
    }

    pub fn check_volume(&self, source: &Path, kind: VolumeKind, read_only: bool) -> Result<()> {
        let access = match kind {
            VolumeKind::Folder => Access::Copy,
            VolumeKind::Disk if !read_only => Access::Write,
            _ => Access::Read,
        };
        self.paths.check(source, access)
    }
}

impl Display for OperatorLimits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |items: Vec<String>| if items.is_empty() { "none".into() } else { items.join(", ") };
        write!(f, "Host paths that you may name: {}.", list(self.paths.describe()))?;
        let secrets = self.secrets.iter().map(ToString::to_string).collect();
        write!(f, " Secrets that you may name: {}.", list(secrets))?;
        write!(f, " Private addresses that you may allow: {}.", list(self.network.describe()))?;

        if let Some(profile) = self.security {
            write!(f, " Security is {profile} or tighter.")?;
        }
        if let Some(count) = self.max_workspaces {
            write!(f, " You may have {count} workspaces.")?;
        }
        Ok(())
    }
}
