//! The routes that describe, tag and remove templates.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{respond_with_page, time};
use crate::e2b::call::Call;
use crate::e2b::error::Result;
use crate::e2b::templates::{Build, Template, check_tags, split_tag};
use crate::e2b::{ENVD_VERSION, Server};

fn build_document(template: &Template, build: &Build) -> Value {
    let tags = template.tagged_builds().filter(|(_, tagged)| tagged.id == build.id).map(|(tag, _)| tag);
    let mut document = json!({
        "buildID": build.id,
        "status": build.status,
        "tags": Vec::from_iter(tags),
        "createdAt": time(build.created_at),
        "updatedAt": time(build.finished_at.unwrap_or(build.created_at)),
        "cpuCount": build.source.cpus,
        "memoryMB": build.source.memory_mib,
        "diskSizeMB": build.source.disk_mib,
        "envdVersion": ENVD_VERSION,
    });
    if let Some(finished_at) = build.finished_at {
        document["finishedAt"] = time(finished_at).into();
    }
    document
}

fn document(template: &Template) -> Value {
    let default = template.build(None).ok();
    let shown = default.or(template.builds.last());
    let mut document = shown.map_or(json!({}), |build| build_document(template, build));
    for (name, value) in [
        ("templateID", json!(template.id)),
        ("names", json!(Vec::from_iter(&template.name))),
        ("aliases", json!(Vec::from_iter(&template.name))),
        ("public", json!(false)),
        ("isDefault", json!(template.is_operators)),
        ("buildStatus", json!(shown.map(|build| build.status))),
        ("buildCount", json!(template.builds.len())),
        ("spawnCount", json!(template.spawn_count)),
        ("lastSpawnedAt", json!(template.last_spawned_at.map(time))),
        ("createdAt", json!(time(template.created_at))),
        ("createdBy", Value::Null),
    ] {
        document[name] = value;
    }
    if let Some(build) = default {
        document["defaultBuild"] = build_document(template, build);
    }
    document
}

pub fn list(server: &Server, call: &mut Call) -> Result<()> {
    let is_built = |template: &Template| template.builds.iter().any(|build| build.sandbox.is_none());
    let templates = server.templates.all().into_iter().filter(is_built);
    respond_with_page(
        call,
        templates.map(|template| (template.created_at, template.id.clone(), document(&template))),
    )
}

pub fn describe(server: &Server, call: &mut Call, name: &str) -> Result<()> {
    call.respond_json(StatusCode::OK, document(&server.templates.get(name)?))
}

pub fn find(server: &Server, call: &mut Call, name: &str) -> Result<()> {
    let (name, tag) = split_tag(name);
    let template = server.templates.get(name)?;
    tag.map(|tag| template.build(Some(tag))).transpose()?;
    call.respond_json(StatusCode::OK, json!({ "templateID": template.id, "public": false }))
}

/// With a tag, only that goes, and the template too if it has no other.
pub fn delete(server: &Server, call: &mut Call, name: &str) -> Result<()> {
    let (name, tag) = split_tag(name);
    let discard = |build: Build| {
        server.builder.cancel(Some(&build.id));
        server.builder.discard(&build.source)
    };
    // One failure does not stop the others.
    server
        .templates
        .remove(name, tag)?
        .into_iter()
        .map(discard)
        .collect::<Vec<_>>()
        .into_iter()
        .collect::<Result<()>>()?;
    call.respond(StatusCode::NO_CONTENT)
}

pub fn list_builds(server: &Server, call: &mut Call, name: &str) -> Result<()> {
    let template = server.templates.get(name)?;
    let (statuses, tags) = (call.query_list("statuses"), call.query_list("tags"));
    let is_wanted = |build: &&Build| {
        (statuses.is_empty() || statuses.iter().any(|status| json!(build.status) == *status))
            && (tags.is_empty()
                || tags.iter().any(|tag| template.build(Some(tag)).is_ok_and(|tagged| tagged.id == build.id)))
    };
    let builds = template.builds.iter().filter(is_wanted);
    respond_with_page(
        call,
        builds.map(|build| (build.created_at, build.id.clone(), build_document(&template, build))),
    )
}

pub fn list_tags(server: &Server, call: &mut Call, name: &str) -> Result<()> {
    let template = server.templates.get(name)?;
    let tags = template
        .tags
        .iter()
        .map(|(tag, given)| json!({ "tag": tag, "buildID": given.build, "createdAt": time(given.at) }));
    call.respond_json(StatusCode::OK, tags.collect())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tags {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

pub fn assign_tags(server: &Server, call: &mut Call) -> Result<()> {
    let Tags { target, tags } = call.json()?;
    let tags: Vec<_> = tags.iter().map(|tag| tag.rsplit(':').next().unwrap_or(tag).to_owned()).collect();
    check_tags(&tags)?;
    let (name, tag) = split_tag(&target);
    let build = server.templates.change(name, |template| {
        let build = template.build(tag)?.id.clone();
        template.assign(&tags, &build);
        Ok(build)
    })?;
    call.respond_json(StatusCode::CREATED, json!({ "tags": tags, "buildID": build }))
}

pub fn remove_tags(server: &Server, call: &mut Call) -> Result<()> {
    let Tags { target, tags } = call.json()?;
    server.templates.change(&target, |template| {
        template.tags.retain(|tag, _| !tags.contains(tag));
        Ok(())
    })?;
    call.respond(StatusCode::NO_CONTENT)
}
