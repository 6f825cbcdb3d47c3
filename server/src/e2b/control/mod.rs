//! The control API: the routes for sandboxes, snapshots and templates.

mod builds;
mod lifecycle;
mod listing;
mod metrics;
mod snapshots;
mod templates;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::http::StatusCode;
use percent_encoding::percent_decode_str;
use serde_json::Value;

pub use self::metrics::Samples;
use super::Server;
use super::call::Call;
use super::error::{ApiError, Result};

/// The start of the path to which a template's files are sent.
pub const UPLOADS: &str = "/uploads/";

const MAX_PAGE_LEN: u64 = 100;

/// Ten years, which is longer than any timeout that is meant.
const MAX_SECONDS: u64 = 10 * 366 * 86_400;

pub fn answer(server: &Arc<Server>, call: &mut Call) -> Result<()> {
    let (method, path) = (call.head.method.clone(), call.head.uri.path().to_owned());
    let decoded: Vec<_> =
        path.split('/').skip(1).map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
    let all: Vec<&str> = decoded.iter().map(AsRef::as_ref).collect();

    // The versions of a route differ only in fields, and each handler takes and gives them all.
    let is_versioned = matches!(all[..], ["v2" | "v3", ..]);
    match (method.as_str(), &all[usize::from(is_versioned)..]) {
        ("POST", ["sandboxes"]) => lifecycle::create(server, call),
        ("GET", ["sandboxes"]) => listing::list(server, call, is_versioned),
        ("GET", ["sandboxes", id]) => listing::describe(server, call, id),
        ("DELETE", ["sandboxes", id]) => {
            server.sandboxes.kill(id).and_then(|()| call.respond(StatusCode::NO_CONTENT))
        }
        ("POST", ["sandboxes", id, "connect"]) => lifecycle::connect(server, call, id, StatusCode::OK),
        ("POST", ["sandboxes", id, "resume"]) => lifecycle::connect(server, call, id, StatusCode::CREATED),
        ("POST", ["sandboxes", id, "pause"]) => lifecycle::pause(server, call, id),
        ("POST", ["sandboxes", id, "timeout"]) => lifecycle::set_timeout(server, call, id),
        ("PUT", ["sandboxes", id, "paused-retention"]) => lifecycle::set_retention(server, call, id),
        ("PUT", ["sandboxes", id, "network"]) => lifecycle::set_network(server, call, id),
        ("POST", ["sandboxes", id, "fork"]) => lifecycle::fork(server, call, id),
        ("GET", ["sandboxes", id, "metrics"]) => metrics::list(server, call, id),
        ("POST", ["sandboxes", id, "snapshots"]) => snapshots::create(server, call, id),
        ("GET", ["snapshots"]) => snapshots::list(server, call),

        ("GET", ["templates"]) => templates::list(server, call),
        ("POST", ["templates", "tags"]) => templates::assign_tags(server, call),
        ("DELETE", ["templates", "tags"]) => templates::remove_tags(server, call),
        ("GET", ["templates", "aliases", name]) => templates::find(server, call, name),
        ("GET", ["templates", name]) => templates::describe(server, call, name),
        ("DELETE", ["templates", name]) => templates::delete(server, call, name),
        ("GET", ["templates", name, "tags"]) => templates::list_tags(server, call, name),
        ("GET", ["templates", name, "builds"]) => templates::list_builds(server, call, name),
        ("POST", ["templates"]) => builds::request(server, call),
        ("GET", ["templates", _, "files", hash]) => builds::offer_upload(server, call, hash),
        ("PUT", ["uploads", token]) => builds::upload(server, call, token),
        ("POST", ["templates", id, "builds", build]) => builds::start(server, call, id, build),
        ("GET", ["templates", id, "builds", build, "status"]) => builds::status(server, call, id, build),

        (_, ["volumes", ..]) => {
            Err(ApiError::unsupported("volumes", "Keep files in a snapshot or a paused sandbox."))
        }
        (_, ["secrets", ..]) => Err(ApiError::unsupported("E2B's stored secrets", "Give values as envs.")),
        _ => Err(ApiError::unsupported(format_args!("{method} {path:.200}"), "")),
    }
}

fn seconds(field: &str, count: u64) -> Result<Duration> {
    if count > MAX_SECONDS {
        return Err(ApiError::invalid(format_args!("{field} is over {MAX_SECONDS} seconds")));
    }
    Ok(Duration::from_secs(count))
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// Sends one page of `items`, newest first unless the call asks otherwise. Each comes with its time and ID, which
/// make the token of the next page, so that removing an item skips no other.
fn respond_with_page(
    call: &mut Call,
    items: impl Iterator<Item = (SystemTime, String, Value)>,
) -> Result<()> {
    let position = |time: SystemTime, id| format!("{}-{id}", humantime::format_rfc3339_nanos(time));
    let mut items: Vec<_> = items.map(|(time, id, item)| (position(time, id), item)).collect();
    let is_ascending = call.query("order") == Some("asc");
    items.sort_by(|one, other| if is_ascending { one.0.cmp(&other.0) } else { other.0.cmp(&one.0) });
    if let Some(token) = call.query("nextToken") {
        items.retain(|(position, _)| if is_ascending { **position > *token } else { **position < *token });
    }

    let len = call.query_number("limit")?.unwrap_or(MAX_PAGE_LEN).clamp(1, MAX_PAGE_LEN) as usize;
    let next = (items.len() > len).then(|| [("X-Next-Token", items[len - 1].0.clone())]);
    call.respond((next, Json(Value::from_iter(items.into_iter().take(len).map(|(_, item)| item)))))
}
