//! The routes that describe sandboxes.

use std::time::UNIX_EPOCH;

use axum::http::StatusCode;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{respond_with_page, time};
use crate::e2b::call::Call;
use crate::e2b::error::{ApiError, Result};
use crate::e2b::record::Record;
use crate::e2b::sandbox::Sandbox;
use crate::e2b::{ENVD_VERSION, Server};

fn state(record: &Record) -> &'static str {
    if record.paused_at.is_some() { "paused" } else { "running" }
}

fn document(server: &Server, id: &str, record: &Record) -> Value {
    let settings = &record.settings;
    json!({
        "sandboxID": id,
        "clientID": "microagent",
        "templateID": settings.template_id,
        "alias": settings.template_name.as_ref().unwrap_or(&settings.template_id),
        "domain": server.domain,
        "envdVersion": ENVD_VERSION,
        "state": state(record),
        "startedAt": time(record.started_at),
        "endAt": time(record.paused_at.unwrap_or(record.ends_at)),
        "pausedRetentionSeconds": settings.retention.map(|retention| retention.as_secs()),
        "expiresAt": record.paused_at.and(record.deadline()).map(time),
        "cpuCount": record.cpus,
        "memoryMB": record.memory_mib,
        "diskSizeMB": record.disk_mib,
        "metadata": settings.metadata,
        "allowInternetAccess": settings.network.allow_internet_access.unwrap_or(true),
        "network": settings.network,
        "lifecycle": {
            "onTimeout": if settings.pauses_at_timeout { "pause" } else { "kill" },
            "autoResume": settings.resumes_when_used,
        },
    })
}

pub fn with_tokens(server: &Server, sandbox: &Sandbox) -> Value {
    let record = sandbox.record();
    let mut document = document(server, &sandbox.id, &record);
    document["envdAccessToken"] = record.access_token.into();
    document["trafficAccessToken"] = record.traffic_token.into();
    document
}

pub fn describe(server: &Server, call: &mut Call, id: &str) -> Result<()> {
    call.respond_json(StatusCode::OK, with_tokens(server, &*server.sandboxes.get(id)?))
}

/// The first version of the route has no pages, and no paused sandboxes.
pub fn list(server: &Server, call: &mut Call, has_pages: bool) -> Result<()> {
    // The SDKs encode each key and value, and then the pairs, and then all of that as one value of the query.
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = form_urlencoded::parse(call.query("metadata").unwrap_or_default().as_bytes());
    let metadata: Vec<_> = pairs.map(|(key, value)| (decode(&key), decode(&value))).collect();
    let states = if has_pages { call.query_list("state") } else { vec!["running".into()] };
    let template = call.query("template").map(str::to_owned);
    let started_after = call.query("startedAfter").map(str::parse::<jiff::Timestamp>).transpose();
    let started_after =
        started_after.map_err(|_| ApiError::invalid("startedAfter is not a date and a time"))?;

    let matches = |record: &Record| {
        let settings = &record.settings;
        metadata.iter().all(|(key, value)| settings.metadata.get(key) == Some(value))
            && (states.is_empty() || states.iter().any(|wanted| wanted == state(record)))
            && template.as_ref().is_none_or(|name| {
                *name == settings.template_id || settings.template_name.as_ref() == Some(name)
            })
            && started_after.is_none_or(|after| {
                record
                    .started_at
                    .duration_since(UNIX_EPOCH)
                    .is_ok_and(|time| time.as_millis() as i64 >= after.as_millisecond())
            })
    };
    let items = server.sandboxes.all().into_iter().filter_map(|sandbox| {
        let record = Some(sandbox.record()).filter(matches)?;
        Some((record.started_at, sandbox.id.clone(), document(server, &sandbox.id, &record)))
    });
    if has_pages {
        respond_with_page(call, items)
    } else {
        call.respond_json(StatusCode::OK, items.map(|(.., item)| item).collect())
    }
}
