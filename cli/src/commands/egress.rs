//! `egress`, and how a network is shown.

use std::cell::Cell;
use std::path::PathBuf;

use microagent::frontend::Target;
use microagent::{Action, Decision, Egress, Host, Network, NetworkMode, Result, SecretInfo};

use super::inspect::print_series;
use crate::render::{Format, key_values, notice};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct EgressArgs {
    /// The workspace
    #[arg(required = true)]
    name: Option<String>,

    /// Keep printing until the workspace ends. JSON is then one object on each line
    #[arg(short, long)]
    follow: bool,

    #[command(subcommand)]
    verb: Option<Verb>,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add to a workspace's rules, or to the certificate authorities that it trusts
    Add {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        egress: Egress,
        /// Trust the authorities in this PEM file: for secrets' hosts at once, and in the guest from its next start
        #[arg(long, value_name = "FILE")]
        ca_cert: Vec<PathBuf>,
    },
    /// Replace all of a workspace's rules, and cut the connections that they now forbid
    Set {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        egress: Egress,
    },
}

pub fn run(host: &Host, args: EgressArgs, format: Format) -> Result<u8> {
    if let Some(verb) = args.verb {
        let status = match verb {
            Verb::Add { target, egress, ca_cert } => target.open(host)?.add_egress(&egress, &ca_cert)?,
            Verb::Set { target, egress } => target.open(host)?.set_egress(&egress)?,
        };
        return format.print(&status, || key_values([("Network", describe(&status.network))])).map(|()| 0);
    }

    let name = args.name.unwrap_or_default();
    let decisions = host.workspace(&name)?.decisions(args.follow)?;
    let has_denial = Cell::new(false);
    let line = |one: &Decision| {
        has_denial.set(has_denial.get() || one.action == Action::Deny);
        format!("{}  {one}", one.at)
    };
    let status = print_series("decisions", decisions, args.follow, format, line)?;
    if has_denial.get() && format == Format::Text {
        notice(&format!(
            "`microagent egress add {name}` takes the flags to add, and `egress set {name}` replaces all"
        ));
    }
    Ok(status)
}

/// The network's mode, and then a line for each rule and port.
pub fn describe(network: &Network) -> String {
    let reach = match network.mode {
        NetworkMode::User if network.lock_allowlist => ": only what is allowed",
        NetworkMode::User => ": the public internet",
        _ => "",
    };
    let mut lines = vec![format!("{}{reach}", network.mode)];
    lines.extend(network.allow.iter().map(|rule| format!("allow {rule}")));
    lines.extend(network.deny.iter().map(|rule| format!("deny {rule}")));
    lines
        .extend(network.port_forwards.iter().map(|port| format!("publish {}", super::ports::describe(port))));
    lines.extend(network.vsock_listeners.iter().map(|one| format!("vsock {} to {}", one.port, one.target)));
    lines.join("\n")
}

pub fn describe_secrets(secrets: &[SecretInfo]) -> String {
    let line = |secret: &SecretInfo| {
        if secret.deliver {
            format!("{}, delivered", secret.name)
        } else {
            format!("{}, for {}", secret.name, secret.hosts.join(", "))
        }
    };
    secrets.iter().map(line).collect::<Vec<_>>().join("\n")
}
