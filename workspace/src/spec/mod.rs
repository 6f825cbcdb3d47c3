//! What a workspace is made of. Each option is defined here once, for the library and the CLI.

mod command;
mod environment;
mod name;
mod resources;
pub mod units;

use std::ffi::OsString;
use std::path::PathBuf;

use self::environment::Variable;
pub use self::resources::{Profile, Resources, checked_disk_mib, host_memory_mib};
use crate::PullPolicy;

/// A workspace's image, size and settings. They are checked when it is run.
#[derive(Debug, Clone, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Spec {
    /// The image to boot
    #[cfg_attr(feature = "clap", arg(long))]
    pub(crate) image: Option<String>,

    /// When to ask the registry: missing, always or never [default: missing]
    #[cfg_attr(feature = "clap", arg(long, value_name = "WHEN"))]
    pub(crate) pull: Option<PullPolicy>,

    /// The workspace's name [default: a generated one]
    #[cfg_attr(feature = "clap", arg(long))]
    name: Option<String>,

    /// Run this line with /bin/sh instead of the image's command
    #[cfg_attr(feature = "clap", arg(long, value_name = "LINE", allow_hyphen_values = true))]
    exec: Option<OsString>,

    /// Replace the image's Entrypoint and Cmd; an empty one clears them
    #[cfg_attr(feature = "clap", arg(long, value_name = "PROGRAM"))]
    entrypoint: Option<OsString>,

    /// Set a variable; a name alone takes this shell's value
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "NAME[=VALUE]", value_parser = Variable::parser()))]
    env: Vec<Variable>,

    /// Read variables from a file, one NAME=VALUE on each line
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    env_file: Vec<PathBuf>,

    /// Run as this user, by name or number [default: the image's]
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "USER[:GROUP]"))]
    user: Option<String>,

    /// Run in this folder, which is created if it is missing [default: the image's]
    #[cfg_attr(feature = "clap", arg(short, long, value_name = "PATH"))]
    workdir: Option<String>,

    /// The guest's host name [default: the workspace's name]
    #[cfg_attr(feature = "clap", arg(long))]
    hostname: Option<String>,

    /// A preset size; see `microagent profiles` [default: small]
    #[cfg_attr(feature = "clap", arg(long))]
    profile: Option<Profile>,

    /// Memory, as 512 (MiB), 512M or 2g
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = units::parse_mib))]
    memory: Option<u32>,

    /// The number of vCPUs
    #[cfg_attr(feature = "clap", arg(long, value_name = "COUNT"))]
    cpus: Option<u32>,

    /// The size of the writable disk
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = units::parse_mib))]
    size_mib: Option<u32>,

    /// Boot this uncompressed kernel instead of the installed one
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub(crate) kernel: Option<PathBuf>,

    /// Write every device's register accesses and requests here, as JSON Lines
    #[cfg_attr(feature = "clap", arg(long, value_name = "FILE"))]
    pub(crate) trace_devices: Option<PathBuf>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $method:ident => $field:ident: $type:ty;)*) => {
        $($(#[$doc])* pub fn $method(self, value: $type) -> Self {
            Self { $field: Some(value.into()), ..self }
        })*
    };
}

impl Spec {
    /// A workspace of the default size, booted from `image`.
    pub fn new(image: impl Into<String>) -> Self {
        Self::default().image(image)
    }

    setters! {
        /// The image: `ubuntu`, `registry/repo:tag`, `oci:DIR[:TAG]`, `oci-archive:FILE` or
        /// `docker-archive:FILE`.
        image => image: impl Into<String>;
        /// When to ask the registry for the image.
        pull => pull: PullPolicy;
        /// Its name: up to 63 of `A-Za-z0-9._-`, a letter or digit first.
        name => name: impl Into<String>;
        /// Runs this line with `/bin/sh` instead of the image's command.
        shell_line => exec: impl Into<OsString>;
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
        self.env.push(Variable { name: name.into(), value: Some(value.into()) });
        self
    }

    /// Reads variables from a file in Docker's `--env-file` format.
    pub fn env_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.env_file.push(path.into());
        self
    }

    /// Whether an image has been named.
    pub fn has_image(&self) -> bool {
        self.image.is_some()
    }
}
