//! A spec that has been checked. Making one creates nothing and fetches nothing.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use base::text::random_id;
use base::{Digest, Progress};
use rootfs::{ImageRef, RunConfig};

use super::volumes::checked_volumes;
use super::{BuildPlan, Spec};
use crate::config::{
    Connectivity, PlacedFile, Resources, Restart, Safeguards, SecretSource, Signal, StoredVolume, Text,
    Variables, Volume, check_count, check_ext4, check_sizes, checked_name, guest_path, read_text,
    regular_file, repeated, resize, signal_number,
};
use crate::error::Cannot;
use crate::policy::Policy;
use crate::state::{Base, Definition, StateDir, WorkloadStreams};
use crate::vm::check_device;
use crate::{Error, Result};

const MAX_SCRIPTS: usize = 256;
const MAX_DEVICES: usize = 16;
const MAX_LABELS: usize = 256;
const MAX_LABEL_LEN: usize = 4096;

/// A script is passed to the shell as one argument, and Linux limits those to 128 KiB.
const MAX_SCRIPT_KIB: u64 = 127;

/// What a plan depends on besides its spec.
#[derive(Clone, Copy)]
pub struct PlanContext<'a> {
    pub state: &'a StateDir,
    pub policy: &'a Policy,
    pub progress: &'a dyn Progress,
}

/// What a plan is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PlanKind {
    Run,
    Workspace,
    Fork,
    Benchmark,
    Builder,
}

impl PlanKind {
    /// How a generated name starts.
    fn name_prefix(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Workspace => "workspace",
            Self::Fork => "fork",
            Self::Benchmark => "perf",
            Self::Builder => "build",
        }
    }
}

pub struct Plan {
    /// With its file's settings merged in.
    pub spec: Spec,
    pub name: String,
    /// Absent if the spec has a root filesystem or a snapshot instead.
    pub image: Option<ImageRef>,
    /// What makes `image`, before the workspace is drafted.
    pub build: Option<Box<BuildPlan>>,
    /// The workspace and the tag that it goes on from.
    pub snapshot: Option<(String, String)>,
    pub resources: Resources,
    pub volumes: Vec<StoredVolume>,
    pub artifacts: BTreeMap<String, String>,
    pub connectivity: Connectivity,
    /// The words and the streams of a detached run, which become the workspace's own command.
    pub detached: Option<(Vec<OsString>, WorkloadStreams)>,
    pub(crate) variables: Variables,
    safeguards: Safeguards,
    stop_signal: Option<i32>,
}

impl Plan {
    /// `words` are a run's command.
    pub fn new(context: PlanContext<'_>, spec: &Spec, words: &[OsString], kind: PlanKind) -> Result<Self> {
        let is_run = kind == PlanKind::Run;
        let mut spec = spec.clone();
        spec.gather_volumes();
        // This refuses `--from-snapshot` beside `--file`. It is asked again below, since the file may name a snapshot.
        spec.parent_snapshot(is_run)?;
        spec = spec.with_file(words, is_run, context)?;
        let snapshot = spec.parent_snapshot(is_run)?;
        if let Some(limits) = context.policy.limits() {
            spec = spec.within(limits, snapshot.is_some(), context.progress)?;
        }

        spec.volume.iter_mut().try_for_each(Volume::infer)?;
        let safeguards = spec.security_options.checked()?;
        safeguards.check_spec(&spec)?;
        spec = spec.with_profile()?;
        let mut build = BuildPlan::for_workspace(context, &spec)?.map(Box::new);
        let image = match &build {
            Some(build) => Some(ImageRef::Named(build.names[0].clone())),
            None => image(&mut spec, snapshot.is_some())?,
        };
        if let [one, other, ..] = spec.commands_given(words)[..] {
            return Err(both(one, other));
        }
        spec.check_values()?;
        if let Some(name) = repeated(spec.artifact.iter().map(|(name, _)| name)) {
            return Err(Error::invalid(format!("two outputs are named {name}"), "Change one of them."));
        }

        for path in [&mut spec.kernel, &mut spec.trace_devices].into_iter().flatten() {
            *path = std::path::absolute(&path).cannot(format_args!("find {}", path.display()))?;
        }
        spec.read_setup_files()?;

        let mut connectivity = spec.networking.checked()?;
        let variables = spec.environment.resolve(context.progress)?;
        if let Some(limits) = context.policy.limits() {
            limits.network.check_rules(&connectivity.rules)?;
            limits.network.cap(&mut connectivity.rules);
            limits.check_connectivity(&connectivity)?;
        }
        safeguards.check_variables(&variables)?;
        check_not_secret(&variables.values, &connectivity)?;
        check_no_secret_is_placed(&spec, &connectivity)?;
        if let Some(build) = &mut build {
            build.withhold_secrets(&connectivity)?;
        }

        let volumes = checked_volumes(&spec)?;
        spec.extras.for_init(&volumes)?;
        Ok(Self {
            name: spec.name.clone().unwrap_or_else(|| format!("{}-{:.12}", kind.name_prefix(), random_id())),
            image,
            build,
            snapshot,
            resources: resize(spec.profile.unwrap_or_default().resources(), spec.sizes())?,
            volumes,
            artifacts: spec.artifact.iter().cloned().collect(),
            connectivity,
            detached: None,
            variables,
            safeguards,
            stop_signal: spec.stop_signal.as_deref().map(stop_signal).transpose()?,
            spec,
        })
    }

    /// Whether a guest must boot for the workspace to be made.
    pub fn needs_provisioning(&self) -> bool {
        !(self.spec.setup.is_empty() && self.spec.copy.is_empty())
    }

    /// Whether a run's workspace may outlast it, and so must be made as any other is.
    pub fn may_keep(&self, definition: &Definition) -> bool {
        let has_folder = definition.writable_folders().next().is_some();
        self.spec.keep.unwrap_or(has_folder) || self.spec.sync
    }

    /// A run's command is its caller's, so `is_run` leaves the workspace none of its own.
    pub fn define(
        &self,
        base: Base,
        base_sha256: Digest,
        image: &RunConfig,
        is_run: bool,
    ) -> Result<Definition> {
        let spec = &self.spec;
        let from_image =
            image.env.iter().filter_map(|entry| entry.split_once('=')).filter(|(name, _)| !name.is_empty());
        let from_image = from_image.map(|(name, value)| (name.into(), value.into()));
        let mut definition = Definition {
            labels: BTreeMap::new(),
            creator: spec.caller.clone(),
            base,
            base_sha256,
            kernel: spec.kernel.clone(),
            profile: spec.profile.unwrap_or_default(),
            resources: self.resources,
            hostname: None,
            shell: spec.shell_or_default().into(),
            shell_was_given: false,
            env: from_image
                .chain(self.connectivity.variables().map(|(name, value)| (name.into(), value.into())))
                .collect(),
            user: image.user.clone(),
            workdir: absolute_in_guest(&image.working_dir),
            // As in Docker, an image's signal that means nothing is SIGTERM.
            stop_signal: signal_number(&image.stop_signal).unwrap_or(Signal::Terminate as i32),
            workload: match &self.detached {
                Some((words, _)) => Some(spec.argv(image, words, spec.shell_or_default())?),
                None if is_run => None,
                None => spec.workload(image)?,
            },
            workload_streams: self.detached.as_ref().map(|(_, streams)| *streams).unwrap_or_default(),
            removes_itself: false,
            idle_suspend: None,
            restart: Restart::default(),
            health: None,
            ttl: None,
            volumes: self.volumes.clone(),
            artifacts: BTreeMap::new(),
            devices: spec.device.clone(),
            trace_devices: None,
            connectivity: self.connectivity.clone(),
            safeguards: self.safeguards.clone(),
            extras: spec.extras.clone(),
            dockerd: spec.docker.then(|| vec!["dockerd".into()]),
        };
        self.apply_options(&mut definition);
        Ok(definition)
    }

    /// Lays the spec's options over a definition that comes from an image, or from a snapshot's workspace.
    pub(super) fn apply_options(&self, definition: &mut Definition) {
        let spec = &self.spec;
        // These three are never inherited.
        definition.removes_itself = self.detached.is_some() && spec.keep == Some(false);
        definition.hostname = spec.hostname.clone();
        definition.trace_devices = spec.trace_devices.clone();

        definition.labels.extend(spec.label.iter().cloned());
        definition.artifacts.extend(self.artifacts.clone());
        definition.env.extend(self.variables.values.iter().map(|(name, value)| (name.into(), value.into())));

        if let Some(shell) = &spec.shell {
            (definition.shell, definition.shell_was_given) = (shell.clone(), true);
        }
        if let Some(user) = &spec.user {
            definition.user = user.clone();
        }
        if let Some(workdir) = &spec.workdir {
            definition.workdir = absolute_in_guest(workdir);
        }
        if let Some(restart) = spec.restart {
            definition.restart = restart;
        }
        if let Some(health) = &spec.health {
            definition.health = Some(health.0.clone());
        }
        if let Some(signal) = self.stop_signal {
            definition.stop_signal = signal;
        }
        if let Some(ttl) = spec.ttl {
            definition.ttl = Some(ttl.0);
        }
        if let Some(time) = spec.idle_suspend {
            definition.idle_suspend = Some(time.0);
        }
    }
}

impl Spec {
    /// Moves the text of its setup files to the end of its setup lines.
    pub(super) fn read_setup_files(&mut self) -> Result<()> {
        check_count("setup files", self.setup_file.len(), MAX_SCRIPTS)?;
        for path in std::mem::take(&mut self.setup_file) {
            self.setup.push(read_script(&path)?);
        }
        Ok(())
    }

    /// Its memory, vCPUs and disk.
    pub(crate) fn sizes(&self) -> [Option<u32>; 3] {
        [self.memory.map(|size| size.0), self.cpus.map(|count| count.0), self.size_mib.map(|size| size.0)]
    }

    /// Checks each option alone, so that a spec file can name the line of a fault. This opens the files that it
    /// names, so the operator's limits come first.
    pub(crate) fn check_values(&self) -> Result<()> {
        for (flag, name) in [("--name", &self.name), ("--hostname", &self.hostname)] {
            if let Some(name) = name {
                checked_name(flag, name)?;
            }
        }
        if let Some(path) = &self.workdir {
            guest_path("--workdir", path)?;
        }
        if let Some(health) = &self.health {
            health.0.check()?;
        }
        if let Some(path) = &self.kernel {
            let file = File::open(regular_file("the kernel", path)?).cannot("open the kernel")?;
            vmm::check_kernel(&file)?;
        }
        for (name, path) in &self.artifact {
            checked_name("--artifact", name)?;
            guest_path("--artifact", path)?;
        }

        if let Some(signal) = &self.stop_signal {
            stop_signal(signal)?;
        }

        check_sizes(self.sizes())?;
        check_labels(&self.label)?;
        self.copy.iter().try_for_each(PlacedFile::check)?;
        check_count("devices", self.device.len(), MAX_DEVICES)?;
        self.device.iter().try_for_each(check_device)?;
        self.caller.check()?;
        self.networking.check_values()
    }
}

pub fn check_labels(labels: &[(String, String)]) -> Result<()> {
    let is_bad = |(key, value): &(String, String)| {
        key.is_empty() || key.contains('=') || key.len() + value.len() > MAX_LABEL_LEN
    };
    if labels.len() > MAX_LABELS || labels.iter().any(is_bad) {
        let remedy =
            format!("Give up to {MAX_LABELS} labels as KEY=VALUE, each of up to {MAX_LABEL_LEN} bytes.");
        return Err(Error::invalid("a --label has no key or is too long, or there are too many", remedy));
    }
    Ok(())
}

fn stop_signal(text: &str) -> Result<i32> {
    let message = format!("--stop-signal \"{text:.50}\" is not a signal");
    signal_number(text).ok_or_else(|| Error::invalid(message, "Give a name such as SIGINT, or its number."))
}

fn absolute_in_guest(path: &str) -> String {
    format!("/{}", path.trim_start_matches('/'))
}

/// A root filesystem is made absolute.
fn image(spec: &mut Spec, has_snapshot: bool) -> Result<Option<ImageRef>> {
    match (&spec.image, &mut spec.rootfs) {
        (Some(image), None) => Ok(Some(image.parse()?)),
        (None, Some(path)) => {
            *path = check_ext4("--rootfs", path)?;
            Ok(None)
        }
        (Some(_), Some(_)) => Err(both("--image", "--rootfs")),
        (None, None) if has_snapshot => Ok(None),
        (None, None) => {
            Err(Error::invalid("no image was given", "Give --image, or a microagent.yaml that has `image`."))
        }
    }
}

pub fn read_script(path: &Path) -> Result<Text> {
    read_text("the script", path, MAX_SCRIPT_KIB).map(Text::from)
}

pub fn check_not_secret(variables: &[(OsString, OsString)], connectivity: &Connectivity) -> Result<()> {
    let is_secret = |name: &OsString| {
        connectivity.secrets.iter().any(|secret| {
            *name == *secret.name
                || matches!(&secret.source, SecretSource::Env(variable) if *name == **variable)
        })
    };
    variables.iter().find(|(name, _)| is_secret(name)).map_or(Ok(()), |(name, _)| {
        let message = format!("{} is both a secret and a variable, and variables are stored", name.display());
        Err(Error::invalid(message, "Take it out of --env, --env-file and `env`."))
    })
}

fn check_no_secret_is_placed(spec: &Spec, connectivity: &Connectivity) -> Result<()> {
    let folders: Vec<_> = spec
        .copy
        .iter()
        .filter_map(|file| file.source.canonicalize().ok())
        .filter(|path| path.is_dir())
        .collect();
    let is_placed = |source: &PathBuf| folders.iter().any(|folder| source.starts_with(folder));
    connectivity.source_files().filter_map(|source| source.canonicalize().ok()).find(is_placed).map_or(
        Ok(()),
        |source| {
            let message = format!(
                "{} holds a secret, and is in a folder that --copy or `files` would copy",
                source.display()
            );
            Err(Error::invalid(
                message,
                "Give that folder with --volume or under `volumes`, which leaves the file out.",
            ))
        },
    )
}

pub fn both(one: &str, other: &str) -> Error {
    Error::invalid(format!("both {one} and {other} were given"), "Give one or the other.")
}
