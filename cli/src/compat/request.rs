//! The shape of a request, and the workspace that it describes.

use std::path::PathBuf;
use std::time::Duration;

use microagent::{Caller, Egress, Result, Secret, Spec, Volume};
use serde::Deserialize;

use super::invalid;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    pub command: String,
    pub identity: Option<Identity>,
    pub config: Option<Config>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    #[serde(rename = "requestID")]
    request_id: Option<String>,
    #[serde(rename = "runtimeID")]
    pub runtime_id: Option<String>,
    role: Option<String>,
    pub backend: Option<String>,
    purpose: Option<String>,
    #[serde(rename = "correlationID")]
    pub correlation_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    kernel_path: Option<PathBuf>,
    pub rootfs_path: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Option<u32>,
    pub cpu_count: Option<u32>,
    disks: Option<Vec<Disk>>,
    hostname: Option<String>,
    pub timeout_seconds: Option<u64>,
    network: Option<Network>,
    vsock_listeners: Option<Vec<Listener>>,
    mediation: Option<Mediation>,
    secrets: Option<Vec<SecretEntry>>,
    pub tag: Option<String>,
    pub include_secrets: Option<bool>,
    pub release: Option<bool>,
    pub force: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Network {
    mode: Option<String>,
    port_forwards: Option<Vec<Forward>>,
    dns: Option<Vec<String>>,
    allow: Option<Vec<String>>,
    deny: Option<Vec<String>>,
    lock_allowlist: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Forward {
    protocol: Option<String>,
    host: Option<String>,
    host_port: u16,
    guest_port: u16,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listener {
    port: u32,
    target: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Mediation {
    enabled: Option<bool>,
    required: Option<bool>,
    port: Option<u32>,
    target: Option<String>,
    fail_closed: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretEntry {
    name: String,
    from: String,
    hosts: Option<Vec<String>>,
    deliver: Option<bool>,
    prefix: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Disk {
    name: Option<String>,
    path: PathBuf,
    mountpoint: String,
    mode: Option<String>,
}

/// Go writes an absent value as an empty or zero one.
pub fn given<T: Default + PartialEq + Clone>(value: &Option<T>) -> impl Iterator<Item = T> + use<T> {
    value.clone().filter(|value| *value != T::default()).into_iter()
}

impl Identity {
    pub fn caller(&self) -> Caller {
        let caller = given(&self.request_id).fold(Caller::default(), Caller::id);
        let caller = given(&self.role).fold(caller, Caller::role);
        let caller = given(&self.purpose).fold(caller, Caller::purpose);
        given(&self.correlation_id).fold(caller, Caller::correlation_id)
    }
}

impl Config {
    pub fn spec(&self) -> Result<Spec> {
        let rootfs =
            given(&self.rootfs_path).next().ok_or_else(|| invalid("config.rootfsPath is missing"))?;
        let spec = given(&self.kernel_path).fold(Spec::default().rootfs(rootfs), Spec::kernel);
        let spec = given(&self.memory_mib).fold(spec, Spec::memory_mib);
        let spec = given(&self.cpu_count).fold(spec, Spec::cpus);
        let spec = given(&self.hostname).fold(spec, Spec::hostname);
        let spec = given(&self.timeout_seconds).map(Duration::from_secs).fold(spec, Spec::ttl);
        let spec = self.network.iter().try_fold(spec, |spec, network| network.apply(spec))?;
        let spec = self.mediation.iter().try_fold(spec, |spec, mediation| mediation.apply(spec))?;
        let spec =
            self.vsock_listeners.iter().flatten().fold(spec, |spec, one| spec.vsock(one.port, &one.target));
        let spec = self.secrets.iter().flatten().fold(spec, |spec, one| {
            let secret = Secret::new(&one.name, &one.from).deliver(one.deliver == Some(true));
            let secret = given(&one.prefix).fold(secret, Secret::prefix);
            spec.secret(one.hosts.iter().flatten().fold(secret, Secret::host))
        });
        self.disks.iter().flatten().try_fold(spec, |spec, disk| {
            let volume = given(&disk.name).fold(Volume::disk(&disk.path, &disk.mountpoint), Volume::name);
            Ok(spec.volume(given(&disk.mode).try_fold(volume, |volume, mode| volume.mode(&mode))?))
        })
    }
}

impl Network {
    fn apply(&self, spec: Spec) -> Result<Spec> {
        let egress = Egress::default().lock_allowlist(self.lock_allowlist == Some(true));
        let egress = self
            .deny
            .iter()
            .flatten()
            .fold(self.allow.iter().flatten().fold(egress, Egress::allow), Egress::deny);
        let port = |one: &Forward| {
            let or = |text: &Option<String>, default: &str| given(text).next().unwrap_or(default.into());
            let (host, protocol) = (or(&one.host, "localhost"), or(&one.protocol, "tcp"));
            format!("[{}]:{}:{}/{protocol}", host.trim_matches(['[', ']']), one.host_port, one.guest_port)
        };
        let spec = self.port_forwards.iter().flatten().map(port).fold(spec.egress(egress), Spec::publish);
        let spec = self.dns.iter().flatten().fold(spec, Spec::dns);
        given(&self.mode).try_fold(spec, |spec, mode| Ok(spec.network(mode.parse()?)))
    }
}

impl Mediation {
    fn apply(&self, spec: Spec) -> Result<Spec> {
        let (port, target) = (self.port.unwrap_or(0), self.target.as_deref().unwrap_or_default());
        match (self.enabled, self.required, self.fail_closed) {
            (Some(false), ..) => Ok(spec),
            (None, None, None) if port == 0 && target.is_empty() => Ok(spec),
            (_, Some(required), Some(fail_closed)) if required != fail_closed => {
                Err(invalid("config.mediation cannot have different values for required and failClosed"))
            }
            (_, required, fail_closed) => {
                Ok(spec.mediation(port, target, required.or(fail_closed) != Some(false)))
            }
        }
    }
}
