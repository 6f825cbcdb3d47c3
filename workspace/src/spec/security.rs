//! What a spec's security profile adds to it, and what the profile forbids.

use std::path::Path;

use super::Spec;
use crate::config::{
    NetworkMode, PROJECT, Safeguards, Security, Variable, Volume, VolumeKind, current_folder, current_project,
};
use crate::{Error, ErrorKind, Result};

/// What `permissive` takes from the caller's environment. None is a credential or names a path on the host.
const PASSED_ON: [&str; 10] = [
    "CI",
    "COLORTERM",
    "GIT_AUTHOR_EMAIL",
    "GIT_AUTHOR_NAME",
    "GIT_COMMITTER_EMAIL",
    "GIT_COMMITTER_NAME",
    "LANG",
    "LC_ALL",
    "NO_COLOR",
    "TZ",
];

impl Spec {
    /// Applies a security profile. With none, nothing comes from the host, and root in the guest keeps its powers.
    pub fn security(mut self, profile: Security) -> Self {
        self.security_options.security = Some(profile);
        self
    }

    /// Lets commands write only to `/tmp`, `/dev/shm` and the volumes. Setup lines can still write anywhere.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.security_options.read_only = read_only;
        self
    }

    /// Takes a capability, such as `NET_RAW`, or `ALL`, from commands.
    pub fn cap_drop(mut self, name: impl Into<String>) -> Self {
        self.security_options.cap_drop.push(name.into());
        self
    }

    /// Leaves commands a capability that would be taken.
    pub fn cap_add(mut self, name: impl Into<String>) -> Self {
        self.security_options.cap_add.push(name.into());
        self
    }

    /// Keeps setuid programs and file capabilities from raising a command's powers.
    pub fn no_new_privileges(mut self, no_new_privileges: bool) -> Self {
        self.security_options.no_new_privileges = no_new_privileges;
        self
    }

    /// This spec with what its profile implies.
    pub(crate) fn with_profile(mut self) -> Result<Self> {
        match self.security_options.security {
            Some(Security::Restrictive) => self.networking.network = Some(NetworkMode::Isolated),
            Some(Security::Permissive) => {
                self.environment.declared.splice(..0, PASSED_ON.map(|name| Variable::parse(name.as_ref())));
                self.add_current_folder()?;
            }
            _ => {}
        }
        Ok(self)
    }

    fn add_current_folder(&mut self) -> Result<()> {
        let here = current_folder()?;
        let stands_in = |volume: &&Volume| {
            Path::new(&volume.mountpoint) == Path::new(PROJECT)
                || volume.source.canonicalize().is_ok_and(|source| source == here)
        };
        if let Some(given) = self.volume.iter().find(stands_in) {
            self.workdir.get_or_insert(given.mountpoint.clone());
            return Ok(());
        }
        self.volume.push(Volume::new(VolumeKind::Folder, current_project()?, PROJECT.into()));
        self.workdir.get_or_insert(PROJECT.into());
        Ok(())
    }
}

impl Safeguards {
    pub(crate) fn check_spec(&self, spec: &Spec) -> Result<()> {
        // Whoever can reach the daemon has all its privileges.
        if spec.docker && (self.capabilities.is_some() || self.read_only) {
            return Err(Error::new(
                ErrorKind::PolicyDenied,
                "--docker needs every capability in the guest, and a root that can be written",
                "Leave out --docker, or else --security, --cap-drop and --read-only.",
            ));
        }

        let is_writable_disk = |volume: &Volume| volume.kind == VolumeKind::Disk && !volume.read_only;
        let has_folder =
            spec.volume.iter().any(Volume::is_folder) || spec.copy.iter().any(|file| file.source.is_dir());
        self.check([
            ("--cap-add", !spec.security_options.cap_add.is_empty()),
            ("a network", spec.networking.needs_network()),
            (
                "--vsock or --mediation",
                !spec.networking.vsock.is_empty() || spec.networking.mediation.is_some(),
            ),
            ("a folder of the host", has_folder || spec.build.is_some()),
            ("a disk that it can write to", spec.volume.iter().any(is_writable_disk)),
        ])
    }
}
