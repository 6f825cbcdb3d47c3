//! Runs BuildKit, which is part of Docker's daemon, and finds its result.

use std::io::{self, Read};
use std::time::Duration;

use base::Digest;
use protocol::control::SECRETS_DIR;
use serde_json::json;

use super::BuilderVm;
use super::image_names::{self, HOST, PORT};
use super::inputs::{CONTEXT, DOCKERFILE_FOLDER, Inputs, MOUNTPOINT};
use super::report::Report;
use crate::config::{Exec, NetworkMode, Text};
use crate::error::{Cannot, RUN_DOCTOR};
use crate::guest::{Agent, Process};
use crate::launch::Context;
use crate::spec::BuildPlan;
use crate::{Error, Result};

/// How much of one context's cache is kept after a build.
pub const KEPT_BYTES: u64 = 10 << 30;

const PRUNE_TIMEOUT: Duration = Duration::from_secs(600);

/// Through `docker buildx`, this program would start twice, and `docker` once.
const CLIENT: &str = "docker-buildx";

/// Where Debian's package and Docker's own image have the client, and the folders of the programs that it runs.
const CLIENT_PATH: &str =
    "/usr/libexec/docker/cli-plugins:/usr/local/libexec/docker/cli-plugins:/usr/local/bin:/usr/bin:/bin";

const DAEMON_SETTINGS: &str = "daemon.json";
const SOURCE_POLICY: &str = "policy.json";

/// Where the builder writes the digest of its result.
const METADATA: &str = "/dev/shm/metadata.json";
const MAX_METADATA_LEN: u64 = 4 << 20;

/// containerd's content store. Reading the result from there saves a copy of every layer.
const BLOBS: &str = "/var/lib/docker/containerd/daemon/io.containerd.content.v1.content/blobs/sha256";

/// The files that the daemon and its client read, by their names on the disk of inputs.
pub fn settings_files() -> [(&'static str, String); 2] {
    let daemon = json!({
        // Only with this does Docker keep an image as OCI blobs.
        "features": { "containerd-snapshotter": true },
        "insecure-registries": [format!("{HOST}:{PORT}")],
        // The collector could delete the result's layers while we read them, so `prune` is called afterwards.
        "builder": { "gc": { "enabled": false } },
    });
    [(DAEMON_SETTINGS, daemon.to_string()), (SOURCE_POLICY, image_names::source_policy().to_string())]
}

pub fn daemon_argv() -> Vec<Text> {
    vec!["dockerd".into(), format!("--config-file={MOUNTPOINT}/{DAEMON_SETTINGS}").into()]
}

/// Builds the image, shows each line of output, and returns the digest of its manifest.
pub fn run(context: &Context, vm: &BuilderVm, plan: &BuildPlan, inputs: &Inputs) -> Result<Digest> {
    let argv = client_argv(plan, inputs);
    let exec = Exec::default()
        .env("EXPERIMENTAL_BUILDKIT_SOURCE_POLICY", format!("{MOUNTPOINT}/{SOURCE_POLICY}"))
        .timeout(plan.timeout.unwrap_or_default());
    let mut process = start(context, vm, argv.iter().map(String::as_str), &exec)?;

    let mut report = Report::new(&inputs.dockerfile.name, &*context.progress);
    while let Some((_, bytes)) = process.read() {
        report.add(bytes);
    }
    let exit = process.wait()?;
    if exit.status.code() != 0 {
        return Err(report.into_error(&exit, &vm.folder.denials()));
    }

    let mut json = Vec::new();
    let metadata = Agent(&*vm.guest).open_file(METADATA)?;
    metadata.take(MAX_METADATA_LEN).read_to_end(&mut json).cannot("read the builder's result")?;
    let metadata: serde_json::Value = serde_json::from_slice(&json).unwrap_or_default();
    let digest = metadata["containerimage.digest"].as_str().and_then(|text| text.parse().ok());
    digest.ok_or_else(|| Error::invalid("the builder did not say which image it made", RUN_DOCTOR))
}

/// Removes the steps that were used longest ago. If this fails, the limit on all caches still holds.
pub fn prune(context: &Context, vm: &BuilderVm) {
    let argv = [CLIENT, "prune", "--all", "--force", &format!("--keep-storage={KEPT_BYTES}")];
    let _ = start(context, vm, argv, &Exec::default().timeout(PRUNE_TIMEOUT)).and_then(Process::wait);
}

fn start<'a>(
    context: &Context,
    vm: &BuilderVm,
    argv: impl IntoIterator<Item = &'a str>,
    exec: &Exec,
) -> Result<Process> {
    let argv: Vec<Text> = argv.into_iter().map(Into::into).collect();
    let exec = &exec.clone().env("PATH", CLIENT_PATH);
    let command = vm.definition.command(vm.folder.name(), &argv, exec, &*context.progress)?;
    Process::start(context.cancellable(vm.guest.clone()), &command, exec)
}

fn client_argv(plan: &BuildPlan, inputs: &Inputs) -> Vec<String> {
    let mut argv = vec![
        CLIENT.into(),
        "build".into(),
        "--progress=plain".into(),
        "--provenance=false".into(),
        // Docker would unpack an image that it stores. The cache and the record of the build keep the blobs.
        "--output=type=image,store=false".into(),
        format!("--metadata-file={METADATA}"),
        format!("--file={MOUNTPOINT}/{DOCKERFILE_FOLDER}/{}", inputs.dockerfile.name),
    ];

    argv.extend(plan.args.iter().map(|arg| format!("--build-arg={arg}")));
    argv.extend(plan.target.iter().map(|stage| format!("--target={stage}")));
    argv.extend(plan.no_cache.then(|| "--no-cache".into()));
    let is_isolated = plan.builder.connectivity.mode == NetworkMode::Isolated;
    argv.extend(is_isolated.then(|| "--network=none".into()));
    for secret in &plan.builder.connectivity.secrets {
        argv.push(format!("--secret=id={0},src={SECRETS_DIR}/{0}", secret.name));
    }
    argv.push(format!("{MOUNTPOINT}/{CONTEXT}"));
    argv
}

pub fn open_blob(vm: &BuilderVm, blob: Digest) -> io::Result<Box<dyn Read + '_>> {
    let reader = Agent(&*vm.guest).open_file(&format!("{BLOBS}/{}", blob.hex()));
    Ok(Box::new(reader.map_err(io::Error::other)?))
}
