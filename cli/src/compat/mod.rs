//! `supervisor`: one JSON request on stdin, and one JSON response on stdout.

mod request;

use std::io::{self, Read};
use std::time::Duration;

use microagent::frontend::{failure, success};
use microagent::{Error, ErrorKind, Host, HostBuilder, NewSnapshot, Result, Spec, Start, Status, Workspace};
use serde_json::{Value, json};

use self::request::{Config, Request, given};
use crate::args::Globals;
use crate::render::Format;

const MAX_LEN: usize = 1 << 20;
const COMMANDS: &str = "host, check, prepare, start, run, inspect, halt, quarantine, pause, resume, stop, kill, delete, snapshot and gc";

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Permanent,
        message,
        r#"Send one object, such as {"command":"inspect","identity":{"runtimeID":"NAME"}}."#,
    )
}

/// A failure is a response too, so it goes to stdout.
pub fn answer(globals: &Globals) -> Result<u8> {
    let request = read_request();
    let correlation_id =
        request.as_ref().ok().and_then(|request| request.identity.as_ref()?.correlation_id.clone());
    let (status, response) = match request.and_then(|request| obey(request, globals.host_builder())) {
        Ok(response) => (if response["ok"] == true { 0 } else { crate::FAILED }, response),
        Err(error) => (crate::status_for(&error), failure(&error, correlation_id.as_deref())),
    };
    Format::Json.print_next(&response, String::new).map(|_| status)
}

fn read_request() -> Result<Request> {
    let mut bytes = Vec::new();
    let read = io::stdin().take(MAX_LEN as u64 + 1).read_to_end(&mut bytes);
    if read.map_err(|error| Error::io("cannot read the request", &error))? > MAX_LEN {
        return Err(invalid("the request is over 1 MiB"));
    }
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let json = &mut serde_json::Deserializer::from_str(&text);
    let request = serde_path_to_error::deserialize(&mut *json)
        .map_err(|error| invalid(format!("the request is not valid: {error}")))?;
    json.end().map(|()| request).map_err(|error| invalid(format!("the request is not valid: {error}")))
}

fn obey(request: Request, host: HostBuilder) -> Result<Value> {
    let (identity, config) = (request.identity.unwrap_or_default(), request.config.unwrap_or_default());
    let backend = given(&identity.backend).next().map(|name| name.parse()).transpose()?;
    let host = given(&config.state_dir)
        .fold(backend.into_iter().fold(host, HostBuilder::backend), HostBuilder::state_dir)
        .build()?;
    let name = || {
        given(&identity.runtime_id)
            .next()
            .ok_or_else(|| invalid("identity.runtimeID, the workspace's name, is missing"))
    };
    let workspace = || Ok::<_, Error>(host.workspace(&name()?)?.caller(identity.caller()));
    let spec = || Ok::<_, Error>(config.spec()?.name(name()?).caller(identity.caller()));
    Ok(match request.command.to_ascii_lowercase().as_str() {
        "host" => json!(host.doctor()),
        "check" => success(&host.dry_run(&spec()?)?),
        "prepare" => json!(host.create(&spec()?)?.status()?),
        "start" => json!(start(&host, &workspace()?, &config, spec)?),
        "run" => json!(start(&host, &workspace()?, &config, spec).and_then(|_| workspace()?.wait(None))?),
        "inspect" => json!(workspace()?.status()?),
        "halt" => json!(workspace()?.halt()?),
        "quarantine" if config.release == Some(true) => json!(workspace()?.release()?),
        "quarantine" => json!(workspace()?.quarantine()?),
        "pause" => json!(workspace()?.pause()?),
        "resume" => json!(workspace()?.resume()?),
        "snapshot" => {
            let new = given(&config.tag).fold(NewSnapshot::default(), NewSnapshot::tag);
            success(&workspace()?.snapshot(&new.include_secrets(config.include_secrets == Some(true)))?)
        }
        "stop" => json!(workspace()?.stop()?),
        "kill" => json!(workspace()?.kill()?),
        "delete" => json!({ "ok": true, "deleted": workspace()?.delete(config.force == Some(true))? }),
        "gc" => success(&host.collect_garbage()?),
        other => {
            let remedy = format!("The commands are {COMMANDS}.");
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("there is no command \"{other:.60}\""),
                remedy,
            ));
        }
    })
}

/// A workspace that does not exist is prepared first, if the request says how.
fn start(
    host: &Host,
    workspace: &Workspace,
    config: &Config,
    spec: impl Fn() -> Result<Spec>,
) -> Result<Status> {
    let start = given(&config.memory_mib).fold(Start::default(), Start::memory_mib);
    let start = given(&config.cpu_count).fold(start, Start::cpus);
    let start = given(&config.timeout_seconds).map(Duration::from_secs).fold(start, Start::ttl);
    let start = given(&config.tag).fold(start, Start::snapshot).force(config.force == Some(true));
    if config.rootfs_path.is_some()
        && workspace.artifacts().is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        host.create(&spec()?)?;
    }
    workspace.start(&start)
}
