//! `snapshot`, `fork` and `quarantine`.

use microagent::frontend::{DeleteSnapshotRequest, QuarantineRequest, SnapshotRequest, Target, success};
use microagent::{Fork, Host, Result, Snapshot};
use serde_json::json;

use super::lifecycle::report;
use crate::render::{Format, table};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Save a workspace's disks, and its memory if it is live
    Create(SnapshotRequest),
    /// List a workspace's snapshots
    #[command(visible_alias = "ls")]
    List(Target),
    /// Remove a snapshot
    #[command(visible_alias = "rm")]
    Delete(DeleteSnapshotRequest),
}

#[derive(clap::Args)]
pub struct ForkArgs {
    #[command(flatten)]
    source: Target,
    /// The names of the copies
    #[arg(required = true)]
    children: Vec<String>,
    #[command(flatten)]
    fork: Fork,
}

#[derive(clap::Args)]
pub struct QuarantineArgs {
    #[command(flatten)]
    request: QuarantineRequest,
    /// Ignored, since there is never a prompt
    #[arg(short, long, hide = true)]
    yes: bool,
}

pub fn contents(memory: bool) -> &'static str {
    if memory { "memory and disks" } else { "disks only" }
}

pub fn run(host: &Host, verb: Verb, format: Format) -> Result<u8> {
    match verb {
        Verb::Create(request) => {
            let made = request.run(host)?;
            format.print(&success(&made), || {
                format!("Saved {}:{} ({})", made.workspace, made.tag, contents(made.memory))
            })
        }
        Verb::List(target) => {
            let snapshots = target.open(host)?.snapshots()?;
            let row = |one: &Snapshot| {
                [
                    one.tag.clone(),
                    one.created_at.clone(),
                    contents(one.memory).into(),
                    format!("{} MiB", one.size_bytes >> 20),
                ]
            };
            let text = || table(["TAG", "TAKEN", "HOLDS", "SIZE"], snapshots.iter().map(row));
            format.print(&json!({ "ok": true, "snapshots": snapshots }), text)
        }
        Verb::Delete(DeleteSnapshotRequest { target, tag }) => {
            let deleted = target.open(host)?.delete_snapshot(&tag)?;
            let text = || if deleted { format!("Deleted {tag}") } else { format!("There is no {tag}") };
            format.print(&json!({ "ok": true, "deleted": deleted }), text)
        }
    }
    .map(|()| 0)
}

pub fn fork(host: &Host, args: ForkArgs, format: Format) -> Result<u8> {
    let parent = args.source.open(host)?;
    let forked = parent.fork(&args.children, &args.fork)?;
    let text = || {
        format!("Forked {} into {} ({})", parent.name(), args.children.join(", "), contents(forked.memory))
    };
    format.print(&success(&forked), text).map(|()| 0)
}

pub fn quarantine(host: &Host, args: QuarantineArgs, format: Format) -> Result<u8> {
    report(&args.request.run(host)?, format)
}
