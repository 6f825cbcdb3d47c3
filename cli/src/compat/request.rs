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

/// The value, unless it is absent, empty or zero. Go clients write an absent value as an empty or zero one.
pub fn non_default<T: Default + PartialEq + Clone>(value: &Option<T>) -> Option<T> {
    value.clone().filter(|value| *value != T::default())
}

impl Identity {
    pub fn caller(&self) -> Caller {
        let mut caller = Caller::default();
        if let Some(id) = non_default(&self.request_id) {
            caller = caller.id(id);
        }
        if let Some(role) = non_default(&self.role) {
            caller = caller.role(role);
        }
        if let Some(purpose) = non_default(&self.purpose) {
            caller = caller.purpose(purpose);
        }
        if let Some(id) = non_default(&self.correlation_id) {
            caller = caller.correlation_id(id);
        }
        caller
    }
}

impl Config {
    pub fn spec(&self) -> Result<Spec> {
        let rootfs = non_default(&self.rootfs_path).ok_or_else(|| invalid("config.rootfsPath is missing"))?;
        let mut spec = Spec::default().rootfs(rootfs);
        if let Some(path) = non_default(&self.kernel_path) {
            spec = spec.kernel(path);
        }
        if let Some(mib) = non_default(&self.memory_mib) {
            spec = spec.memory_mib(mib);
        }
        if let Some(count) = non_default(&self.cpu_count) {
            spec = spec.cpus(count);
        }
        if let Some(hostname) = non_default(&self.hostname) {
            spec = spec.hostname(hostname);
        }
        if let Some(seconds) = non_default(&self.timeout_seconds) {
            spec = spec.ttl(Duration::from_secs(seconds));
        }

        if let Some(network) = &self.network {
            spec = network.apply(spec)?;
        }
        if let Some(mediation) = &self.mediation {
            spec = mediation.apply(spec)?;
        }
        for listener in self.vsock_listeners.iter().flatten() {
            spec = spec.vsock(listener.port, &listener.target);
        }
        for entry in self.secrets.iter().flatten() {
            spec = spec.secret(entry.secret());
        }
        for disk in self.disks.iter().flatten() {
            spec = spec.volume(disk.volume()?);
        }
        Ok(spec)
    }
}

impl SecretEntry {
    fn secret(&self) -> Secret {
        let mut secret = Secret::new(&self.name, &self.from).deliver(self.deliver == Some(true));
        if let Some(prefix) = non_default(&self.prefix) {
            secret = secret.prefix(prefix);
        }
        self.hosts.iter().flatten().fold(secret, Secret::host)
    }
}

impl Disk {
    fn volume(&self) -> Result<Volume> {
        let mut volume = Volume::disk(&self.path, &self.mountpoint);
        if let Some(name) = non_default(&self.name) {
            volume = volume.name(name);
        }
        if let Some(mode) = non_default(&self.mode) {
            volume = volume.mode(&mode)?;
        }
        Ok(volume)
    }
}

impl Network {
    fn apply(&self, spec: Spec) -> Result<Spec> {
        let egress = Egress::default().lock_allowlist(self.lock_allowlist == Some(true));
        let egress = self.allow.iter().flatten().fold(egress, Egress::allow);
        let egress = self.deny.iter().flatten().fold(egress, Egress::deny);
        let mut spec = spec.egress(egress);

        for forward in self.port_forwards.iter().flatten() {
            let host = non_default(&forward.host).unwrap_or("localhost".into());
            let host = host.trim_matches(['[', ']']);
            let protocol = non_default(&forward.protocol).unwrap_or("tcp".into());
            spec = spec.publish(format!("[{host}]:{}:{}/{protocol}", forward.host_port, forward.guest_port));
        }
        for server in self.dns.iter().flatten() {
            spec = spec.dns(server);
        }
        if let Some(mode) = non_default(&self.mode) {
            spec = spec.network(mode.parse()?);
        }
        Ok(spec)
    }
}

impl Mediation {
    fn apply(&self, spec: Spec) -> Result<Spec> {
        let port = self.port.unwrap_or(0);
        let target = self.target.as_deref().unwrap_or_default();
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
