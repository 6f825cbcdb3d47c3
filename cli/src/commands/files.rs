//! `cp` and `artifacts`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use microagent::{Artifact, Copied, Error, ErrorKind, Host, Result, Workspace};
use serde_json::json;

use crate::render::{Format, success, table};

#[derive(clap::Args)]
pub struct CopyArgs {
    /// A path on the host, or NAME:/path in a workspace. One that ends in /. stands for what is in it
    source: PathBuf,
    /// A path on the other side. If it is a folder, the copy goes inside it
    target: PathBuf,
}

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
    Get {
        /// The workspace
        name: String,
        /// The output's name
        #[arg(value_name = "OUTPUT")]
        artifact: String,
        /// Where to put it
        target: PathBuf,
    },
}

/// The workspace and the path in it, if `text` starts with a name and a colon.
fn in_workspace<'a>(host: &Host, text: &'a Path) -> Option<(Workspace, &'a Path)> {
    let mut parts = text.as_os_str().as_bytes().splitn(2, |byte| *byte == b':').map(OsStr::from_bytes);
    let (name, path) = parts.next().zip(parts.next())?;
    Some((host.workspace(name.to_str()?).ok()?, path.as_ref()))
}

fn report(copied: Copied, format: Format) -> Result<u8> {
    let skipped = if copied.skipped == 0 {
        String::new()
    } else {
        format!("; left out {} devices, pipes, sockets or unsafe links", copied.skipped)
    };
    format.print(&success(&copied), || format!("Copied {}{skipped}", HumanBytes(copied.bytes))).map(|()| 0)
}

pub fn copy(host: &Host, args: &CopyArgs, format: Format) -> Result<u8> {
    report(transfer(host, args)?, format)
}

pub fn transfer(host: &Host, args: &CopyArgs) -> Result<Copied> {
    if args.source == Path::new("-") || args.target == Path::new("-") {
        let remedy = "To stream, use `microagent exec -i NAME -- tar …`. For a file of that name, write ./-.";
        return Err(Error::new(ErrorKind::Unsupported, "cp does not read stdin or write stdout", remedy));
    }
    match (in_workspace(host, &args.source), in_workspace(host, &args.target)) {
        (None, Some((workspace, target))) => workspace.copy_in(&args.source, target),
        (Some((workspace, source)), None) => workspace.copy_out(source, &args.target),
        _ => {
            let remedy = "Write that side as NAME:/path. Start a host path that holds a colon with ./.";
            Err(Error::new(ErrorKind::Permanent, "exactly one side of a copy must be in a workspace", remedy))
        }
    }
}

pub fn artifacts(host: &Host, args: ArtifactsArgs, format: Format) -> Result<u8> {
    if let Some(ArtifactsVerb::Get { name, artifact, target }) = args.verb {
        return report(host.workspace(&name)?.get_artifact(&artifact, target)?, format);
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
