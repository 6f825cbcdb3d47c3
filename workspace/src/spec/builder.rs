//! The methods of [`Spec`] that do more than set one field.

use std::ffi::OsString;
use std::path::PathBuf;

use super::Spec;
use crate::config::{Caller, Egress, NetworkMode, PlacedFile, Secret, Text, Volume};

impl Spec {
    /// Runs this line in the shell, at each start or as a run's command. The guest ends with it.
    pub fn shell_line(self, line: impl Into<OsString>) -> Self {
        Self { exec: Some(Text::from(line)), ..self }
    }

    /// Runs this line in the shell at each start, as the workspace's long-lived service.
    pub fn service(self, line: impl Into<OsString>) -> Self {
        Self { service: Some(Text::from(line)), ..self }
    }

    /// Replaces the image's Entrypoint and Cmd.
    pub fn entrypoint(self, program: impl Into<OsString>) -> Self {
        Self { entrypoint: Some(Text::from(program)), ..self }
    }

    /// Sets a variable, over the image's and those from files.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.set(name.into(), value.into());
        self
    }

    /// Reads variables from a file in Docker's `--env-file` format.
    pub fn env_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.environment.env_file.push(path.into());
        self
    }

    /// Attaches a label.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.label.push((key.into(), value.into()));
        self
    }

    /// Runs this line in the shell once, when the workspace is created. If it fails, so does that.
    pub fn setup(mut self, line: impl Into<OsString>) -> Self {
        self.setup.push(Text::from(line));
        self
    }

    /// Copies a file or folder in when the workspace is created, before any setup.
    pub fn copy(mut self, source: impl Into<PathBuf>, target: impl Into<String>) -> Self {
        self.copy.push(PlacedFile { source: source.into(), target: target.into(), mode: None });
        self
    }

    /// Mounts a disk, a bundle or a copy of a folder.
    pub fn volume(mut self, volume: Volume) -> Self {
        self.volume.push(volume);
        self
    }

    /// Copies every folder without what matches this line of a `.gitignore`.
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.exclude.push(pattern.into());
        self
    }

    /// Copies what matches this line of a `.gitignore` in every folder, even if git ignores it or it is a `.env` file.
    pub fn include(mut self, pattern: impl Into<String>) -> Self {
        self.include.push(pattern.into());
        self
    }

    /// Declares that the file or folder at a guest path is an output.
    pub fn artifact(mut self, name: impl Into<String>, path: impl Into<String>) -> Self {
        self.artifact.push((name.into(), path.into()));
        self
    }

    /// Whether it has a network. By default it does.
    pub fn network(mut self, mode: NetworkMode) -> Self {
        self.networking.network = Some(mode);
        self
    }

    /// Where it may connect.
    pub fn egress(mut self, egress: Egress) -> Self {
        self.networking.egress = egress;
        self
    }

    /// Publishes a port, given as `[HOST:]HOSTPORT:GUESTPORT[/tcp|/udp]`. The default host is loopback.
    pub fn publish(mut self, port: impl Into<String>) -> Self {
        self.networking.publish.push(port.into());
        self
    }

    /// Asks the name server at `ADDR[:PORT]` instead of the host's resolver.
    pub fn dns(mut self, server: impl Into<String>) -> Self {
        self.networking.dns.push(server.into());
        self
    }

    /// Has the guest and its supervisor trust the authorities in a PEM file too.
    pub fn ca_cert(mut self, path: impl Into<PathBuf>) -> Self {
        self.networking.ca_cert.push(path.into());
        self
    }

    /// Leads the guest's connections to a vsock port of the host to `HOST:PORT` or `unix:PATH`.
    pub fn vsock(mut self, port: u32, target: &str) -> Self {
        self.networking.vsock.push(format!("{port}={target}"));
        self
    }

    /// Forwards a vsock port to a mediator, as [`vsock`](Self::vsock) does. If that is `required`, the workspace does not start without it.
    pub fn mediation(mut self, port: u32, target: &str, required: bool) -> Self {
        (self.networking.mediation, self.networking.mediation_optional) =
            (Some(format!("{port}={target}")), !required);
        self
    }

    /// Lets it use a secret.
    pub fn secret(mut self, secret: Secret) -> Self {
        self.networking.secrets.whole.push(secret);
        self
    }

    /// Runs the image's Entrypoint and Cmd at each start.
    pub fn image_command(self, run: bool) -> Self {
        Self { image_command: run, ..self }
    }

    /// Starts Docker's daemon at each boot, and waits until it answers. The image must have it.
    pub fn docker(self, docker: bool) -> Self {
        Self { docker, ..self }
    }

    /// For a run: whether to leave the workspace afterwards, with its disk and the command's result. By
    /// default it is left only if it has changed a folder, and that change is not on the host.
    pub fn keep(self, keep: bool) -> Self {
        Self { keep: Some(keep), ..self }
    }

    /// For a run: [syncs](crate::Workspace::sync) its folders when the command ends, whatever its status.
    pub fn sync(self, sync: bool) -> Self {
        Self { sync, ..self }
    }

    /// Boots the kernel afresh, instead of restoring a guest that was booted earlier. Only the disks
    /// of a snapshot are then used.
    pub fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }

    /// Adds a name to the guest's `/etc/hosts`. The address `host-gateway` is the host. Egress rules still apply.
    pub fn add_host(mut self, name: &str, address: &str) -> Self {
        self.extras.add_host.push(format!("{name}={address}"));
        self
    }

    /// Mounts a filesystem in the guest's memory, given as `PATH[:OPTIONS]`, such as `/cache:size=64m,exec`.
    pub fn tmpfs(mut self, mount: impl Into<String>) -> Self {
        self.extras.tmpfs.push(mount.into());
        self
    }

    /// The size of `/dev/shm` in bytes. The default is half the guest's memory.
    pub fn shm_size(mut self, bytes: u64) -> Self {
        self.extras.shm_size = Some(bytes.to_string().into());
        self
    }

    /// Says who is creating it.
    pub fn caller(self, caller: Caller) -> Self {
        Self { caller, ..self }
    }
}
