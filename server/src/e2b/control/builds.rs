//! The routes that build a template: one to ask for a build, two for its files, one to start it and one to follow it.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use microagent::frontend::Object;
use serde::Deserialize;
use serde_json::json;

use super::{UPLOADS, time};
use crate::e2b::Server;
use crate::e2b::call::Call;
use crate::e2b::error::{ApiError, Result, refuse_unknown};
use crate::e2b::templates::{self, Build, DEFAULT_TAG, Source, split_tag};

const DEFAULT_MEMORY_MIB: u32 = 1024;

/// What a filesystem takes of a disk, and what a start command may write.
const DISK_OVERHEAD_MIB: u32 = 1024;

const MAX_LOG_PAGE_LEN: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewBuild {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    min_free_disk_mb: Option<u32>,
    #[serde(flatten)]
    unknown: Object,
}

pub fn request(server: &Server, call: &mut Call) -> Result<()> {
    let request: NewBuild = call.json()?;
    refuse_unknown(&request.unknown)?;
    let (name, tag) = split_tag(&request.name);
    let mut tags =
        Vec::from_iter(tag.map(str::to_owned).into_iter().chain(request.tags.into_iter().flatten()));
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.into());
    }

    let usual = Source::default();
    let source = Source {
        cpus: request.cpu_count.unwrap_or(usual.cpus),
        memory_mib: request.memory_mib.unwrap_or(DEFAULT_MEMORY_MIB),
        disk_mib: usual.disk_mib.max(request.min_free_disk_mb.unwrap_or(0).saturating_add(DISK_OVERHEAD_MIB)),
        ..usual
    };
    let build = Build::new(source, tags.clone());
    let build_id = build.id.clone();
    let template = server.templates.add_build(Some(name), build)?;
    let document = json!({
        "templateID": template.id, "buildID": build_id, "public": false, "names": [name], "aliases": [name], "tags": tags,
    });
    call.respond_json(StatusCode::ACCEPTED, document)
}

pub fn offer_upload(server: &Server, call: &mut Call, hash: &str) -> Result<()> {
    let (is_present, token) = server.builder.uploads.offer(hash)?;
    call.respond_json(
        StatusCode::CREATED,
        json!({ "present": is_present, "url": format!("{}{UPLOADS}{token}", server.url) }),
    )
}

pub fn upload(server: &Server, call: &mut Call, token: &str) -> Result<()> {
    server.builder.uploads.receive(token, call.reader(Duration::from_secs(60)))?;
    call.respond(StatusCode::OK)
}

pub fn start(server: &Arc<Server>, call: &mut Call, template: &str, build: &str) -> Result<()> {
    templates::start_build(server, template, build, call.json()?)?;
    call.respond(StatusCode::ACCEPTED)
}

pub fn status(server: &Server, call: &mut Call, template: &str, build: &str) -> Result<()> {
    let template = server.templates.get(template)?;
    let build =
        template.builds.iter().find(|one| one.id == build).ok_or_else(|| ApiError::not_found("the build"))?;
    let offset = call.query_number("logsOffset")?.unwrap_or(0) as usize;
    let lines = build.log.read(offset, MAX_LOG_PAGE_LEN);
    let entries =
        lines.iter().map(|(at, line)| json!({ "timestamp": time(*at), "level": "info", "message": line }));

    let mut document = json!({
        "templateID": template.id,
        "buildID": build.id,
        "status": build.status,
        "logs": Vec::from_iter(lines.iter().map(|(_, line)| line)),
        "logEntries": Vec::from_iter(entries),
    });
    if let Some(message) = &build.failure {
        document["reason"] = json!({ "message": message });
    }
    call.respond_json(StatusCode::OK, document)
}
