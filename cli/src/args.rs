//! What can be typed.

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use microagent::{Backend, Error, Host, HostBuilder, Result, Setup};

use crate::commands::{images, kernel, perf, run};
use crate::progress::Bars;
use crate::render::Format;

/// Runs commands in Linux microVMs booted from OCI images
#[derive(Parser)]
#[command(name = "microagent", version)]
pub struct Cli {
    #[command(flatten)]
    pub globals: Globals,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Get this host ready: build the kernel and a starter image, and boot them
    Setup(Setup),
    /// Check that this host can run workspaces
    Doctor,
    /// Run a command in a new microVM
    Run(Box<run::RunArgs>),
    /// Manage images
    #[command(subcommand, alias = "image")]
    Images(images::Verb),
    /// Make filesystems from images
    #[command(subcommand)]
    Rootfs(images::RootfsVerb),
    /// Remove the files that nothing refers to
    Gc,
    /// Manage the guest kernel
    #[command(subcommand)]
    Kernel(kernel::Verb),
    /// Measure this host
    #[command(subcommand)]
    Perf(perf::Verb),
    /// List the preset sizes
    Profiles,
    /// Print the version
    Version,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,

    /// The format, given before the verb [default: text on a terminal, else json]
    #[arg(long, value_enum, ignore_case = true, env = "MICROAGENT_OUTPUT", value_name = "FORMAT")]
    output: Option<Format>,

    /// Where to keep state [default: $MICROAGENT_STATE_DIR, or ~/.microagent]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// auto, kvm, hvf or emulated [default: $MICROAGENT_BACKEND, or auto]
    #[arg(long, global = true)]
    backend: Option<Backend>,

    /// Allow plain HTTP to this registry
    #[arg(
        long,
        global = true,
        value_name = "HOST[:PORT]",
        env = "MICROAGENT_INSECURE_REGISTRIES",
        value_delimiter = ','
    )]
    insecure_registry: Vec<String>,

    /// Trust this certificate authority for registries
    #[arg(long, global = true, value_name = "PEM_FILE", env = "MICROAGENT_REGISTRY_CA")]
    registry_ca: Vec<PathBuf>,

    /// Use no colour, as $NO_COLOR also asks
    #[arg(long, global = true)]
    no_color: bool,
}

impl Globals {
    /// A verb that `passes_through` a guest's output keeps it raw unless JSON is asked for.
    pub fn format(&self, passes_through: bool) -> Format {
        let by_default =
            if passes_through || std::io::stdout().is_terminal() { Format::Text } else { Format::Json };
        if self.json { Format::Json } else { self.output.unwrap_or(by_default) }
    }

    pub fn host(&self) -> Result<Host> {
        if self.no_color {
            console::set_colors_enabled(false);
            console::set_colors_enabled_stderr(false);
        }
        let ourselves =
            std::env::current_exe().map_err(|error| Error::io("cannot find this program", &error))?;
        let mut host = Host::builder().supervisor(ourselves).progress(Bars::default());
        if let Some(path) = &self.state_dir {
            host = host.state_dir(path);
        }
        if let Some(backend) = self.backend {
            host = host.backend(backend);
        }
        let host = self.insecure_registry.iter().fold(host, HostBuilder::insecure_registry);
        self.registry_ca.iter().fold(host, HostBuilder::registry_ca).build()
    }
}
