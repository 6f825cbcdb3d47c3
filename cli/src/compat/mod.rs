//! `supervisor`: one JSON request on stdin, and one JSON response on stdout.

mod request;

use std::io::{self, Read};
use std::time::Duration;

use microagent::frontend::{failure, success};
use microagent::{Error, ErrorKind, Host, HostBuilder, NewSnapshot, Result, Spec, Start, Status, Workspace};
use serde_json::{Value, json};

use self::request::{Config, Request, non_default};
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

/// Answers the request on stdin. A failure is a response too, so it goes to stdout.
pub fn answer(globals: &Globals) -> Result<u8> {
    let request = read_request();
    let correlation_id =
        request.as_ref().ok().and_then(|request| request.identity.as_ref()?.correlation_id.clone());
    let (status, response) = match request.and_then(|request| handle_request(request, globals.host_builder()))
    {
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
    json.end().map_err(|error| invalid(format!("the request is not valid: {error}")))?;
    Ok(request)
}

fn handle_request(request: Request, mut builder: HostBuilder) -> Result<Value> {
    let identity = request.identity.unwrap_or_default();
    let config = request.config.unwrap_or_default();
    if let Some(name) = non_default(&identity.backend) {
        builder = builder.backend(name.parse()?);
    }
    if let Some(path) = non_default(&config.state_dir) {
        builder = builder.state_dir(path);
    }
    let host = builder.build()?;

    let name = || {
        non_default(&identity.runtime_id)
            .ok_or_else(|| invalid("identity.runtimeID, the workspace's name, is missing"))
    };
    let workspace = || Ok::<_, Error>(host.workspace(&name()?)?.caller(identity.caller()));
    let spec = || Ok::<_, Error>(config.spec()?.name(name()?).caller(identity.caller()));
    Ok(match request.command.to_ascii_lowercase().as_str() {
        "host" => json!(host.doctor()),
        "check" => success(&host.dry_run(&spec()?)?),
        "prepare" => json!(host.create(&spec()?)?.status()?),
        "start" => json!(start(&host, &workspace()?, &config, spec)?),
        "run" => {
            start(&host, &workspace()?, &config, spec)?;
            json!(workspace()?.wait(None)?)
        }
        "inspect" => json!(workspace()?.status()?),
        "halt" => json!(workspace()?.halt()?),
        "quarantine" if config.release == Some(true) => json!(workspace()?.release()?),
        "quarantine" => json!(workspace()?.quarantine()?),
        "pause" => json!(workspace()?.pause()?),
        "resume" => json!(workspace()?.resume()?),
        "snapshot" => {
            let mut new = NewSnapshot::default().include_secrets(config.include_secrets == Some(true));
            if let Some(tag) = non_default(&config.tag) {
                new = new.tag(tag);
            }
            success(&workspace()?.snapshot(&new)?)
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

/// Starts a workspace. If it does not exist and the request has a root filesystem, it is created first.
fn start(
    host: &Host,
    workspace: &Workspace,
    config: &Config,
    spec: impl Fn() -> Result<Spec>,
) -> Result<Status> {
    let mut start = Start::default().force(config.force == Some(true));
    if let Some(mib) = non_default(&config.memory_mib) {
        start = start.memory_mib(mib);
    }
    if let Some(count) = non_default(&config.cpu_count) {
        start = start.cpus(count);
    }
    if let Some(seconds) = non_default(&config.timeout_seconds) {
        start = start.ttl(Duration::from_secs(seconds));
    }
    if let Some(tag) = non_default(&config.tag) {
        start = start.snapshot(tag);
    }

    if config.rootfs_path.is_some()
        && workspace.artifacts().is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        host.create(&spec()?)?;
    }
    workspace.start(&start)
}
