//! Operations that list and inspect workspaces.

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
            if args.live {
                args.filter.push(Filter::Live);
            }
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
        .limits_own_output(),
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
    /// Only workspaces with this label, as label=KEY or label=KEY=VALUE
    #[serde(default)]
    filter: Vec<Filter>,
    /// Only workspaces that have a VM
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
    /// Whether earlier output was left out.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Events {
    events: VecDeque<Event>,
    /// Whether earlier events were left out.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
struct Decisions {
    decisions: VecDeque<Decision>,
    /// Whether earlier decisions were left out.
    truncated: bool,
}

fn result(call: &mut Call, Name { name }: Name) -> Result<Status> {
    let workspace = call.host.workspace(&name)?;
    // This fails if there is no result yet.
    workspace.result()?;
    workspace.status()
}

fn logs(call: &mut Call, TailRequest { name, limit }: TailRequest) -> Result<Logs> {
    let limit = call.transport.limit("limit", limit)?;
    let mut bytes = Vec::new();
    let read = call.host.workspace(&name)?.logs(false)?.read_to_end(&mut bytes);
    let len = read.map_err(|error| Error::io("cannot read the log", &error))?;
    let start = len.saturating_sub(limit);
    Ok(Logs { name, logs: String::from_utf8_lossy(&bytes[start..]).into(), truncated: start > 0 })
}

/// The last `limit` items, and whether any were left out.
fn latest<T>(
    call: &Call,
    limit: Option<u64>,
    items: impl Iterator<Item = Result<T>>,
) -> Result<(VecDeque<T>, bool)> {
    let max_items =
        limit.unwrap_or(call.transport.default_limit / ITEM_LEN).min(call.transport.max_limit / ITEM_LEN);
    let mut kept = VecDeque::new();
    let mut truncated = false;
    for item in items {
        kept.push_back(item?);
        if kept.len() as u64 > max_items {
            kept.pop_front();
            truncated = true;
        }
    }
    Ok((kept, truncated))
}
