//! The routes for snapshots. To E2B a snapshot is a build of a template, and outlives its sandbox.

use std::time::SystemTime;

use axum::http::StatusCode;
use microagent::{Cancel, Fork};
use serde::Deserialize;
use serde_json::{Value, json};

use super::respond_with_page;
use crate::e2b::call::Call;
use crate::e2b::error::Result;
use crate::e2b::sandboxes::{LABEL, not_running_is_conflict};
use crate::e2b::templates::{Build, DEFAULT_TAG, SNAPSHOT_TAG, Source, Status, Template, split_tag};
use crate::e2b::{Server, new_id};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

fn document(template: &Template, tag: &str) -> Value {
    let names = Vec::from_iter(template.name.iter().map(|name| format!("{name}:{tag}")));
    json!({ "snapshotID": format!("{}:{tag}", template.id), "names": names })
}

pub fn create(server: &Server, call: &mut Call, id: &str) -> Result<()> {
    let (request, sandbox) = (call.json::<NewSnapshot>()?, server.sandboxes.get(id)?);
    let (name, tag) = request.name.as_deref().map(split_tag).unzip();
    let tag = tag.flatten().unwrap_or(DEFAULT_TAG);
    server.templates.check_can_add(name, &[tag.into()])?;

    let entered = sandbox.enter(&Cancel::default()).map_err(not_running_is_conflict)?;
    let snapshot = entered.workspace.snapshot_into(
        &new_id(),
        SNAPSHOT_TAG,
        request.memory != Some(false),
        &Fork::default().label(LABEL, "template"),
    )?;
    let record = sandbox.record();
    let source = Source {
        image: None,
        snapshot: Some(snapshot.workspace),
        has_memory: snapshot.memory,
        cpus: record.cpus,
        memory_mib: record.memory_mib,
        disk_mib: record.disk_mib,
        startup: record.settings.startup,
        network: record.settings.network,
    };
    let build = Build {
        status: Status::Ready,
        finished_at: Some(SystemTime::now()),
        sandbox: Some(id.into()),
        ..Build::new(source.clone(), vec![tag.into()])
    };
    let template =
        server.templates.add_build(name, build).inspect_err(|_| _ = server.builder.discard(&source))?;
    call.respond_json(StatusCode::CREATED, document(&template, tag))
}

pub fn list(server: &Server, call: &mut Call) -> Result<()> {
    let sandbox = call.query("sandboxID").map(str::to_owned);
    let wanted = call.query("name").map(str::to_owned);
    let (name, wanted_tag) = wanted.as_deref().map(split_tag).unzip();

    let mut items = Vec::new();
    for template in
        server.templates.all().iter().filter(|template| name.is_none_or(|name| template.is_called(name)))
    {
        for (tag, build) in template.tagged_builds() {
            let is_wanted = wanted_tag.flatten().is_none_or(|wanted| wanted == tag);
            if is_wanted && build.sandbox.is_some() && (sandbox.is_none() || build.sandbox == sandbox) {
                items.push((build.created_at, format!("{}:{tag}", template.id), document(template, tag)));
            }
        }
    }
    respond_with_page(call, items.into_iter())
}
