//! What a workspace is made of. Each option is defined here once, for the library, the CLI, spec files and the servers.

mod build;
mod builder;
mod command;
pub mod fields;
mod file;
mod inherit;
mod limits;
mod plan;
mod security;
mod snapshot;
mod start;
mod volumes;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{
    AttachedDevice, Build, BuildOption, Caller, Cpus, Egress, Environment, Extras, Health, HealthOption, Mib,
    NamedVolume, Networking, Pairs, PlacedFile, Profile, PullPolicy, Restart, Secrets, SecurityOptions, Text,
    Time, Volume, deserialize_pairs, overlay, parse_pair, setters,
};
use crate::policy::Access;

pub use self::build::BuildPlan;
pub use self::file::name_in_file;
pub use self::inherit::Fork;
pub use self::plan::{Plan, PlanContext, PlanKind, both, check_labels};
pub use self::snapshot::NewSnapshot;
pub use self::start::Start;

/// A workspace's image, size and settings. They are checked before anything is created.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Spec {
    /// The image to boot
    #[arg(long)]
    pub(crate) image: Option<String>,

    /// Build the image from the Dockerfile in this folder, or from {context: DIR, dockerfile: FILE, args: {NAME: VALUE}}
    #[arg(long, value_name = "CONTEXT")]
    pub(crate) build: Option<BuildOption>,

    /// For create: boot this ext4 file of the host instead of an image
    #[arg(long, value_name = "FILE")]
    pub(crate) rootfs: Option<PathBuf>,

    /// Restore the snapshot WORKSPACE:TAG, with that workspace's settings
    #[arg(long, value_name = "WORKSPACE:TAG")]
    pub(crate) from_snapshot: Option<String>,

    /// Boot the kernel afresh, and restore no saved memory
    #[arg(long)]
    pub(crate) cold: bool,

    /// When to ask the registry: missing, always or never [default: missing]
    #[arg(long, value_name = "WHEN")]
    pub(crate) pull: Option<PullPolicy>,

    /// The workspace's name [default: a generated one]
    #[arg(long)]
    pub(crate) name: Option<String>,

    /// Read a microagent.yaml. Flags win over it
    #[arg(short, long, value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,

    /// Attach a label, for `list --filter` and `delete --filter`
    #[arg(short, long, value_name = "KEY[=VALUE]", value_parser = parse_pair)]
    #[serde(deserialize_with = "deserialize_pairs")]
    #[schemars(with = "Pairs")]
    pub(crate) label: Vec<(String, String)>,

    /// Copy a file or a folder's contents in once, as SRC:/DST or {src: SRC, dst: /DST, mode: 644}
    #[arg(long, value_name = "SRC:DST")]
    pub(crate) copy: Vec<PlacedFile>,

    /// A shell line to run once, when the workspace is created
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    pub(crate) setup: Vec<Text>,

    /// A script of the host to run once, after the setup lines
    #[arg(long, value_name = "FILE")]
    pub(crate) setup_file: Vec<PathBuf>,

    /// A shell line to run instead of the image's command; the guest ends with it
    #[arg(long, value_name = "LINE", allow_hyphen_values = true)]
    pub(crate) exec: Option<Text>,

    /// A shell line that runs as the workspace's long-lived service
    #[arg(long, alias = "service-command", value_name = "LINE", allow_hyphen_values = true)]
    pub(crate) service: Option<Text>,

    /// Run the image's Entrypoint and Cmd at each start
    #[arg(long)]
    pub(crate) image_command: bool,

    /// Start Docker's daemon at each boot, and wait until it answers; the image must have it, as local/docker does
    #[arg(long)]
    pub(crate) docker: bool,

    /// The shell for --exec, --service, --setup and `connect` [default: /bin/sh]
    #[arg(long, value_name = "PROGRAM")]
    pub(crate) shell: Option<String>,

    /// Replace the image's Entrypoint and Cmd; an empty one clears them
    #[arg(long, value_name = "PROGRAM")]
    pub(crate) entrypoint: Option<Text>,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) environment: Environment,

    /// Run as this user, by name or number [default: the image's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub(crate) user: Option<String>,

    /// Run in this folder, which is created if it is missing [default: the image's]
    #[arg(short, long, value_name = "PATH")]
    pub(crate) workdir: Option<String>,

    /// The guest's host name [default: the workspace's name]
    #[arg(long)]
    pub(crate) hostname: Option<String>,

    /// When `supervise` starts it again: never, on-failure or always [default: never]
    #[arg(long, value_name = "WHEN")]
    pub(crate) restart: Option<Restart>,

    /// How `supervise` checks it: a shell line, or parts such as {httpGet: /healthz, port: 8080}
    #[arg(long, value_name = "CHECK")]
    pub(crate) health: Option<HealthOption>,

    /// Halt it this long after each start, as 30 (seconds) or 5m
    #[arg(long, value_name = "TIME")]
    pub(crate) ttl: Option<Time>,

    /// Suspend it after this long with no command, connection or CPU use; the next use wakes it
    #[arg(long, value_name = "TIME")]
    pub(crate) idle_suspend: Option<Time>,

    /// The signal that asks processes to end at a halt, as SIGINT or 2 [default: the image's, or SIGTERM]
    #[arg(long, value_name = "SIGNAL")]
    pub(crate) stop_signal: Option<String>,

    /// Mount SRC:/DST[:ro], where SRC is a folder, file or tar to copy, or a disk (.ext4 .img) to attach
    #[arg(short, long, value_name = "SRC:DST[:ro|rw]")]
    pub(crate) volume: Vec<Volume>,

    /// Copy folders without what matches this, as a line of a .gitignore
    #[arg(long, value_name = "PATTERN")]
    pub(crate) exclude: Vec<String>,

    /// Copy what matches this too, even if git ignores it or it is a .env file
    #[arg(long, value_name = "PATTERN")]
    pub(crate) include: Vec<String>,

    /// Mount an ext4 file as NAME=PATH:/DST[:ro], which takes the guest's writes unless it is ro
    #[arg(long, value_name = "NAME=PATH:DST[:ro|rw]")]
    pub(crate) disk: Vec<NamedVolume>,

    /// Mount a copy of a tar's files, as NAME=PATH:/DST[:ro]
    #[arg(long, value_name = "NAME=PATH:DST[:ro|rw]")]
    pub(crate) bundle: Vec<NamedVolume>,

    /// Declare an output, for `artifacts get` and --artifacts-dir
    #[arg(long, alias = "output", value_name = "NAME=PATH", value_parser = parse_pair)]
    #[serde(deserialize_with = "deserialize_pairs")]
    #[schemars(with = "Pairs")]
    pub(crate) artifact: Vec<(String, String)>,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) networking: Networking,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) security_options: SecurityOptions,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) extras: Extras,

    /// A preset size; see `microagent profiles` [default: small]
    #[arg(long)]
    pub(crate) profile: Option<Profile>,

    /// Memory, as 512 (MiB), 512M or 2g
    #[arg(short, long, value_name = "SIZE")]
    pub(crate) memory: Option<Mib>,

    /// The number of vCPUs; a fraction is rounded up
    #[arg(long, value_name = "COUNT")]
    pub(crate) cpus: Option<Cpus>,

    /// The size of the writable disk, and the free space in each copy of a folder or a tar
    #[arg(long, value_name = "SIZE")]
    pub(crate) size_mib: Option<Mib>,

    /// Boot this uncompressed kernel instead of the installed one
    #[arg(long, value_name = "FILE")]
    pub(crate) kernel: Option<PathBuf>,

    /// Attach a device model that this program has registered
    #[arg(long, value_name = "NAME[:KEY=VALUE,...]")]
    pub(crate) device: Vec<AttachedDevice>,

    /// Write every device's register accesses and requests here, as JSON Lines
    #[arg(long, value_name = "FILE")]
    pub(crate) trace_devices: Option<PathBuf>,

    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) caller: Caller,

    /// The workspace that it is being forked from.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) parent: Option<String>,
    /// Whether `entrypoint` is a line for the shell, and not a program.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) entrypoint_is_line: bool,
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) keep: Option<bool>,
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) sync: bool,
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) artifacts_dir: Option<PathBuf>,
}

overlay!(Spec {
    image,
    build,
    rootfs,
    from_snapshot,
    cold,
    pull,
    name,
    file,
    label,
    copy,
    setup,
    setup_file,
    exec,
    service,
    image_command,
    docker,
    shell,
    entrypoint,
    environment,
    user,
    workdir,
    hostname,
    restart,
    health,
    ttl,
    idle_suspend,
    stop_signal,
    volume,
    exclude,
    include,
    disk,
    bundle,
    artifact,
    networking,
    security_options,
    extras,
    profile,
    memory,
    cpus,
    size_mib,
    kernel,
    device,
    trace_devices,
    caller,
    parent,
    entrypoint_is_line,
    keep,
    sync,
    artifacts_dir,
});

impl Spec {
    /// The host's paths that it names, and what is done at each. The operator's limits check these, and in a spec
    /// file they start at the file. Every field is named here, so a new one does not compile until it is classified.
    pub(crate) fn host_paths(&mut self) -> Vec<(&mut PathBuf, Access)> {
        #[rustfmt::skip]
        let Self {
            // Paths of the host.
            file, build, rootfs, kernel, copy, setup_file, volume, disk, bundle, trace_devices, artifacts_dir,
            environment: Environment { env_file, env: _, declared: _ },
            networking: Networking {
                ca_cert,
                // The limits check these once they are parsed, in `check_connectivity`.
                network: _, no_network: _, publish: _, dns: _, vsock: _, mediation: _, mediation_optional: _,
                egress: Egress { allow: _, deny: _, locked: _, only: _ },
                secrets: Secrets {
                    secret: _, secret_host: _, secret_prefix: _, secret_deliver: _, whole: _, declared: _, is_bounded: _,
                },
            },
            // `Spec::within` checks these, and the variables. A parent and a sync are checked when they are used.
            image: _, from_snapshot: _, parent: _, sync: _, device: _,
            security_options: SecurityOptions { security: _, read_only: _, cap_drop: _, cap_add: _, no_new_privileges: _ },
            // These take nothing from the host but the capacity that admission counts.
            cold: _, pull: _, name: _, label: _, setup: _, exec: _, service: _, image_command: _, shell: _,
            entrypoint: _, entrypoint_is_line: _, user: _, workdir: _, hostname: _, restart: _, health: _, ttl: _,
            exclude: _, include: _, artifact: _, profile: _, memory: _, cpus: _, size_mib: _, keep: _,
            stop_signal: _, docker: _, idle_suspend: _,
            extras: Extras { add_host: _, tmpfs: _, shm_size: _ },
            caller: Caller { id: _, role: _, purpose: _, correlation_id: _, reason: _ },
        } = self;

        let copied = copy.iter_mut().map(|file| &mut file.source);
        let read = [file, rootfs, kernel]
            .into_iter()
            .flatten()
            .chain(setup_file)
            .chain(env_file)
            .chain(ca_cert)
            .chain(copied);
        let written = [trace_devices, artifacts_dir].into_iter().flatten();
        let mounted = volume.iter_mut().chain(disk.iter_mut().chain(bundle).map(|named| &mut named.0));

        let mut paths: Vec<_> = read.map(|path| (path, Access::Read)).collect();
        paths.extend(written.map(|path| (path, Access::Write)));
        paths.extend(mounted.map(|volume| (&mut volume.source, Access::Copy)));
        paths.extend(build.iter_mut().flat_map(|build| build.0.host_paths()));
        paths
    }
}

impl Spec {
    /// A workspace of the default size, booted from `image`.
    pub fn new(image: impl Into<String>) -> Self {
        Self::default().image(image)
    }

    /// A workspace that goes on from a snapshot. It has the settings of that snapshot's workspace, but
    /// none of its published ports. Its image, size, volumes and network mode cannot be changed.
    pub fn from_snapshot(workspace: &str, tag: &str) -> Self {
        Self { from_snapshot: Some(format!("{workspace}:{tag}")), ..Self::default() }
    }

    setters! {
        /// The image: `ubuntu`, `registry/repo:tag`, `oci:DIR[:TAG]`, `oci-archive:FILE` or
        /// `docker-archive:FILE`.
        image => image: impl Into<String>;
        /// When to ask the registry for the image.
        pull => pull: PullPolicy;
        /// Its name: up to 63 of `A-Za-z0-9._-`, a letter or digit first.
        name => name: impl Into<String>;
        /// Reads a `microagent.yaml`. Whatever else is set here wins over it.
        file => file: impl Into<PathBuf>;
        /// Boots this ext4 file instead of an image. It is never written to, and must stay as it is.
        rootfs => rootfs: impl Into<PathBuf>;
        /// The shell for lines and [`connect`](crate::Workspace::connect). The default is `/bin/sh`.
        shell => shell: impl Into<String>;
        /// When [`supervise`](crate::Workspace::supervise) starts it again.
        restart => restart: Restart;
        /// How [`supervise`](crate::Workspace::supervise) checks on it.
        health => health: Health;
        /// Halts it this long after each start.
        ttl => ttl: Duration;
        /// [Suspends](crate::Workspace::suspend) it after this long with no command, connection or CPU use.
        idle_suspend => idle_suspend: Duration;
        /// For a run: copies its declared outputs into this folder, however the command ends.
        artifacts_dir => artifacts_dir: impl Into<PathBuf>;
        /// Runs commands as `USER[:GROUP]`, by name or number.
        user => user: impl Into<String>;
        /// Runs commands in this folder, which is created if it is missing.
        workdir => workdir: impl Into<String>;
        /// The guest's host name.
        hostname => hostname: impl Into<String>;
        /// A preset size, which the other sizes override.
        profile => profile: Profile;
        /// The guest's memory.
        memory_mib => memory: u32;
        /// The number of vCPUs.
        cpus => cpus: u32;
        /// The size of the writable disk.
        disk_mib => size_mib: u32;
        /// Boots this uncompressed kernel instead of the installed one.
        kernel => kernel: impl Into<PathBuf>;
        /// Writes every device's register accesses and requests here, as JSON Lines.
        trace_devices => trace_devices: impl Into<PathBuf>;
    }

    /// Builds the image first. Unless `build` has network settings of its own, `RUN` gets the workspace's.
    pub fn build(self, build: Build) -> Self {
        Self { build: Some(BuildOption(build)), ..self }
    }

    /// Attaches a [registered](crate::register_device) device model, with these options.
    pub fn device<'a>(mut self, model: &str, options: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let options = options.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        self.device.push(AttachedDevice { model: model.to_lowercase(), options });
        self
    }

    /// Whether it has been given a name.
    #[doc(hidden)]
    pub fn has_name(&self) -> bool {
        self.name.is_some()
    }

    /// Whether an image, a build, a root filesystem, a snapshot or a spec file has been named.
    #[doc(hidden)]
    pub fn has_image(&self) -> bool {
        self.has_base() || self.file.is_some() || self.from_snapshot.is_some()
    }

    fn has_base(&self) -> bool {
        self.image.is_some() || self.build.is_some() || self.rootfs.is_some()
    }
}
