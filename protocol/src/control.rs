//! The control connection: [`Hello`], then [`Request`]s, each answered by one [`Reply`].

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Init's first message. Its encoding never changes, so any two builds can compare versions.
///
/// Init sends it before it knows anything about the workspace it will run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The sender's [`VERSION`](crate::VERSION).
    pub version: u32,
}

/// From the host to init.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Does all that can be done before the guest knows its workspace. It touches no disk's contents.
    Prepare(Option<Network>),
    /// Turns a prepared guest into a workspace, or one that was saved as a workspace into another.
    Configure(Box<Configuration>),
    /// Ends every process and leaves the disks whole. After the reply, the host cuts the power.
    Shutdown {
        /// The Linux number of the signal that asks processes to end.
        signal: i32,
        /// How long they have before they are killed.
        grace: Duration,
    },
    /// Mounts a prepared guest's root, which is all that can be done for an image with no workspace. It is sent only
    /// to a guest that this build has booted, and runs nothing of the image's.
    MountRoot {
        /// See [`Configuration::image_disk`].
        image_disk: String,
        /// See [`Configuration::writable_disk`].
        writable_disk: String,
        /// Its network, as it was prepared.
        network: Option<Network>,
        /// The host's wall clock, for the times of the files that this makes.
        now: SystemTime,
    },
}

/// What makes one guest differ from another. It may hold secrets, and so has no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct Configuration {
    /// The guest's host name.
    pub hostname: String,
    /// The host's wall clock.
    pub now: SystemTime,
    /// Fresh entropy for the kernel's generator.
    pub seed: [u8; 32],
    /// Whether the host will take over an [own command](crate::exec::Attachment::Own) that is running.
    pub runs_workload: bool,
    /// The serial number of the read-only disk that holds the image.
    pub image_disk: String,
    /// The serial number of the disk that takes the guest's writes.
    pub writable_disk: String,
    /// The length of that disk in bytes, if its filesystem may be shorter and should grow.
    pub grow_to: Option<u64>,
    /// Other disks, in the order to mount them.
    pub volumes: Vec<Volume>,
    /// The folder that commands run in, to be created if it is missing.
    pub workdir: String,
    /// The `USER[:GROUP]` to create it for.
    pub user: String,
    /// Its network, as it was prepared.
    pub network: Option<Network>,
    /// Certificate authorities to trust besides the image's, as PEM. They replace the last boot's.
    pub authorities: String,
    /// Files for [`SECRETS_DIR`], by name. They replace any that are there.
    pub secrets: Vec<(String, Vec<u8>)>,
    /// The init of the first release ignores these. They never change for a guest that has been saved.
    #[serde(default, deserialize_with = "crate::appended")]
    pub extras: Extras,
    /// Whether init reports the steps of this request and of later ones, each as stderr data before the reply.
    #[serde(default, deserialize_with = "crate::appended")]
    pub sends_log: bool,
    /// The command that starts Docker's daemon. Init replies once that answers. A restored guest has it running.
    #[serde(default, deserialize_with = "crate::appended")]
    pub dockerd: Option<crate::exec::Command>,
}

/// Host names and in-memory filesystems, besides those that every guest has.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Extras {
    /// Names for `/etc/hosts`, and their addresses.
    pub hosts: Vec<(String, IpAddr)>,
    /// Filesystems to mount.
    pub tmpfs: Vec<Tmpfs>,
    /// The size of `/dev/shm` in bytes, instead of half the memory.
    pub shm_size: Option<u64>,
}

/// An in-memory filesystem to mount inside the root.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Tmpfs {
    /// Where to mount it.
    pub mountpoint: String,
    /// Its options as tmpfs(5) has them, such as `size=4096,mode=1777`.
    pub options: String,
    /// Whether it must not be written.
    pub read_only: bool,
    /// Whether programs on it can be run.
    pub allows_exec: bool,
    /// Whether setuid and setgid bits on it count.
    pub allows_suid: bool,
    /// Whether device nodes on it can be opened.
    pub allows_devices: bool,
}

/// The settings of a guest's one network device.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Network {
    /// The guest's address.
    pub address: Ipv4Addr,
    /// The mask of its network.
    pub netmask: Ipv4Addr,
    /// Its router and name server.
    pub gateway: Ipv4Addr,
    /// The largest packet.
    pub mtu: u16,
}

/// An ext4 disk to mount inside the root.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Volume {
    /// The disk's serial number.
    pub disk: String,
    /// The folder or the one file of it to show. For a disk of the user's own this is empty, and all is shown.
    pub folder: String,
    /// Where to show it.
    pub mountpoint: String,
    /// Whether it must not be written.
    pub read_only: bool,
    /// Whether it is a copy of a host's folder, whose files belong to [`Configuration::user`].
    pub is_copied_folder: bool,
}

impl Volume {
    /// Whether the host made its filesystem. Init grows those to fill their disks, and leaves a user's as it is.
    pub fn is_managed(&self) -> bool {
        !self.folder.is_empty()
    }
}

/// Init's answer to a [`Request`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    /// Success, or the reason for failure.
    pub outcome: Result<(), String>,
    /// What this init can do.
    #[serde(default, deserialize_with = "crate::appended")]
    pub features: crate::Features,
    /// What the failure was about, if the host has a remedy of its own for that.
    #[serde(default, deserialize_with = "crate::appended")]
    pub docker_failure: Option<DockerFailure>,
}

/// Why [`Configuration::dockerd`] did not come to answer.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum DockerFailure {
    /// The image does not have it.
    NotInstalled,
    /// It ended, or did not answer in time.
    NotReady,
}

impl std::fmt::Display for DockerFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::NotInstalled => "--docker needs dockerd",
            Self::NotReady => "dockerd did not start",
        })
    }
}

/// The folder of the writable disk that overlayfs lays over the image.
pub const UPPER_DIR: &str = "upper";

/// The folder of the writable disk that overlayfs keeps for itself.
pub const WORK_DIR: &str = "work";

/// Where delivered secrets appear, in memory alone.
pub const SECRETS_DIR: &str = "/run/secrets";

/// The file that holds [`Configuration::authorities`] alone. `update-ca-certificates` reads it too.
pub const EXTRA_AUTHORITIES: &str = "/usr/local/share/ca-certificates/microagent.crt";

/// The file that holds them after the image's own.
pub const ALL_AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Where OpenSSL, curl, git, Python's requests and pip, AWS's tools, httplib2, Node and Deno look for CA
/// certificates.
pub const TRUST_VARIABLES: [(&str, &str); 8] = [
    ("SSL_CERT_FILE", ALL_AUTHORITIES),
    ("CURL_CA_BUNDLE", ALL_AUTHORITIES),
    ("GIT_SSL_CAINFO", ALL_AUTHORITIES),
    ("REQUESTS_CA_BUNDLE", ALL_AUTHORITIES),
    ("AWS_CA_BUNDLE", ALL_AUTHORITIES),
    ("HTTPLIB2_CA_CERTS", ALL_AUTHORITIES),
    ("NODE_EXTRA_CA_CERTS", EXTRA_AUTHORITIES),
    ("DENO_CERT", EXTRA_AUTHORITIES),
];
