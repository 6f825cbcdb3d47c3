//! `supervisor`: one JSON request on stdin, and one JSON response on stdout.

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use microagent::{
    Caller, Error, ErrorKind, Host, HostBuilder, Result, Spec, Start, Status, Volume, Workspace,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::args::Globals;
use crate::render::{Format, failure, success};

const MAX_LEN: usize = 1 << 20;
const COMMANDS: &str = "host, check, prepare, start, run, inspect, halt, stop, kill, delete and gc";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    command: String,
    identity: Option<Identity>,
    config: Option<Config>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Identity {
    #[serde(rename = "requestID")]
    request_id: Option<String>,
    #[serde(rename = "runtimeID")]
    runtime_id: Option<String>,
    role: Option<String>,
    backend: Option<String>,
    purpose: Option<String>,
    #[serde(rename = "correlationID")]
    correlation_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Config {
    kernel_path: Option<PathBuf>,
    rootfs_path: Option<PathBuf>,
    state_dir: Option<PathBuf>,
    #[serde(rename = "memoryMiB")]
    memory_mib: Option<u32>,
    cpu_count: Option<u32>,
    disks: Option<Vec<Disk>>,
    hostname: Option<String>,
    timeout_seconds: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Disk {
    name: Option<String>,
    path: PathBuf,
    mountpoint: String,
    mode: Option<String>,
}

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

/// Go writes an absent value as an empty or zero one.
fn given<T: Default + PartialEq + Clone>(value: &Option<T>) -> impl Iterator<Item = T> + use<T> {
    value.clone().filter(|value| *value != T::default()).into_iter()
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
        "stop" => json!(workspace()?.stop()?),
        "kill" => json!(workspace()?.kill()?),
        "delete" => json!({ "ok": true, "deleted": workspace()?.delete(false)? }),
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
    if config.rootfs_path.is_some()
        && workspace.artifacts().is_err_and(|error| error.kind() == ErrorKind::NotFound)
    {
        host.create(&spec()?)?;
    }
    workspace.start(&start)
}

impl Identity {
    fn caller(&self) -> Caller {
        let caller = given(&self.request_id).fold(Caller::default(), Caller::id);
        let caller = given(&self.role).fold(caller, Caller::role);
        let caller = given(&self.purpose).fold(caller, Caller::purpose);
        given(&self.correlation_id).fold(caller, Caller::correlation_id)
    }
}

impl Config {
    fn spec(&self) -> Result<Spec> {
        let rootfs =
            given(&self.rootfs_path).next().ok_or_else(|| invalid("config.rootfsPath is missing"))?;
        let spec = given(&self.kernel_path).fold(Spec::default().rootfs(rootfs), Spec::kernel);
        let spec = given(&self.memory_mib).fold(spec, Spec::memory_mib);
        let spec = given(&self.cpu_count).fold(spec, Spec::cpus);
        let spec = given(&self.hostname).fold(spec, Spec::hostname);
        let spec = given(&self.timeout_seconds).map(Duration::from_secs).fold(spec, Spec::ttl);
        self.disks.iter().flatten().try_fold(spec, |spec, disk| {
            let volume = given(&disk.name).fold(Volume::disk(&disk.path, &disk.mountpoint), Volume::name);
            Ok(spec.volume(given(&disk.mode).try_fold(volume, |volume, mode| volume.mode(&mode))?))
        })
    }
}
