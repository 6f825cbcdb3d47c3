//! The routes that make a sandbox or change one.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use axum::http::StatusCode;
use microagent::frontend::Object;
use microagent::{Cancel, Start};
use serde::Deserialize;
use serde_json::{Value, json};

use super::listing::with_tokens;
use super::seconds;
use crate::e2b::Server;
use crate::e2b::call::{Call, parse};
use crate::e2b::error::{ApiError, Result, refuse_unknown};
use crate::e2b::network::Network;
use crate::e2b::record::Settings;
use crate::idempotency::Attempt;

const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
const MAX_METADATA_LEN: usize = 64 << 10;
const MAX_FORKS: usize = 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// Every sandbox has a token, whatever this says.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(flatten)]
    unknown: Object,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

fn timeout(given: Option<u64>) -> Result<Duration> {
    seconds("timeout", given.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
}

fn retention(given: Option<u64>) -> Result<Option<Duration>> {
    given.map(|count| seconds("pausedRetentionSeconds", count)).transpose()
}

pub fn create(server: &Server, call: &mut Call) -> Result<()> {
    let arguments: Object = call.json()?;
    let request = parse(json!(arguments).to_string().as_bytes())?;
    let Some(key) = call.header("Idempotency-Key") else {
        return call.respond_json(StatusCode::CREATED, make(server, request, &call.cancel)?);
    };

    // Only a success is remembered, so a repeat after a failure tries again.
    let mut failure = None;
    let answer = server.service.idempotency.once(key, ("create", &arguments), &call.cancel, || {
        let answer = make(server, request, &call.cancel).map_err(|error| {
            failure = Some(error);
            microagent::Error::new(microagent::ErrorKind::Transient, "", "")
        });
        Attempt { answer, has_started_command: false }
    });
    call.respond_json(StatusCode::CREATED, answer.map_err(|error| failure.unwrap_or(error.into()))?)
}

fn make(server: &Server, request: NewSandbox, cancel: &Cancel) -> Result<Value> {
    refuse_unknown(&request.unknown)?;
    let metadata = request.metadata.unwrap_or_default();
    if json!(metadata).to_string().len() > MAX_METADATA_LEN {
        return Err(ApiError::invalid(format_args!("metadata is over {} KiB", MAX_METADATA_LEN >> 10)));
    }

    let (template_id, template_name, mut source) = server.templates.resolve(&request.template)?;
    if source.snapshot.is_some() && request.cpu_count.or(request.memory_mib).is_some() {
        let what = "cpuCount or memoryMB for a snapshot, or for a template with a start command";
        return Err(ApiError::unsupported(what, "Give the size when that is made."));
    }
    (source.cpus, source.memory_mib) =
        (request.cpu_count.unwrap_or(source.cpus), request.memory_mib.unwrap_or(source.memory_mib));

    // Some SDKs always send `true`, which must not lift the rules of a snapshot.
    let mut network = request.network.unwrap_or_default();
    network.allow_internet_access = [request.allow_internet_access, network.allow_internet_access]
        .contains(&Some(false))
        .then_some(false);
    if !network.has_rules() {
        network = network.with_rules_of(&source.network);
    }

    let variables = request.env_vars.into_iter().flatten();
    let spec =
        variables.fold(source.spec().egress(network.egress()?), |spec, (name, value)| spec.env(name, value));
    let settings = Settings {
        template_id,
        template_name,
        startup: source.startup.clone(),
        metadata,
        network,
        timeout: timeout(request.timeout)?,
        pauses_at_timeout: request.auto_pause == Some(true),
        keeps_memory_at_timeout: request.auto_pause_memory != Some(false),
        resumes_when_used: request.auto_resume.is_some_and(|resume| resume.enabled),
        retention: retention(request.paused_retention_seconds)?,
    };
    Ok(with_tokens(server, &*server.sandboxes.create(spec, &source, settings, cancel)?))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    #[serde(flatten)]
    unknown: Object,
}

/// `status` is the answer for a sandbox that was running.
pub fn connect(server: &Server, call: &mut Call, id: &str, status: StatusCode) -> Result<()> {
    let (request, sandbox) = (call.json::<Connect>()?, server.sandboxes.get(id)?);
    refuse_unknown(&request.unknown)?;
    let record = sandbox.record();
    let reboots = request.memory == Some(false);
    if request.cpu_count.or(request.memory_mib).is_some() && !(reboots && record.paused_at.is_some()) {
        return Err(ApiError::unsupported(
            "resizing a guest that keeps its memory",
            "Pause it, and resume it with a reboot.",
        ));
    }

    let size = Start::default()
        .cpus(request.cpu_count.unwrap_or(record.cpus))
        .memory_mib(request.memory_mib.unwrap_or(record.memory_mib));
    let was_paused = sandbox.resume(timeout(request.timeout)?, reboots.then_some(size))?;
    call.respond_json(if was_paused { StatusCode::CREATED } else { status }, with_tokens(server, &sandbox))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    unknown: Object,
}

pub fn pause(server: &Server, call: &mut Call, id: &str) -> Result<()> {
    let (request, sandbox) = (call.json::<Pause>()?, server.sandboxes.get(id)?);
    refuse_unknown(&request.unknown)?;
    let is_checked = request.require_healthy_guest == Some(true) && sandbox.record().paused_at.is_none();
    if is_checked && sandbox.workspace()?.stats()?.guest.is_none() {
        return Err(ApiError::invalid("the guest does not answer, so the sandbox was not paused"));
    }
    if !sandbox.pause(request.memory != Some(false))? {
        return Err(ApiError::new(StatusCode::CONFLICT, "the sandbox is paused already"));
    }
    call.respond(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Timeout {
    timeout: u64,
}

pub fn set_timeout(server: &Server, call: &mut Call, id: &str) -> Result<()> {
    let timeout = seconds("timeout", call.json::<Timeout>()?.timeout)?;
    server.sandboxes.get(id)?.update(|record| {
        if record.paused_at.is_some() {
            return Err(ApiError::not_found(format_args!("the running sandbox {id}")));
        }
        (record.ends_at, record.settings.timeout) = (SystemTime::now() + timeout, timeout);
        Ok(())
    })?;
    call.respond(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Retention {
    paused_retention_seconds: Option<u64>,
}

pub fn set_retention(server: &Server, call: &mut Call, id: &str) -> Result<()> {
    let retention = retention(call.json::<Retention>()?.paused_retention_seconds)?;
    server.sandboxes.get(id)?.update(|record| {
        record.settings.retention = retention;
        Ok(())
    })?;
    call.respond(StatusCode::NO_CONTENT)
}

pub fn set_network(server: &Server, call: &mut Call, id: &str) -> Result<()> {
    let (rules, sandbox) = (call.json::<Network>()?, server.sandboxes.get(id)?);
    rules.check_has_only_rules()?;
    sandbox.update(|record| {
        sandbox.workspace()?.set_egress_within_limits(&rules.egress()?)?;
        record.settings.network = record.settings.network.clone().with_rules_of(&rules);
        Ok(())
    })?;
    call.respond(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fork {
    timeout: Option<u64>,
    count: Option<usize>,
}

pub fn fork(server: &Server, call: &mut Call, id: &str) -> Result<()> {
    let request: Fork = call.json()?;
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(ApiError::invalid(format_args!("count must be from 1 to {MAX_FORKS}")));
    }
    let children =
        server.sandboxes.fork(&*server.sandboxes.get(id)?, count, timeout(request.timeout)?, &call.cancel)?;
    let results = children.iter().map(|child| json!({ "sandbox": with_tokens(server, child) }));
    call.respond_json(StatusCode::CREATED, results.collect())
}
