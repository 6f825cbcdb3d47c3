//! `cp` and `artifacts`.

use indicatif::HumanBytes;
use microagent::frontend::{CopyRequest, GetArtifactRequest, success};
use microagent::{Artifact, Copied, Host, Result};
use serde_json::json;

use crate::render::{Format, table};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct ArtifactsArgs {
    /// The workspace
    #[arg(required = true)]
    name: Option<String>,
    #[command(subcommand)]
    verb: Option<ArtifactsVerb>,
}

#[derive(clap::Subcommand)]
enum ArtifactsVerb {
    /// Copy a declared output to the host
    Get(GetArtifactRequest),
}

fn report(copied: Copied, format: Format) -> Result<u8> {
    let skipped = if copied.skipped == 0 {
        String::new()
    } else {
        format!("; left out {} devices, pipes, sockets or unsafe links", copied.skipped)
    };
    format.print(&success(&copied), || format!("Copied {}{skipped}", HumanBytes(copied.bytes))).map(|()| 0)
}

pub fn copy(host: &Host, request: CopyRequest, format: Format) -> Result<u8> {
    report(request.run(host)?, format)
}

pub fn artifacts(host: &Host, args: ArtifactsArgs, format: Format) -> Result<u8> {
    if let Some(ArtifactsVerb::Get(request)) = args.verb {
        return report(request.run(host)?, format);
    }
    let artifacts = host.workspace(&args.name.unwrap_or_default())?.artifacts()?;
    let row = |one: &Artifact| {
        [
            &one.name,
            one.kind,
            &one.path,
            one.mountpoint.as_deref().unwrap_or_default(),
            one.mode.unwrap_or_default(),
        ]
        .map(str::to_owned)
    };
    let text = || {
        table(
            ["NAME", "KIND", "PATH", "MOUNTED ON", "MODE"],
            artifacts.ingress.iter().chain(&artifacts.egress).map(row),
        )
    };
    format.print(&json!({ "ok": true, "artifacts": artifacts }), text).map(|()| 0)
}
