//! Holds a spec to an operator's limits, before anything that it names is opened.

use base::Progress;
use rootfs::ImageRef;

use super::Spec;
use super::snapshot::NewSnapshot;
use super::start::Start;
use crate::config::{Environment, Exec, MAX_SECRETS, Secret, Secrets, check_count};
use crate::policy::{Access, Grant, OperatorLimits, Policy, denied};
use crate::sync::{PushOptions, SyncOptions};
use crate::{Error, ErrorKind, Result};

impl Environment {
    /// Its files are read now and never again, since a caller may be able to change them.
    pub(crate) fn keep_within(&mut self, limits: &OperatorLimits, progress: &dyn Progress) -> Result<()> {
        self.env_file.iter().try_for_each(|path| limits.paths.check(path, Access::Read))?;
        let variables = self.resolve(progress)?;
        if variables.inherits {
            let message = "this server does not allow a variable that takes its value from the host";
            return Err(Error::new(ErrorKind::PolicyDenied, message, "Give it as NAME=VALUE."));
        }
        *self = Self::default();
        variables.values.into_iter().for_each(|(name, value)| self.set(name, value));
        Ok(())
    }
}

impl Exec {
    /// This command, held to the operator's limits if there are any.
    pub(crate) fn within(&self, policy: &Policy, progress: &dyn Progress) -> Result<Self> {
        let mut exec = self.clone();
        // The rest concern only the guest. A new field does not compile until it is classified here.
        #[rustfmt::skip]
        let Self {
            environment,
            argv: _, cwd: _, user: _, timeout: _, stdout_limit: _, stderr_limit: _, stdin: _, terminal: _, attachment: _,
        } = &mut exec;
        if let Some(limits) = policy.limits() {
            environment.keep_within(limits, progress)?;
        }
        Ok(exec)
    }
}

// These take nothing from the host that a spec does not, but for the paths of a sync or a push, which are inside folders that
// were checked. Every field is named, so a new one does not compile until someone has decided about it here.
#[rustfmt::skip]
const _: () = {
    let _ = |Start {
        profile: _, memory: _, cpus: _, size_mib: _, ttl: _, from_snapshot: _, cold: _, force: _, no_command: _,
        idle_suspend: _,
    }| {};
    let _ = |NewSnapshot { tag: _, include_secrets: _ }| {};
    let _ = |SyncOptions { paths: _, dry_run: _, expect: _, allow_branch_change: _, commits: _, winner: _ }| {};
    let _ = |PushOptions { paths: _, dry_run: _, allow_branch_change: _, winner: _ }| {};
};

impl Spec {
    pub(crate) fn check_paths(&mut self, limits: &OperatorLimits) -> Result<()> {
        let image = self.image.as_ref().map(|image| image.parse::<ImageRef>()).transpose()?;
        if let Some(path) = image.as_ref().and_then(ImageRef::path) {
            limits.paths.check(path, Access::Read)?;
        }
        self.host_paths().into_iter().try_for_each(|(path, access)| limits.paths.check(path, access))
    }

    /// This spec with what the operator supplies. One that `has_parent` takes its security from that.
    pub(crate) fn within(
        mut self,
        limits: &OperatorLimits,
        has_parent: bool,
        progress: &dyn Progress,
    ) -> Result<Self> {
        if !has_parent {
            self.security_options.security = self.security_options.security.or(limits.security);
            self.security_options.checked()?.check_at_least(limits.security)?;
        }
        limits.check_devices(&self.device)?;
        self.environment.keep_within(limits, progress)?;
        self.networking.secrets.borrow_from(&limits.secrets)?;

        self.check_paths(limits)?;
        for volume in &mut self.volume {
            volume.infer()?;
            limits.check_volume(&volume.source, volume.kind, volume.read_only)?;
        }
        Ok(self)
    }
}

impl Secrets {
    /// Gives each secret that is only a name the operator's source for it, and hosts if it has no use yet.
    pub(crate) fn borrow_from(&mut self, grants: &[Grant]) -> Result<()> {
        check_count("secrets", self.secret.len(), MAX_SECRETS)?;
        self.is_bounded = true;
        for text in self.secret.extract_if(.., |text| !text.contains('=')) {
            let name = text.trim();
            let grant = grants.iter().find(|grant| grant.name.as_deref() == Some(name));
            let grant = grant.ok_or_else(|| denied("a secret of that name", "--allow-secret"))?;
            let mut uses = self.secret_host.iter().chain(&self.secret_deliver);
            let has_use = uses.any(|text| text.split('=').next().map(str::trim) == Some(name));
            let hosts = grant.hosts.iter().filter(|_| !has_use).map(ToString::to_string);
            self.whole.push(hosts.fold(Secret::new(name, &grant.typed), Secret::host));
        }
        Ok(())
    }
}
