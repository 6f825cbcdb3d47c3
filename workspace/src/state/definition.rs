//! A workspace as it was created: its spec, checked and joined with its image's configuration.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::Digest;
use protocol::exec::Command;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::config::{
    AttachedDevice, Caller, Connectivity, Exec, Extras, Health, Profile, Resources, Restart, Safeguards,
    StoredVolume, Text, VolumeKind, guest_path,
};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// This is a stored format. A new field needs a default that keeps older workspaces as they were.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Definition {
    pub labels: BTreeMap<String, String>,
    /// The caller that created it. Its role and purpose are the defaults for later callers.
    pub creator: Caller,
    pub base: Base,
    pub base_sha256: Digest,
    /// Without this, it boots the host's default kernel.
    pub kernel: Option<PathBuf>,
    pub profile: Profile,
    pub resources: Resources,
    /// Without this, the host name is the workspace's name.
    pub hostname: Option<String>,
    pub shell: String,
    #[serde(default)]
    pub shell_was_given: bool,
    /// The image's variables, those for secrets, and then the creator's. Later ones win.
    pub env: Vec<(Text, Text)>,
    pub user: String,
    pub workdir: String,
    pub stop_signal: i32,
    /// What each start runs. Without it, the guest idles.
    pub workload: Option<Vec<Text>>,
    pub restart: Restart,
    pub health: Option<Health>,
    pub ttl: Option<Duration>,
    pub volumes: Vec<StoredVolume>,
    /// Guest paths, by name.
    pub artifacts: BTreeMap<String, String>,
    #[serde(default)]
    pub devices: Vec<AttachedDevice>,
    pub trace_devices: Option<PathBuf>,
    pub connectivity: Connectivity,
    pub safeguards: Safeguards,
    #[serde(default)]
    pub extras: Extras,
    /// Docker's daemon and its arguments, if each boot starts that.
    #[serde(default)]
    pub dockerd: Option<Vec<Text>>,
    /// How long it may be idle before it is suspended.
    #[serde(default)]
    pub idle_suspend: Option<Duration>,
    #[serde(default)]
    pub workload_streams: WorkloadStreams,
    /// Whether it is removed when its VM ends.
    #[serde(default)]
    pub removes_itself: bool,
}

/// What a workspace's own command is given. Nothing is ever written to its stdin.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct WorkloadStreams {
    pub stdin: bool,
    pub terminal: bool,
}

/// The read-only filesystem under the writable disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Base {
    Image {
        image_ref: String,
        resolved_ref: String,
        digest: Digest,
        /// The file's name in the store. A release that converts images differently keeps this one.
        disk: String,
    },
    File(PathBuf),
}

impl Base {
    pub fn image_digest(&self) -> Option<Digest> {
        match self {
            Self::Image { digest, .. } => Some(*digest),
            Self::File(_) => None,
        }
    }

    /// The image reference or the file's path, for display.
    pub fn describe(&self) -> String {
        match self {
            Self::Image { image_ref, .. } => image_ref.clone(),
            Self::File(path) => path.display().to_string(),
        }
    }
}

impl Definition {
    pub fn hostname<'a>(&'a self, name: &'a str) -> &'a str {
        self.hostname.as_deref().unwrap_or(name)
    }

    /// The paths of the user's files that are attached as disks.
    pub fn attached_disks(&self) -> impl Iterator<Item = &str> {
        self.volumes
            .iter()
            .filter(|volume| volume.kind == VolumeKind::Disk)
            .filter_map(|volume| volume.source.to_str())
    }

    /// The folder volumes whose changes can be synced to the host, each with its index in `volumes`.
    pub fn writable_folders(&self) -> impl Iterator<Item = (usize, &StoredVolume)> {
        self.volumes.iter().enumerate().filter(|(_, volume)| {
            volume.kind == VolumeKind::Folder && !volume.read_only && !volume.is_detached
        })
    }

    /// The argv that runs `line` in the workspace's shell.
    pub fn shell_argv(&self, line: impl Into<Text>) -> Vec<Text> {
        vec![(&self.shell).into(), "-c".into(), line.into()]
    }

    /// Builds the command that runs `argv` in the workspace `name`. Settings in `exec` override the workspace's.
    pub fn command(
        &self,
        name: &str,
        argv: &[Text],
        exec: &Exec,
        progress: &dyn base::Progress,
    ) -> Result<Command> {
        let terminal = exec.terminal.map(|_| ("TERM", "xterm"));
        let defaults =
            [("PATH", DEFAULT_PATH), ("HOSTNAME", self.hostname(name))].into_iter().chain(terminal);
        let trust = self.connectivity.trust_variables().map(|(name, value)| (name.into(), value.into()));
        let defaults = defaults.map(|(name, value)| (name.into(), value.into())).chain(trust);
        let stored = self.env.iter().map(|(name, value)| (name.bytes(), value.bytes()));
        let given = exec.environment.resolve(progress)?;
        self.safeguards.check_variables(&given)?;
        let given = given.values.into_iter().map(|(name, value)| (name.into_vec(), value.into_vec()));

        let cwd = match &exec.cwd {
            Some(cwd) => {
                let absolute = Path::new(&self.workdir).join(cwd).display().to_string();
                Some(guest_path("--cwd", absolute.as_str())?)
            }
            None => None,
        };

        Ok(Command {
            argv: argv.iter().map(Text::bytes).collect(),
            env: defaults.chain(stored).chain(given).collect(),
            user: exec.user.as_ref().unwrap_or(&self.user).clone(),
            make_workdir: cwd.is_none(),
            workdir: cwd.unwrap_or_else(|| self.workdir.clone()),
            stdin: exec.stdin,
            terminal: exec.terminal.map(|size| size.0),
            timeout: exec.timeout.map(|time| time.0).filter(|timeout| !timeout.is_zero()),
            attachment: exec.attachment,
            limits: self.safeguards.limits(),
        })
    }
}
