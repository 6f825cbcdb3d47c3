//! The settings of a workspace that goes on from another's snapshot: its parent's, under its own.

use std::ffi::OsString;

use clap::Args;
use net::rules::Rules;
use schemars::JsonSchema;
use serde::Deserialize;

use super::plan::check_not_secret;
use super::{Plan, Spec};
use crate::config::{
    Caller, Egress, Environment, Networking, Pairs, Secret, Secrets, Text, check_connectivity, checked_name,
    deserialize_pairs, parse_pair,
};
use crate::state::Definition;
use crate::{Error, Result};

/// What the children of a [fork](crate::Workspace::fork) do not inherit. The default is nothing.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Fork {
    /// Attach a label, besides the parent's
    #[arg(short, long, value_name = "KEY[=VALUE]", value_parser = parse_pair)]
    #[serde(deserialize_with = "deserialize_pairs")]
    #[schemars(with = "Pairs")]
    pub(crate) label: Vec<(String, String)>,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) environment: Environment,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) egress: Egress,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) secrets: Secrets,

    /// Save the parent's memory even though secrets were delivered into that
    #[arg(long)]
    pub(crate) include_secrets: bool,
}

impl Fork {
    /// Attaches a label, besides the parent's.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.label.push((key.into(), value.into()));
        self
    }

    /// Sets a variable for the commands that are started from now on.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.set(name.into(), value.into());
        self
    }

    /// Replaces all the parent's rules.
    pub fn egress(self, egress: Egress) -> Self {
        Self { egress, ..self }
    }

    /// Lets them use a secret. With any, they have none of the parent's.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secrets.whole.push(secret);
        self
    }

    /// Saves the parent's memory even though secrets were delivered into it.
    pub fn include_secrets(self, include_secrets: bool) -> Self {
        Self { include_secrets, ..self }
    }

    pub(crate) fn includes_secrets(&self) -> bool {
        self.include_secrets
    }

    pub(crate) fn spec(&self, parent: &str, name: String, caller: &Caller) -> Spec {
        let Self { label, environment, egress, secrets, include_secrets: _ } = self.clone();
        let (mut networking, parent) = (Networking::default(), Some(parent.into()));
        (networking.egress, networking.secrets) = (egress, secrets);
        Spec { label, environment, networking, parent, ..Spec::default() }.name(name).caller(caller.clone())
    }
}

impl Spec {
    /// The workspace and the tag that it goes on from. A fork's snapshot has no tag.
    pub(crate) fn parent_snapshot(&self, is_run: bool) -> Result<Option<(String, String)>> {
        let Some(text) = &self.from_snapshot else {
            return Ok(self.parent.clone().map(|name| (name, String::new())));
        };
        let (name, tag) = text.trim().split_once(':').ok_or_else(|| {
            Error::invalid(format!("--from-snapshot \"{text:.200}\" has no tag"), "Give WORKSPACE:TAG.")
        })?;
        let fixed = [
            ("an image", self.has_base() || self.pull.is_some() || self.image_command),
            ("a spec file", self.file.is_some()),
            ("setup", !(self.setup.is_empty() && self.setup_file.is_empty() && self.copy.is_empty())),
            (
                "a command for each start",
                !is_run && (self.entrypoint.is_some() || !self.commands_given(&[]).is_empty()),
            ),
            ("volumes", !self.volume.is_empty()),
            ("a network mode", self.networking.mode().is_some()),
            ("a size", self.profile.is_some() || self.sizes() != [None; 3]),
            ("security settings", self.security_options != Default::default()),
            ("--add-host, --tmpfs or --shm-size", self.extras != Default::default()),
            ("--docker", self.docker),
            ("a kernel", self.kernel.is_some()),
            ("a device", !self.device.is_empty()),
        ];
        if let Some((what, _)) = fixed.into_iter().find(|(_, is_given)| *is_given) {
            return Err(Error::invalid(
                format!("--from-snapshot cannot be given with {what}"),
                "Leave that out. It comes from the snapshot.",
            ));
        }
        Ok(Some((checked_name("the snapshot's workspace", name)?, checked_name("the tag", tag)?)))
    }
}

impl Plan {
    /// `rules` are those in force for `parent`. A run has no command of its own, and takes over none.
    pub fn inherit(&self, parent: Definition, rules: Rules, is_run: bool) -> Result<Definition> {
        let (spec, own, mut child) = (&self.spec, self.connectivity.clone(), parent);
        child.safeguards.check_spec(spec)?;
        child.safeguards.check_variables(&self.variables)?;
        let inherited = &mut child.connectivity;
        let trusts_anew = !(own.secrets.is_empty() && own.authorities.is_empty());
        if !own.secrets.is_empty() {
            let old = std::mem::replace(&mut inherited.secrets, own.secrets);
            child.env.retain(|(name, _)| !matches!(name, Text::Plain(name) if old.iter().any(|secret| secret.name == *name)));
        }
        inherited.rules = if spec.networking.egress == Egress::default() {
            rules
        } else {
            Rules { authorities: rules.authorities, ..own.rules }
        };
        inherited.forwards = own.forwards;
        inherited.authorities += &own.authorities;
        if !own.dns.is_empty() {
            inherited.dns = own.dns;
        }
        inherited.listeners.retain(|theirs| own.listeners.iter().all(|ours| ours.port != theirs.port));
        inherited.listeners.extend(own.listeners);
        if own.mediator.is_some() {
            (inherited.mediator, inherited.mediator_is_optional) = (own.mediator, own.mediator_is_optional);
        }
        check_connectivity(inherited)?;
        check_not_secret(&self.variables.values, inherited)?;
        child.env.extend(
            inherited.variables().filter(|_| trusts_anew).map(|(name, value)| (name.into(), value.into())),
        );
        child.creator = spec.caller.clone().inheriting_from(&child.creator);
        if is_run {
            child.workload = None;
        }
        self.apply_options(&mut child);
        Ok(child)
    }
}
