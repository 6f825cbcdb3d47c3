//! Looking at workspaces.

use std::collections::VecDeque;
use std::io::Read;

use microagent::{Decision, Error, Event, Filter, Listing, Result, Status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Effect::Reads;
use super::{Call, Operation, operation};

/// About the size of an event or a decision, which sets how many fit in a result.
const ITEM_LEN: u64 = 400;

pub fn all() -> Vec<Operation> {
    vec![
        operation("workspace_list", Reads, "List the workspaces.", |call, mut args: ListRequest| {
            args.filter.extend(args.live.then_some(Filter::Live));
            Ok(Listings { workspaces: call.host.workspaces(&args.filter)? })
        }).get("/workspaces"),
        operation(
            "workspace_inspect",
            Reads,
            "Show a workspace's state and settings.",
            |call, Name { name }| call.host.workspace(&name)?.status(),
        ).get("~"),
        operation(
            "workspace_result",
            Reads,
            "Show how a workspace's own command (its exec, service or image_command) ended, in result.",
            result,
        ).get("~/result"),
        operation(
            "workspace_logs",
            Reads,
            "Read the end of a workspace's console and its own command's output.",
            logs,
        ).get("~/logs")
        .bounding_itself(),
        operation(
            "workspace_events",
            Reads,
            "List the latest things that have happened to a workspace.",
            |call, args: TailRequest| {
                let (events, truncated) =
                    latest(call, args.limit, call.host.workspace(&args.name)?.events(false)?)?;
                Ok(Events { events, truncated })
            },
        ).get("~/events"),
        operation(
            "workspace_egress",
            Reads,
            "List the connections that a workspace was allowed or denied, and why. Look here when the network fails.",
            |call, args: TailRequest| {
                let (decisions, truncated) =
                    latest(call, args.limit, call.host.workspace(&args.name)?.decisions(false)?)?;
                Ok(Decisions { decisions, truncated })
            },
        ).get("~/egress"),
        operation(
            "workspace_stats",
            Reads,
            "Show the processor time, memory and disk that a workspace uses.",
            |call, Name { name }| call.host.workspace(&name)?.stats(),
        ).get("~/stats"),
    ]
}

#[derive(Deserialize, JsonSchema)]
pub struct Name {
    /// The workspace
    pub name: String,
}

#[derive(Deserialize, JsonSchema)]
struct ListRequest {
    /// Only those that have a label, as label=KEY or label=KEY=VALUE
    #[serde(default)]
    filter: Vec<Filter>,
    /// Only those that have a VM
    #[serde(default)]
    live: bool,
}

#[derive(Deserialize, JsonSchema)]
struct TailRequest {
    /// The workspace
    name: String,
    /// The most entries, or bytes of a log, to return
    limit: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
struct Listings {
    workspaces: Vec<Listing>,
}

#[derive(Serialize, JsonSchema)]
struct Logs {
    name: String,
    logs: String,
    /// Whether there is more before this.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Events {
    events: VecDeque<Event>,
    /// Whether there are more before these.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Decisions {
    decisions: VecDeque<Decision>,
    /// Whether there are more before these.
    truncated: bool,
}

fn result(call: &mut Call, Name { name }: Name) -> Result<Status> {
    let workspace = call.host.workspace(&name)?;
    workspace.result().and_then(|_| workspace.status())
}

fn logs(call: &mut Call, TailRequest { name, limit }: TailRequest) -> Result<Logs> {
    let (room, mut bytes) = (call.transport.limit("limit", limit)?, Vec::new());
    let read = call.host.workspace(&name)?.logs(false)?.read_to_end(&mut bytes);
    let start = read.map_err(|error| Error::io("cannot read the log", &error))?.saturating_sub(room);
    Ok(Logs { name, logs: String::from_utf8_lossy(&bytes[start..]).into(), truncated: start > 0 })
}

fn latest<T>(
    call: &Call,
    limit: Option<u64>,
    items: impl Iterator<Item = Result<T>>,
) -> Result<(VecDeque<T>, bool)> {
    let room =
        limit.unwrap_or(call.transport.default_limit / ITEM_LEN).min(call.transport.max_limit / ITEM_LEN);
    let (mut kept, mut truncated) = (VecDeque::new(), false);
    for item in items {
        kept.push_back(item?);
        truncated |= kept.len() as u64 > room && kept.pop_front().is_some();
    }
    Ok((kept, truncated))
}
