//! What a workspace has changed in the folders that were copied into it.

use std::ops::ControlFlow;
use std::path::PathBuf;

use axum::http::Method;
use microagent::frontend::{PushRequest, SyncRequest, Target};
use microagent::{Diff, Pushed, Result, Stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Effect::{Destroys, Reads};
use super::{Call, Chunk, Operation, Payload, operation};
use crate::invalid;

pub fn all() -> Vec<Operation> {
    vec![
        operation(
            "workspace_diff",
            Reads,
            "Show what a workspace has changed in the host folders that were copied into it. The host is untouched \
             until workspace_sync.",
            diff,
        ).get("~/diff"),
        operation(
            "workspace_sync",
            Destroys,
            "Apply a workspace's changes to the host's folders. Give the digest from workspace_diff as expect. Lines that the host has \
             changed too are a conflict: that file is left alone, and ok is false.",
            sync,
        ).post("~/sync").conflicts(&[["ours", "theirs"]]),
        operation(
            "workspace_push",
            Destroys,
            "Bring the host's edits and commits into a workspace's copies of its folders. Lines that both have changed are a conflict: \
             that file is left alone, and ok is false.",
            push,
        ).route(Method::POST, "~/push", Payload::Events).conflicts(&[["ours", "theirs"]]),
        operation(
            "workspace_bundle",
            Destroys,
            "Write the git commits that were made in a copied folder to a bundle on the host. workspace_sync with \
             commits brings them as a branch.",
            |call, args: BundleRequest| {
                Ok(Bundled {
                    commits: args.target.open(&call.host)?.bundle(args.folder.as_deref(), args.bundle)?,
                })
            },
        ).post("~/bundle"),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct DiffRequest {
    #[serde(flatten)]
    target: Target,
    /// Show only these paths, even if ignored; each relative to the top of its folder, or absolute
    #[serde(default)]
    paths: Vec<PathBuf>,
    /// List the changed files, which is always done
    #[serde(default)]
    #[expect(dead_code, reason = "it asks for the default")]
    stat: bool,
    /// Give a patch for `git apply` too
    #[serde(default)]
    patch: bool,
}

#[derive(Serialize, JsonSchema)]
struct Compared {
    #[serde(flatten)]
    diff: Diff,
    patch: Option<String>,
    /// Whether the patch was too long to give whole. Name fewer paths.
    patch_truncated: bool,
}

fn diff(call: &mut Call, args: DiffRequest) -> Result<Compared> {
    let diff = args.target.open(&call.host)?.diff(&args.paths)?;
    if !args.patch {
        return Ok(Compared { diff, patch: None, patch_truncated: false });
    }
    let (patch, patch_truncated) =
        diff.truncated_patch((2 * call.transport.default_limit).min(call.transport.max_limit) as usize)?;
    Ok(Compared { diff, patch: Some(patch), patch_truncated })
}

#[derive(Serialize, JsonSchema)]
struct Synced {
    /// Whether there was no conflict.
    ok: bool,
    dry_run: bool,
    #[serde(flatten)]
    diff: Diff,
}

fn sync(call: &mut Call, args: SyncRequest) -> Result<Synced> {
    let diff = args.target.open(&call.host)?.sync(&args.options)?;
    let ok = diff.conflicts().next().is_none();
    Ok(Synced { ok, dry_run: args.options.is_dry_run(), diff })
}

/// A watch sends each result as a line of JSON on stdout, until its caller goes or the workspace ends.
fn push(call: &mut Call, args: PushRequest) -> Result<Pushed> {
    let (workspace, transport) = (args.target.open(&call.host)?, &call.transport);
    if !args.watch {
        return workspace.push(&args.options);
    }
    if transport.live.is_none() {
        return Err(invalid(
            "watch has no end, and so needs a stream",
            "Leave it out, or ask over HTTP for text/event-stream.",
        ));
    }
    let mut last = None;
    workspace.watch(&args.options, |pushed| {
        if last.replace(pushed.clone()).is_none() {
            let _ = transport.send(Chunk::Started);
        }
        match transport.send(Chunk::Output(Stream::Stdout, format!("{}\n", serde_json::json!(pushed)).into()))
        {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    })?;
    last.ok_or_else(|| invalid("the watch ended before its first push", "Try again."))
}

#[derive(Deserialize, JsonSchema)]
struct BundleRequest {
    #[serde(flatten)]
    target: Target,
    /// The file to write
    bundle: PathBuf,
    /// The repository's path in the guest, if there are several
    folder: Option<PathBuf>,
}

#[derive(Serialize, JsonSchema)]
struct Bundled {
    /// The number of commits in the bundle. If it is 0, no file is written.
    commits: u64,
}
