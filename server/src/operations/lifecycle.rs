//! Operations that create, start, stop, copy and remove workspaces.

use std::time::{Duration, Instant};

use microagent::frontend::{
    CreateRequest, DeleteSnapshotRequest, ExportRequest, ImportRequest, QuarantineRequest, SnapshotRequest,
    SuspendRequest, Target, WaitRequest,
};
use microagent::{Caller, DryRun, Fork, Forked, Result, Snapshot, Start, Status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Effect::{Adds, Destroys, Reads};
use super::{Call, Operation, operation};

/// How often a wait checks whether its caller has gone.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub fn all() -> Vec<Operation> {
    vec![
        operation(
            "workspace_create",
            Adds,
            "Make a workspace: a Linux microVM whose disk lasts until it is deleted. Give a name, an image such as \
             local/debian, and start: true. volume copies a folder of the host in, as /host/path:/guest/path.",
            create,
        ).post("/workspaces"),
        operation(
            "workspace_start",
            Destroys,
            "Boot a workspace that is not running. It returns when workspace_exec would work. With from_snapshot it goes back to \
             that snapshot, and loses what has changed since; unsynced work is a conflict, unless force is true.",
            |call, args: StartRequest| args.target.open(&call.host)?.start(&args.start),
        ).post("~/start"),
        operation(
            "workspace_wait",
            Reads,
            "Wait for a workspace that has a command of its own to end.",
            wait,
        ).post("~/wait"),
        operation(
            "workspace_halt",
            Destroys,
            "Shut a workspace down. Its disk is kept.",
            |call, target: Target| target.open(&call.host)?.halt(),
        ).post("~/halt"),
        operation(
            "workspace_stop",
            Destroys,
            "Shut a workspace down, keep its disk, and record it as stopped.",
            |call, target: Target| target.open(&call.host)?.stop(),
        ).post("~/stop"),
        operation(
            "workspace_kill",
            Destroys,
            "End a workspace at once, keeping its disk. Its programs get no time to finish.",
            |call, target: Target| target.open(&call.host)?.kill(),
        ).post("~/kill"),
        operation(
            "workspace_pause",
            Adds,
            "Stop a workspace's processors. Its memory is kept.",
            |call, target: Target| target.open(&call.host)?.pause(),
        ).post("~/pause"),
        operation("workspace_resume", Adds, "Let a paused workspace go on.", |call, target: Target| {
            target.open(&call.host)?.resume()
        }).post("~/resume"),
        operation(
            "workspace_suspend",
            Adds,
            "Save a workspace's memory and end its VM. Its next use wakes it, with its programs running.",
            |call, request: SuspendRequest| request.run(&call.host),
        ).post("~/suspend"),
        operation(
            "workspace_export",
            Destroys,
            "Write a workspace, or NAME:TAG for a snapshot, to one file on the host.",
            |call, request: ExportRequest| request.run(&call.host),
        ).post("~/export"),
        operation(
            "workspace_import",
            Adds,
            "Make a workspace from a file that workspace_export wrote. dropped lists the settings that it was not allowed to keep.",
            |call, request: ImportRequest| request.run(&call.host),
        ).post("/import"),
        operation(
            "workspace_quarantine",
            Destroys,
            "Freeze a suspect workspace and cut it off. Its files can still be read. Only the operator can release or delete it.",
            |call, request: QuarantineRequest| request.run(&call.host),
        ).post("~/quarantine"),
        operation(
            "workspace_delete",
            Destroys,
            "Remove a workspace, with its disk and snapshots. Unsynced changes or unfetched commits are a conflict: save them with \
             workspace_sync, or discard them with force.",
            delete,
        ).delete("~").conflicts(&[["force", "dry_run"]]),
        operation(
            "workspace_fork",
            Adds,
            "Make running copies of a workspace as it is now, to try several things from one point. If memory is \
             false in the result, they have its files but not its processes.",
            fork,
        ).post("~/fork"),
        operation(
            "workspace_clone",
            Adds,
            "Copy a workspace that is not running.",
            |call, args: CloneRequest| {
                call.host.workspace(&args.source)?.caller(args.caller).clone_as(&args.target)?.status()
            },
        ).post("~/clone"),
        operation(
            "snapshot_create",
            Adds,
            "Save a workspace as it is now. Use it with from_snapshot: TAG in workspace_start, or NAME:TAG in \
             workspace_create and workspace_run.",
            |call, args: SnapshotRequest| args.run(&call.host),
        ).post("~/snapshots").post("~/snapshots/{tag}"),
        operation("snapshot_list", Reads, "List a workspace's snapshots.", |call, target: Target| {
            Ok(Snapshots { snapshots: target.open(&call.host)?.snapshots()? })
        }).get("~/snapshots"),
        operation("snapshot_delete", Destroys, "Remove a snapshot.", |call, args: DeleteSnapshotRequest| {
            Ok(Deleted { deleted: args.target.open(&call.host)?.delete_snapshot(&args.tag)? })
        }).delete("~/snapshots/{tag}"),
    ]
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Created {
    Made(Box<Status>),
    Planned {
        #[serde(flatten)]
        plan: Box<DryRun>,
        dry_run: bool,
    },
}

#[derive(Deserialize, JsonSchema)]
struct CreateAndStart {
    #[serde(flatten)]
    create: CreateRequest,
    /// Start it too, so that it takes commands
    #[serde(default)]
    start: bool,
}

fn create(call: &mut Call, CreateAndStart { create, start }: CreateAndStart) -> Result<Created> {
    let spec = create.spec;
    if create.dry_run {
        return Ok(Created::Planned { plan: call.host.dry_run(&spec)?.into(), dry_run: true });
    }
    let workspace = call.host.create(&spec)?;
    if !start {
        return Ok(Created::Made(workspace.status()?.into()));
    }
    // A failed call leaves nothing, so that it can be repeated.
    Ok(Created::Made(workspace.start(&Start::default()).inspect_err(|_| _ = workspace.delete(false))?.into()))
}

#[derive(Deserialize, JsonSchema)]
struct StartRequest {
    #[serde(flatten)]
    target: Target,
    #[serde(flatten)]
    start: Start,
}

#[derive(Serialize, JsonSchema)]
struct Waited {
    #[serde(flatten)]
    status: Status,
    /// Whether the timeout passed while the workspace was still live.
    timed_out: bool,
}

fn wait(call: &mut Call, args: WaitRequest) -> Result<Waited> {
    let timeout = args.timeout().unwrap_or(Duration::MAX);
    let workspace = args.target.open(&call.host)?;
    let started = Instant::now();
    while !call.cancel.is_cancelled()
        && let Some(left) = timeout.checked_sub(started.elapsed())
    {
        if let Some(status) = workspace.wait(Some(left.min(POLL_INTERVAL)))? {
            return Ok(Waited { status, timed_out: false });
        }
    }
    Ok(Waited { status: workspace.status()?, timed_out: true })
}

#[derive(Deserialize, JsonSchema)]
struct DeleteRequest {
    #[serde(flatten)]
    target: Target,
    /// Discard its unsynced changes and unfetched commits, and kill it instead of halting it
    #[serde(default)]
    force: bool,
    /// Delete nothing; only fail if it has unsynced changes or unfetched commits
    #[serde(default)]
    dry_run: bool,
}

#[derive(Serialize, JsonSchema)]
struct Deleted {
    /// Whether it was deleted. False if it did not exist, or for a dry run.
    deleted: bool,
}

fn delete(call: &mut Call, args: DeleteRequest) -> Result<Deleted> {
    let workspace = args.target.open(&call.host)?;
    if args.dry_run {
        return workspace.check_no_unsynced_work().map(|()| Deleted { deleted: false });
    }
    Ok(Deleted { deleted: workspace.delete(args.force)? })
}

#[derive(Deserialize, JsonSchema)]
struct ForkRequest {
    /// The workspace to copy
    source: String,
    /// The name of the copy
    target: Option<String>,
    /// The names of the copies, to make several
    #[serde(default)]
    targets: Vec<String>,
    #[serde(flatten)]
    fork: Fork,
    #[serde(flatten)]
    caller: Caller,
}

fn fork(call: &mut Call, args: ForkRequest) -> Result<Forked> {
    call.host
        .workspace(&args.source)?
        .caller(args.caller)
        .fork(args.target.into_iter().chain(args.targets), &args.fork)
}

#[derive(Deserialize, JsonSchema)]
struct CloneRequest {
    /// The workspace to copy
    source: String,
    /// The name of the copy
    target: String,
    #[serde(flatten)]
    caller: Caller,
}

#[derive(Serialize, JsonSchema)]
struct Snapshots {
    snapshots: Vec<Snapshot>,
}
