//! `microagent.yaml`. Every option of a [`Spec`] is a key, and whatever a caller sets directly wins over the file.

mod network;
mod options;
mod sections;
mod yaml;

use std::ffi::OsString;
use std::path::Path;

use self::options::read_option;
use self::sections::{named_volume, output, resources, setup_step, variables};
use self::yaml::{Document, Section};
use super::Spec;
use super::fields::Fields;
use super::plan::PlanContext;
use crate::config::{Environment, Overlay, SecurityOptions, Volume, VolumeKind};
use crate::state::State;
use crate::{Error, ErrorKind, Result};

/// Other keys for some options.
const ALIASES: [(&str, &str); 4] =
    [("labels", "label"), ("volumes", "volume"), ("files", "copy"), ("setupFiles", "setup_file")];

impl Spec {
    /// This spec over its file, if it has one. `words` are a run's command.
    pub(crate) fn with_file(
        mut self,
        words: &[OsString],
        is_run: bool,
        context: PlanContext<'_>,
    ) -> Result<Self> {
        let Some(path) = self.file.take() else { return Ok(self) };
        let mut file = read(&path, context)?;
        if is_run {
            file.leave_name_and_ports(context);
        }
        self.remove_overridden(&mut file, words);
        self.check_not_weakened_by(&file, context)?;
        Ok(self.over(file))
    }

    /// Refuses a file that would get around this spec's security flags, or reach a secret that it was not given.
    fn check_not_weakened_by(&self, file: &Self, context: PlanContext<'_>) -> Result<()> {
        let refuse = |key: &str, reason: &str, flag: &str| {
            let remedy = format!("Remove it from the file. If you trust it, give it as {flag}.");
            Err(Error::new(
                ErrorKind::PolicyDenied,
                format!("a spec file cannot set `{key}` {reason}"),
                remedy,
            ))
        };
        // The guest's kernel is what enforces these.
        if file.kernel.is_some()
            && self.kernel.is_none()
            && self.security_options != SecurityOptions::default()
        {
            return refuse("kernel", "when security flags are given", "--kernel");
        }
        // Whoever has the key of an authority can pose as a secret's host.
        let secrets = &self.networking.secrets;
        let gives_secrets = !secrets.secret.is_empty() || !secrets.whole.is_empty();
        if gives_secrets && !file.networking.ca_cert.is_empty() {
            return refuse("caCert", "when --secret is given", "--ca-cert");
        }
        if let Some((name, _)) = file.from_snapshot.as_ref().and_then(|text| text.trim().split_once(':')) {
            let parent = context.policy.find(context.state, name.trim())?.definition()?;
            if !parent.connectivity.secrets.is_empty() {
                return refuse("fromSnapshot", "to a workspace that has secrets", "--from-snapshot");
            }
        }
        Ok(())
    }

    /// A run leaves the file's name to the workspace that has it, and its ports too while that is live.
    fn leave_name_and_ports(&mut self, context: PlanContext<'_>) {
        let Some(namesake) = self.name.as_ref().and_then(|name| context.state.locate(name).ok()) else {
            return;
        };
        self.name = None;
        if namesake.state().is_ok_and(State::is_live) && !self.networking.publish.is_empty() {
            self.networking.publish.clear();
            let name = namesake.name();
            context
                .progress
                .notice(&format!("{name} has the file's ports, so this run does not publish them"));
        }
    }

    /// Takes out of `file` whatever this spec replaces with an option of another name, or with an item of a list.
    fn remove_overridden(&self, file: &mut Self, words: &[OsString]) {
        if self.profile.is_some() {
            (file.memory, file.cpus, file.size_mib) = (None, None, None);
        }
        if !self.commands_given(words).is_empty() || self.entrypoint.is_some() {
            (file.exec, file.service, file.image_command) = (None, None, false);
        }
        if !self.commands_given(&[]).is_empty() || self.entrypoint.is_some() {
            (file.entrypoint, file.entrypoint_is_line) = (None, false);
        }
        if self.has_base() {
            (file.image, file.build, file.rootfs) = (None, None, None);
        }
        // A file may be a stranger's, so it cannot give back what the caller has taken away.
        let SecurityOptions { security, read_only, cap_drop, .. } = &self.security_options;
        if security.is_some() || *read_only || !cap_drop.is_empty() {
            file.security_options.cap_add.clear();
        }

        let replaces = |ours: &Volume, theirs: &Volume| {
            ours.mountpoint == theirs.mountpoint || ours.name.is_some() && ours.name == theirs.name
        };
        file.volume.retain(|theirs| !self.volume.iter().any(|ours| replaces(ours, theirs)));
        file.artifact.retain(|(theirs, _)| self.artifact.iter().all(|(ours, _)| ours != theirs));
        self.networking.remove_overridden(&mut file.networking);
    }
}

/// The name that a `microagent.yaml` gives its workspace.
pub fn name_in_file(path: &Path, context: PlanContext<'_>) -> Result<Option<String>> {
    Ok(read(path, context)?.name)
}

fn read(path: &Path, context: PlanContext<'_>) -> Result<Spec> {
    let document = Document::read(path, context.policy)?;
    let mut top = document.root().section()?;
    let mut spec = read_sections(&mut top)?;
    // Volumes are numbered in order, and these come last.
    let disks_and_bundles = std::mem::take(&mut spec.volume);

    // A spec file cannot name another.
    let mut fields = Fields::of::<Spec>();
    fields.0.retain(|field| field.name != "file");
    let keys = fields.0.iter().map(|field| (&*field.name, &*field.name)).chain(ALIASES);
    for (key, name) in keys {
        if top.has_taken(key) {
            continue;
        }
        let Some(node) = top.take(key) else { continue };
        let option = read_option(&node, fields.get(name)?, &fields, context.policy)?;
        let is_size_given_twice =
            option.sizes().iter().zip(spec.sizes()).any(|(one, other)| one.and(other).is_some());
        if is_size_given_twice {
            return Err(node.blame(Error::invalid("it is given under `resources` too", "Remove one.")));
        }
        if option.service.is_some() && spec.entrypoint.is_some() {
            return Err(node.blame(Error::invalid("there is an entrypoint too", "Give one or the other.")));
        }
        spec = option.over(spec);
    }
    let whole = top.finish()?;
    spec.volume.extend(disks_and_bundles);

    // They run before any line that the caller gives.
    spec.read_setup_files()?;
    let declared = spec.environment.read(context.progress)?;
    spec.environment = Environment { declared, ..Environment::default() };
    spec.networking.secrets.declare_in(&whole.beside(""));
    Ok(spec)
}

fn read_sections(top: &mut Section<'_>) -> Result<Spec> {
    let entrypoint = top.read("entrypoint", |field| field.text())?;
    let disks = top.read_all("disks", |field| named_volume(field, VolumeKind::Disk))?;
    let bundles = top.read_all("bundles", |field| named_volume(field, VolumeKind::Bundle))?;
    Ok(Spec {
        entrypoint_is_line: entrypoint.as_ref().is_some_and(|text| text.trim().contains(char::is_whitespace)),
        entrypoint: entrypoint.map(|text| text.trim().into()),
        setup: top.read_all("setup", setup_step)?,
        environment: Environment {
            env: top.read("env", variables)?.unwrap_or_default(),
            ..Environment::default()
        },
        volume: [disks, bundles].concat(),
        artifact: top.read_all("outputs", output)?,
        networking: network::read(top)?,
        ..top.read("resources", resources)?.unwrap_or_default()
    })
}
