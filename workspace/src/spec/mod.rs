//! What a workspace is made of. Each option is defined here once, for the library and the CLI.

mod command;
mod file;
mod inherit;
mod limits;
mod plan;
mod security;
mod snapshot;
mod start;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub use self::file::name_in_file;
pub use self::inherit::Fork;
pub use self::plan::{Plan, PlanContext};
pub use self::snapshot::NewSnapshot;
pub use self::start::Start;
use crate::config::{
    Caller, Egress, Environment, Extras, Health, NetworkMode, Networking, PlacedFile, Profile, PullPolicy,
    Restart, Secret, SecurityOptions, Volume, VolumeKind, parse_pair, setters,
};

/// A workspace's image, size and settings. They are checked before anything is created.
#[derive(Debug, Clone, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Spec {
    /// The image to boot
    #[cfg_attr(feature = "clap", arg(long))]
    pub(crate) image: Option<String>,

    /// Go on from a snapshot, with its workspace's settings
    #[cfg_attr(feature = "clap", arg(long, value_name = "WORKSPACE:TAG"))]
    from_snapshot: Option<String>,

    /// Boot the kernel afresh, and restore no saved memory
    #[cfg_attr(feature = "clap", arg(long))]
    pub(crate) cold: bool,

    /// When to ask the registry: missing, always or never [default: missing]
    #[cfg_attr(feature = "clap", arg(long, value_name = "WHEN"))]
    pub(crate) pull: Option<PullPolicy>,

    /// The workspace's name [default: a generated one]
    #[cfg_attr(feature = "clap", arg(long))]
    name: Option<String>,

    /// Read a microagent.yaml. Flags win over it
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "FILE"))]
    file: Option<PathBuf>,

    /// Attach a label, for `list --filter` and `delete --filter`
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "KEY[=VALUE]", value_parser = parse_pair))]
    label: Vec<(String, String)>,

    /// Run this line once, before anything else
    #[cfg_attr(feature = "clap", arg(long, value_name = "LINE", allow_hyphen_values = true))]
    pub(crate) setup: Vec<OsString>,

    /// The line to run instead of the image's command; the guest ends with it
    #[cfg_attr(feature = "clap", arg(long, value_name = "LINE", allow_hyphen_values = true))]
    exec: Option<OsString>,

    /// The same, for a line that is meant to keep running
    #[cfg_attr(
        feature = "clap",
        arg(long, alias = "service-command", value_name = "LINE", allow_hyphen_values = true)
    )]
    service: Option<OsString>,

    /// Run the image's Entrypoint and Cmd at each start
    #[cfg_attr(feature = "clap", arg(long))]
    image_command: bool,

    /// The shell for --exec, --service, --setup and `connect` [default: /bin/sh]
    #[cfg_attr(feature = "clap", arg(long, value_name = "PROGRAM"))]
    shell: Option<String>,

    /// Replace the image's Entrypoint and Cmd; an empty one clears them
    #[cfg_attr(feature = "clap", arg(long, value_name = "PROGRAM"))]
    entrypoint: Option<OsString>,

    #[cfg_attr(feature = "clap", command(flatten))]
    environment: Environment,

    /// Run as this user, by name or number [default: the image's]
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "USER[:GROUP]"))]
    user: Option<String>,

    /// Run in this folder, which is created if it is missing [default: the image's]
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "PATH"))]
    workdir: Option<String>,

    /// The guest's host name [default: the workspace's name]
    #[cfg_attr(feature = "clap", arg(long))]
    hostname: Option<String>,

    /// When `supervise` starts it again: never, on-failure or always [default: never]
    #[cfg_attr(feature = "clap", arg(long, value_name = "WHEN"))]
    restart: Option<Restart>,

    /// Halt it this long after each start
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", value_parser = crate::config::parse_duration))]
    ttl: Option<Duration>,

    /// Mount a copy of a folder or a file, a tar (.tar .tar.gz .tgz .tar.zst) or a disk (.ext4 .img)
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "SRC:DST[:ro|rw]", value_parser = Volume::parse))]
    volume: Vec<Volume>,

    /// Copy folders without what matches this, as a line of a .gitignore
    #[cfg_attr(feature = "clap", arg(long, value_name = "PATTERN"))]
    exclude: Vec<String>,

    /// Copy what matches this too, even if git ignores it or it is a .env file
    #[cfg_attr(feature = "clap", arg(long, value_name = "PATTERN"))]
    include: Vec<String>,

    /// Mount an ext4 file, which takes the guest's writes unless it is ro
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME=PATH:DST[:ro|rw]", value_parser = |text: &str| Volume::parse_named(text, VolumeKind::Disk)))]
    disk: Vec<Volume>,

    /// Mount a copy of a tar's files
    #[cfg_attr(feature = "clap", arg(long, value_name = "NAME=PATH:DST[:ro|rw]", value_parser = |text: &str| Volume::parse_named(text, VolumeKind::Bundle)))]
    bundle: Vec<Volume>,

    /// Declare an output, for `artifacts get` and --artifacts-dir
    #[cfg_attr(feature = "clap", arg(long, alias = "output", value_name = "NAME=PATH", value_parser = parse_pair))]
    artifact: Vec<(String, String)>,

    #[cfg_attr(feature = "clap", command(flatten))]
    networking: Networking,

    #[cfg_attr(feature = "clap", command(flatten))]
    security_options: SecurityOptions,

    #[cfg_attr(feature = "clap", command(flatten))]
    extras: Extras,

    /// A preset size; see `microagent profiles` [default: small]
    #[cfg_attr(feature = "clap", arg(long))]
    profile: Option<Profile>,

    /// Memory, as 512 (MiB), 512M or 2g
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "SIZE", value_parser = crate::config::parse_mib))]
    memory: Option<u32>,

    /// The number of vCPUs; a fraction is rounded up
    #[cfg_attr(feature = "clap", arg(long, value_name = "COUNT", value_parser = crate::config::parse_cpus))]
    cpus: Option<u32>,

    /// The size of the writable disk, and the free space in each copy of a folder or a tar
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = crate::config::parse_mib))]
    size_mib: Option<u32>,

    /// Boot this uncompressed kernel instead of the installed one
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub(crate) kernel: Option<PathBuf>,

    /// Write every device's register accesses and requests here, as JSON Lines
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    trace_devices: Option<PathBuf>,

    #[cfg_attr(feature = "clap", command(flatten))]
    pub(crate) caller: Caller,

    #[cfg_attr(feature = "clap", arg(skip))]
    pub(crate) rootfs: Option<PathBuf>,
    /// The workspace that it is being forked from.
    #[cfg_attr(feature = "clap", arg(skip))]
    parent: Option<String>,
    #[cfg_attr(feature = "clap", arg(skip))]
    pub(crate) files: Vec<PlacedFile>,
    #[cfg_attr(feature = "clap", arg(skip))]
    health: Option<Health>,
    /// Whether `entrypoint` is a line for the shell, and not a program.
    #[cfg_attr(feature = "clap", arg(skip))]
    entrypoint_is_line: bool,
    #[cfg_attr(feature = "clap", arg(skip))]
    pub(crate) keep: Option<bool>,
    #[cfg_attr(feature = "clap", arg(skip))]
    pub(crate) sync: bool,
    #[cfg_attr(feature = "clap", arg(skip))]
    pub(crate) artifacts_dir: Option<PathBuf>,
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
        /// Runs this line in the shell, at each start or as a run's command. The guest ends with it.
        shell_line => exec: impl Into<OsString>;
        /// The same, for a line that is meant to keep running.
        service => service: impl Into<OsString>;
        /// The shell for lines and [`connect`](crate::Workspace::connect). The default is `/bin/sh`.
        shell => shell: impl Into<String>;
        /// When [`supervise`](crate::Workspace::supervise) starts it again.
        restart => restart: Restart;
        /// How [`supervise`](crate::Workspace::supervise) checks on it.
        health => health: Health;
        /// Halts it this long after each start.
        ttl => ttl: Duration;
        /// For a run: copies its declared outputs into this folder, however the command ends.
        artifacts_dir => artifacts_dir: impl Into<PathBuf>;
        /// Replaces the image's Entrypoint and Cmd.
        entrypoint => entrypoint: impl Into<OsString>;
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

    /// Sets a variable, over the image's and those from files.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.set(name.into(), value.into());
        self
    }

    /// Reads variables from a file in Docker's `--env-file` format.
    pub fn env_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.environment.env_file.push(path.into());
        self
    }

    /// Attaches a label.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.label.push((key.into(), value.into()));
        self
    }

    /// Runs this line in the shell once, when the workspace is created. If it fails, so does that.
    pub fn setup(mut self, line: impl Into<OsString>) -> Self {
        self.setup.push(line.into());
        self
    }

    /// Copies a file or folder in when the workspace is created, before any setup.
    pub fn copy(mut self, source: impl Into<PathBuf>, target: impl Into<String>) -> Self {
        self.files.push(PlacedFile { source: source.into(), target: target.into(), mode: None });
        self
    }

    /// Mounts a disk, a bundle or a copy of a folder.
    pub fn volume(mut self, volume: Volume) -> Self {
        self.volume.push(volume);
        self
    }

    /// Copies every folder without what matches this line of a `.gitignore`.
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.exclude.push(pattern.into());
        self
    }

    /// Copies what matches this line of a `.gitignore` in every folder, even if git ignores it or it is a `.env` file.
    pub fn include(mut self, pattern: impl Into<String>) -> Self {
        self.include.push(pattern.into());
        self
    }

    /// Declares that the file or folder at a guest path is an output.
    pub fn artifact(mut self, name: impl Into<String>, path: impl Into<String>) -> Self {
        self.artifact.push((name.into(), path.into()));
        self
    }

    /// Whether it has a network. By default it does.
    pub fn network(mut self, mode: NetworkMode) -> Self {
        self.networking.network = Some(mode);
        self
    }

    /// Where it may connect.
    pub fn egress(mut self, egress: Egress) -> Self {
        self.networking.egress = egress;
        self
    }

    /// Publishes a port, given as `[HOST:]HOSTPORT:GUESTPORT[/tcp|/udp]`. The default host is loopback.
    pub fn publish(mut self, port: impl Into<String>) -> Self {
        self.networking.publish.push(port.into());
        self
    }

    /// Asks the name server at `ADDR[:PORT]` instead of the host's resolver.
    pub fn dns(mut self, server: impl Into<String>) -> Self {
        self.networking.dns.push(server.into());
        self
    }

    /// Has the guest and its supervisor trust the authorities in a PEM file too.
    pub fn ca_cert(mut self, path: impl Into<PathBuf>) -> Self {
        self.networking.ca_cert.push(path.into());
        self
    }

    /// Leads the guest's connections to a vsock port of the host to `HOST:PORT` or `unix:PATH`.
    pub fn vsock(mut self, port: u32, target: &str) -> Self {
        self.networking.vsock.push(format!("{port}={target}"));
        self
    }

    /// The same, for a mediator. If that is `required`, the workspace does not start without it.
    pub fn mediation(mut self, port: u32, target: &str, required: bool) -> Self {
        (self.networking.mediation, self.networking.mediation_optional) =
            (Some(format!("{port}={target}")), !required);
        self
    }

    /// Lets it use a secret.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.networking.secrets.whole.push(secret);
        self
    }

    /// Runs the image's Entrypoint and Cmd at each start.
    pub fn image_command(self, run: bool) -> Self {
        Self { image_command: run, ..self }
    }

    /// For a run: whether to leave the workspace afterwards, with its disk and the command's result. By
    /// default it is left only if it has changed a folder, and that change is not on the host.
    pub fn keep(self, keep: bool) -> Self {
        Self { keep: Some(keep), ..self }
    }

    /// For a run: [syncs](crate::Workspace::sync) its folders when the command ends, whatever its status.
    pub fn sync(self, sync: bool) -> Self {
        Self { sync, ..self }
    }

    /// Boots the kernel afresh, instead of restoring a guest that was booted earlier. Only the disks
    /// of a snapshot are then used.
    pub fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }

    /// Adds a name to the guest's `/etc/hosts`. The address `host-gateway` is the host. Egress rules still apply.
    pub fn add_host(mut self, name: &str, address: &str) -> Self {
        self.extras.add_host.push(format!("{name}={address}"));
        self
    }

    /// Mounts a filesystem in the guest's memory, given as `PATH[:OPTIONS]`, such as `/cache:size=64m,exec`.
    pub fn tmpfs(mut self, mount: impl Into<String>) -> Self {
        self.extras.tmpfs.push(mount.into());
        self
    }

    /// The size of `/dev/shm` in bytes. The default is half the guest's memory.
    pub fn shm_size(mut self, bytes: u64) -> Self {
        self.extras.shm_size = Some(bytes.to_string());
        self
    }

    /// Says who is creating it.
    pub fn caller(self, caller: Caller) -> Self {
        Self { caller, ..self }
    }

    /// Whether it has been given a name.
    #[doc(hidden)]
    pub fn has_name(&self) -> bool {
        self.name.is_some()
    }

    /// Whether an image, a root filesystem, a snapshot or a spec file has been named.
    #[doc(hidden)]
    pub fn has_image(&self) -> bool {
        self.image.is_some() || self.rootfs.is_some() || self.file.is_some() || self.from_snapshot.is_some()
    }
}
