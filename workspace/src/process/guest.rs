//! How the host boots our init, and what it says to it.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use protocol::control::{Configuration, Hello, Reply, Request};
use protocol::frame::{self, Receiver};

use crate::{Error, ErrorKind, Resources, Result};

pub const IMAGE_SERIAL: &str = "image";
pub const WRITABLE_SERIAL: &str = "writable";

const INITRAMFS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/initramfs.cpio"));

/// Each byte on the console costs VM exits, and each ordinary RCU grace period costs timer ticks.
const KERNEL_ARGUMENTS: &str = "quiet rcupdate.rcu_expedited=1";

pub fn boot(kernel: File, resources: Resources) -> vmm::Boot {
    let boot = vmm::Boot::new(kernel).initramfs(INITRAMFS).arguments(KERNEL_ARGUMENTS);
    boot.cpus(resources.cpus).memory_mib(resources.memory_mib)
}

/// The host's end of init's control connection. An I/O error from it means that the guest is
/// ending, and the reason comes from elsewhere.
pub struct Init(Receiver<UnixStream>);

impl Init {
    pub fn new(connection: UnixStream) -> Self {
        Self(Receiver::new(connection))
    }

    pub fn await_greeting(&mut self) -> std::io::Result<Result<()>> {
        let Hello { version } = self.0.message()?;
        let message =
            format!("the guest's init speaks protocol {version}, and this host speaks {}", protocol::VERSION);
        let mismatch =
            || Error::new(ErrorKind::Unsupported, message, "Use a kernel with no init of its own built in.");
        Ok((version == protocol::VERSION).then_some(()).ok_or_else(mismatch))
    }

    pub fn configure(&mut self, hostname: String) -> std::io::Result<Result<()>> {
        let (image_disk, writable_disk) = (IMAGE_SERIAL.into(), WRITABLE_SERIAL.into());
        let configuration = Configuration { hostname, now: SystemTime::now(), image_disk, writable_disk };
        frame::send(self.0.source(), &Request::Configure(configuration))?;
        let remedy = "The image's cached disk may be damaged: delete it from images/disks in the state directory. \
                      A kernel given with --kernel needs ext4 and overlayfs.";
        let reply: Reply = self.0.message()?;
        Ok(reply.map_err(|reason| {
            Error::invalid(format!("the guest could not set up its root: {reason}"), remedy)
        }))
    }
}
