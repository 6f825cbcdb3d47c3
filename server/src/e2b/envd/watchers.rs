//! Watching folders, as a stream or by asking for new events.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use microagent::{FileEvent, FileEventKind, FolderWatch};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::User;
use super::connect::Responses;
use super::filesystem::entry;
use crate::e2b::call::Call;
use crate::e2b::error::{ApiError, Result};
use crate::e2b::new_id;
use crate::e2b::sandbox::Entered;

const MAX_WATCHERS: usize = 64;

/// The most events in one answer. The rest wait for the next.
const MAX_EVENTS: usize = 2000;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);

/// The watchers of one sandbox that callers ask for events.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<String, Arc<Mutex<Watcher>>>>);

struct Watcher {
    watch: FolderWatch,
    includes_entries: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatchRequest {
    #[serde(default)]
    path: String,
    #[serde(default)]
    recursive: bool,
    #[serde(default)]
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WatcherRequest {
    watcher_id: String,
}

impl Watchers {
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

impl Watcher {
    fn start(entered: &Entered, call: &Call, request: &WatchRequest) -> Result<Self> {
        let user = User::of(entered, call)?;
        Ok(Self {
            watch: user.files.watch(user.resolve(&request.path), request.recursive)?,
            includes_entries: request.include_entry,
        })
    }

    fn read(&mut self, timeout: Duration) -> Result<Vec<Value>> {
        let describe = |event: FileEvent| {
            let kind = match event.kind {
                FileEventKind::Created => "EVENT_TYPE_CREATE",
                FileEventKind::Written => "EVENT_TYPE_WRITE",
                FileEventKind::Removed => "EVENT_TYPE_REMOVE",
                FileEventKind::Renamed => "EVENT_TYPE_RENAME",
                FileEventKind::AttributesChanged => "EVENT_TYPE_CHMOD",
            };
            let is_gone = matches!(event.kind, FileEventKind::Removed | FileEventKind::Renamed);
            let mut document = json!({ "name": event.name, "type": kind });
            if let Some(info) = event.info.filter(|_| self.includes_entries && !is_gone) {
                document["entry"] = entry(&info);
            }
            document
        };
        Ok(self.watch.read(timeout)?.into_iter().map(describe).collect())
    }
}

pub fn stream(entered: &Entered, call: &Call, request: WatchRequest, responses: &Responses) -> Result<()> {
    let mut watcher = Watcher::start(entered, call, &request)?;
    responses.send(&json!({ "start": {} }))?;
    loop {
        let events = watcher.read(KEEPALIVE_INTERVAL)?;
        if events.is_empty() {
            responses.send(&json!({ "keepalive": {} }))?;
        }
        events.into_iter().try_for_each(|event| responses.send(&json!({ "filesystem": event })))?;
    }
}

pub fn create(entered: &Entered, call: &Call, request: WatchRequest) -> Result<Value> {
    // The watcher outlives this call, so the call's end must not cancel it.
    let watcher = Watcher::start(&entered.sandbox.enter(&Default::default())?, call, &request)?;
    let mut watchers = entered.sandbox.watchers.0.lock();
    if watchers.len() >= MAX_WATCHERS {
        return Err(ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            format_args!("the sandbox has {MAX_WATCHERS} watchers. Stop one"),
        ));
    }
    let id = new_id();
    watchers.insert(id.clone(), Arc::new(Mutex::new(watcher)));
    Ok(json!({ "watcherId": id }))
}

fn no_such_watcher() -> ApiError {
    ApiError::new(
        StatusCode::NOT_FOUND,
        "there is no such watcher. One ends when its sandbox is paused, or the server ends",
    )
}

pub fn events(entered: &Entered, _: &Call, request: WatcherRequest) -> Result<Value> {
    let watcher =
        entered.sandbox.watchers.0.lock().get(&request.watcher_id).cloned().ok_or_else(no_such_watcher)?;
    let (mut watcher, mut events) = (watcher.lock(), Vec::new());
    while events.len() < MAX_EVENTS {
        let more = watcher
            .read(Duration::ZERO)
            .inspect_err(|_| _ = entered.sandbox.watchers.0.lock().remove(&request.watcher_id))?;
        if more.is_empty() {
            break;
        }
        events.extend(more);
    }
    Ok(json!({ "events": events }))
}

pub fn remove(entered: &Entered, _: &Call, request: WatcherRequest) -> Result<Value> {
    entered.sandbox.watchers.0.lock().remove(&request.watcher_id).ok_or_else(no_such_watcher)?;
    Ok(json!({}))
}
