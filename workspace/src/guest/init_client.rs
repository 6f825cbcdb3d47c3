//! The boot configuration for our init, and the control connection to it.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::SystemTime;

use base::{Digest, debug_log};
use protocol::Features;
use protocol::control::{Configuration, DockerFailure, Hello, Network, Reply, Request};
use protocol::frame::{self, Frame, Receiver};

use crate::config::Resources;
use crate::{Error, ErrorKind, Result};

pub const IMAGE_SERIAL: &str = "image";
pub const WRITABLE_SERIAL: &str = "writable";

const INITRAMFS: &[u8] = include_bytes!(concat!(env!("EMBEDDED"), "/initramfs.cpio"));

/// Each byte on the console costs VM exits, and each ordinary RCU grace period costs timer ticks. The dummy
/// driver would add a network device that nobody asked for. Interrupts go to the vCPU that init keeps to.
const KERNEL_ARGUMENTS: &str = "quiet rcupdate.rcu_expedited=1 dummy.numdummies=0 irqaffinity=0";

/// The most log lines that init may send before a reply. It is not trusted, and must not fill the log.
const MAX_LOG_LINES: usize = 200;

/// A way to reach a running guest's ports.
pub trait Guest: Send + Sync {
    /// A connection that the guest refuses reads as closed.
    fn open(&self, port: u32) -> Result<UnixStream>;

    /// Says why a connection failed with `error`.
    fn explain(&self, error: &io::Error) -> Error;

    /// What its init can do.
    fn features(&self) -> Result<Features>;

    /// Has a cancellation cut `connection`, if the caller can cancel.
    fn watch(&self, _connection: &Arc<UnixStream>) -> Result<()> {
        Ok(())
    }
}

/// The hash of the init that this program boots.
pub fn init_sha256() -> Digest {
    env!("INIT_SHA256").parse().expect("the build script prints a hash")
}

pub fn boot_config(kernel: File, resources: Resources) -> vmm::Boot {
    let boot = vmm::Boot::new(kernel).initramfs(INITRAMFS).arguments(KERNEL_ARGUMENTS);
    boot.cpus(resources.cpus.try_into().unwrap_or(u8::MAX)).memory_mib(resources.memory_mib)
}

/// The host's end of init's control connection. An I/O error from it means that the guest is
/// ending, and the reason comes from elsewhere.
pub struct Init(Receiver<UnixStream>);

impl Init {
    pub fn new(connection: UnixStream) -> Self {
        Self(Receiver::new(connection))
    }

    pub fn await_hello(&mut self) -> io::Result<Result<()>> {
        let Hello { version } = self.0.message()?;
        if version == protocol::VERSION {
            return Ok(Ok(()));
        }
        let message =
            format!("the guest's init speaks protocol {version}, and this host speaks {}", protocol::VERSION);
        Ok(Err(Error::new(ErrorKind::Unsupported, message, "Use a kernel with no init of its own built in.")))
    }

    pub fn prepare(&mut self, network: Option<Network>) -> io::Result<Result<Features>> {
        frame::send(self.0.source(), &Request::Prepare(network))?;
        self.await_reply(
            "the guest could not prepare itself",
            "A kernel given with --kernel needs virtio-net and cgroups.",
        )
    }

    pub fn mount_root(&mut self, network: Option<Network>) -> io::Result<Result<Features>> {
        let (image_disk, writable_disk) = (IMAGE_SERIAL.into(), WRITABLE_SERIAL.into());
        frame::send(
            self.0.source(),
            &Request::MountRoot { image_disk, writable_disk, network, now: SystemTime::now() },
        )?;
        self.await_reply("the guest could not mount its root", "Remove the image, and fetch it again.")
    }

    pub fn configure(&mut self, mut configuration: Configuration) -> io::Result<Result<Features>> {
        getrandom::fill(&mut configuration.seed)?;
        configuration.now = SystemTime::now();
        configuration.sends_log = debug_log::is_on();
        frame::send(self.0.source(), &Request::Configure(configuration.into()))?;
        self.await_reply(
            "the guest could not set itself up",
            "Check any disk that you attached. If the image's cached disk is damaged, remove the image and fetch it \
             again. A kernel given with --kernel needs ext4 and overlayfs.",
        )
    }

    /// Blocks until init says that it has shut down.
    pub fn await_shutdown(&mut self) -> io::Result<Result<Features>> {
        self.await_reply(
            "the guest could not shut down",
            "Start it again. Writes that it had not synced may be lost.",
        )
    }

    /// Waits for init's reply. Log lines that come before it go to the diagnostic log.
    fn await_reply(&mut self, failure: &str, remedy: &str) -> io::Result<Result<Features>> {
        for _ in 0..=MAX_LOG_LINES {
            match self.0.receive()?.ok_or(io::ErrorKind::UnexpectedEof)? {
                Frame::Data(_) => debug_log::relay("init", &String::from_utf8_lossy(self.0.data())),
                Frame::Message(Reply { outcome: Ok(()), features, .. }) => return Ok(Ok(features)),
                Frame::Message(Reply { outcome: Err(reason), docker_failure: Some(failure), .. }) => {
                    return Ok(Err(Error::invalid(reason, docker_remedy(failure))));
                }
                Frame::Message(Reply { outcome: Err(reason), .. }) => {
                    return Ok(Err(Error::invalid(format!("{failure}: {reason}"), remedy)));
                }
            }
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, "init sent too many lines for the log"))
    }
}

fn docker_remedy(failure: DockerFailure) -> &'static str {
    match failure {
        DockerFailure::NotInstalled => {
            "Use the image local/docker, which `microagent setup --image docker` makes, or another that has Docker, \
             such as docker:dind."
        }
        DockerFailure::NotReady => {
            "Check /etc/docker/daemon.json, --memory and --size-mib. A kernel of your own needs Docker's options."
        }
    }
}
