//! Requests that the CLI and the servers share. Each is both a set of flags and a JSON object.

#![expect(missing_docs, reason = "clap would show the comment of a flattened struct in place of its verb's")]

mod access;
mod export;
mod jobs;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::{access::*, export::*, jobs::*};
use super::host::Host;
use super::snapshots::Snapshot;
use super::status::Status;
use super::suspend::Suspend;
use super::workspace::Workspace;
use crate::config::{Caller, Exec, Time};
use crate::guest::Copied;
use crate::spec::{NewSnapshot, Spec, both};
use crate::sync::{PushOptions, SyncOptions};
use crate::{Error, ErrorKind, Result};

// A workspace, and who is asking about it.
#[derive(Args, Deserialize, JsonSchema)]
pub struct Target {
    /// The workspace
    name: String,
    #[command(flatten)]
    #[serde(flatten)]
    caller: Caller,
}

impl Target {
    pub fn open(self, host: &Host) -> Result<Workspace> {
        Ok(host.workspace(&self.name)?.caller(self.caller))
    }
}

#[derive(Args, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RunRequest {
    /// Kill the command after this long, as 30 (seconds), 500ms or 5m; 0 is no limit
    #[arg(long, value_name = "TIME")]
    timeout: Option<Time>,

    /// Remove the workspace afterwards, even if it has changed a folder
    #[arg(long)]
    rm: bool,

    /// Leave the workspace afterwards, with its disk and the result
    #[arg(long)]
    pub keep: bool,

    /// Apply its changes to the folders on the host, whatever the command's status
    #[arg(long)]
    sync: bool,

    /// Copy the declared outputs to this folder of the host, even after a failure or a timeout
    #[arg(long, value_name = "DIR")]
    artifacts_dir: Option<PathBuf>,

    #[command(flatten)]
    #[serde(flatten)]
    spec: Spec,
}

impl RunRequest {
    /// Returns the spec, and an `Exec` that has only the timeout set.
    pub fn into_parts(self) -> Result<(Spec, Exec)> {
        let Self { timeout, rm, keep, sync, artifacts_dir, spec } = self;
        if keep && rm {
            return Err(both("--keep", "--rm"));
        }
        let keep = (keep || rm).then_some(keep);
        Ok((Spec { keep, sync, artifacts_dir, ..spec }, Exec { timeout, ..Exec::default() }))
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct CreateRequest {
    #[command(flatten)]
    #[serde(flatten)]
    pub spec: Spec,

    /// Check everything, and create nothing
    #[arg(long)]
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct WaitRequest {
    #[command(flatten)]
    #[serde(flatten)]
    pub target: Target,

    /// Give up after this long, as 30 (seconds) or 5m
    #[arg(long, value_name = "TIME")]
    timeout: Option<Time>,
}

impl WaitRequest {
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout.map(|time| time.0).filter(|timeout| !timeout.is_zero())
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct QuarantineRequest {
    #[command(flatten)]
    #[serde(flatten)]
    target: Target,

    /// Lift the quarantine instead; a server allows this only for trusted callers
    #[arg(long)]
    #[serde(default)]
    release: bool,
}

impl QuarantineRequest {
    pub fn run(self, host: &Host) -> Result<Status> {
        let workspace = self.target.open(host)?;
        if self.release { workspace.release() } else { workspace.quarantine() }
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct SyncRequest {
    #[command(flatten)]
    #[serde(flatten)]
    pub target: Target,
    #[command(flatten)]
    #[serde(flatten)]
    pub options: SyncOptions,
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct PushRequest {
    #[command(flatten)]
    #[serde(flatten)]
    pub target: Target,
    #[command(flatten)]
    #[serde(flatten)]
    pub options: PushOptions,

    /// Keep pushing, whenever a file is saved or a commit is made
    #[arg(long)]
    #[serde(default)]
    pub watch: bool,
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct SuspendRequest {
    #[command(flatten)]
    #[serde(flatten)]
    target: Target,
    #[command(flatten)]
    #[serde(flatten)]
    options: Suspend,
}

impl SuspendRequest {
    pub fn run(self, host: &Host) -> Result<Status> {
        self.target.open(host)?.suspend(&self.options)
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct SnapshotRequest {
    #[command(flatten)]
    #[serde(flatten)]
    target: Target,
    #[command(flatten)]
    #[serde(flatten)]
    new: NewSnapshot,
}

impl SnapshotRequest {
    pub fn run(self, host: &Host) -> Result<Snapshot> {
        self.target.open(host)?.snapshot(&self.new)
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct DeleteSnapshotRequest {
    #[command(flatten)]
    #[serde(flatten)]
    pub target: Target,

    /// The snapshot's tag
    #[arg(long)]
    pub tag: String,
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct GetArtifactRequest {
    /// The workspace
    name: String,
    /// The output's name
    #[arg(id = "artifact", value_name = "OUTPUT")]
    output: String,
    /// The host path to copy it to
    target: PathBuf,
}

impl GetArtifactRequest {
    pub fn run(self, host: &Host) -> Result<Copied> {
        host.workspace(&self.name)?.get_artifact(&self.output, self.target)
    }
}

#[derive(Args, Deserialize, JsonSchema)]
pub struct CopyRequest {
    /// A host path, or NAME:/path in a workspace. End it with /. to copy a folder's contents
    source: PathBuf,
    /// The destination: NAME:/path, or a host path. If it is a folder, the copy goes inside it
    target: PathBuf,
}

impl CopyRequest {
    pub fn run(self, host: &Host) -> Result<Copied> {
        if self.source == Path::new("-") || self.target == Path::new("-") {
            let remedy =
                "To stream, use `microagent exec -i NAME -- tar …`. For a file of that name, write ./-.";
            return Err(Error::new(ErrorKind::Unsupported, "cp does not read stdin or write stdout", remedy));
        }
        match (in_workspace(host, &self.source), in_workspace(host, &self.target)) {
            (None, Some((workspace, target))) => workspace.copy_in(&self.source, target),
            (Some((workspace, source)), None) => workspace.copy_out(source, &self.target),
            _ => {
                let remedy = "Write that side as NAME:/path. Start a host path that holds a colon with ./.";
                Err(Error::new(
                    ErrorKind::Permanent,
                    "exactly one side of a copy must be in a workspace",
                    remedy,
                ))
            }
        }
    }
}

/// The workspace and the path in it, if `text` starts with a name and a colon.
fn in_workspace<'a>(host: &Host, text: &'a Path) -> Option<(Workspace, &'a Path)> {
    let mut parts = text.as_os_str().as_bytes().splitn(2, |byte| *byte == b':').map(OsStr::from_bytes);
    let (name, path) = parts.next().zip(parts.next())?;
    Some((host.workspace(name.to_str()?).ok()?, path.as_ref()))
}
