//! The top-level parser and the global flags.

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::{Args, Parser};
use microagent::{Backend, Host, HostBuilder, Result};

use crate::progress::Bars;
use crate::render::Format;
use crate::verbs::Verb;

/// Runs workspaces in Linux microVMs booted from OCI images
#[derive(Parser)]
#[command(name = "microagent", version)]
pub struct Cli {
    #[command(flatten)]
    pub globals: Globals,
    #[command(subcommand)]
    pub verb: Verb,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Mode {
    /// For people
    Ux,
    /// For programs: always JSON, and no progress
    Ax,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,

    /// The output format, given before the verb [default: text on a terminal, else json]
    #[arg(long, value_enum, ignore_case = true, env = "MICROAGENT_OUTPUT", value_name = "FORMAT")]
    output: Option<Format>,

    /// Who the output is for
    #[arg(long, global = true, value_enum, ignore_case = true, env = "MICROAGENT_MODE")]
    mode: Option<Mode>,

    /// The microagent program that supervises VMs [default: $MICROAGENT_SUPERVISOR, or this one]
    #[arg(long, global = true, value_name = "PATH")]
    supervisor: Option<PathBuf>,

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

    /// Pull from this mirror before Docker Hub, or before REGISTRY
    #[arg(
        long,
        global = true,
        value_name = "[REGISTRY=]URL",
        env = "MICROAGENT_REGISTRY_MIRRORS",
        value_delimiter = ','
    )]
    registry_mirror: Vec<String>,

    /// Log each step to stderr, or to the file in $MICROAGENT_LOG
    #[arg(long, global = true)]
    debug: bool,

    /// Use no colour, as $NO_COLOR also asks
    #[arg(long, global = true)]
    no_color: bool,
}

impl Globals {
    /// A verb that `passes_through` a guest's output keeps it raw unless JSON is asked for.
    pub fn format(&self, passes_through: bool) -> Format {
        let by_default =
            if passes_through || std::io::stdout().is_terminal() { Format::Text } else { Format::Json };
        if self.json || self.is_for_programs() { Format::Json } else { self.output.unwrap_or(by_default) }
    }

    pub fn is_for_programs(&self) -> bool {
        self.mode == Some(Mode::Ax)
    }

    pub fn host(&self) -> Result<Host> {
        self.host_builder().build()
    }

    pub fn host_builder(&self) -> HostBuilder {
        if self.no_color {
            console::set_colors_enabled(false);
            console::set_colors_enabled_stderr(false);
        }
        let mut host = Host::builder()
            .debug(self.debug)
            .supervise_with_this_program()
            .progress(Bars::new(self.is_for_programs()));
        if let Some(program) = &self.supervisor {
            host = host.supervisor(program);
        }
        if let Some(path) = &self.state_dir {
            host = host.state_dir(path);
        }
        if let Some(backend) = self.backend {
            host = host.backend(backend);
        }
        let host = self.insecure_registry.iter().fold(host, HostBuilder::insecure_registry);
        let host = self.registry_mirror.iter().fold(host, HostBuilder::registry_mirror);
        self.registry_ca.iter().fold(host, HostBuilder::registry_ca)
    }
}
