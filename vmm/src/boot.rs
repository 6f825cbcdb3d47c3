//! What to boot, and on how large a machine.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::{Error, arch};

/// The most vCPUs in one machine.
pub const MAX_CPUS: u8 = 64;

/// A kernel, and the CPUs and memory to run it on.
#[derive(Debug)]
pub struct Boot {
    pub(crate) kernel: File,
    pub(crate) initramfs: Cow<'static, [u8]>,
    pub(crate) command_line: String,
    pub(crate) cpus: u8,
    pub(crate) memory_mib: u32,
}

impl Boot {
    /// Boots an uncompressed `kernel` on one vCPU with 256 MiB.
    pub fn new(kernel: File) -> Self {
        Self {
            kernel,
            initramfs: Cow::default(),
            command_line: arch::COMMAND_LINE.into(),
            cpus: 1,
            memory_mib: 256,
        }
    }

    /// Sets the cpio archive that holds `/init`.
    pub fn initramfs(self, initramfs: impl Into<Cow<'static, [u8]>>) -> Self {
        Self { initramfs: initramfs.into(), ..self }
    }

    /// Adds to the kernel's command line.
    pub fn arguments(self, arguments: &str) -> Self {
        Self { command_line: format!("{} {arguments}", self.command_line), ..self }
    }

    /// Sets the number of vCPUs, from 1 to [`MAX_CPUS`].
    pub fn cpus(self, cpus: u8) -> Self {
        Self { cpus, ..self }
    }

    /// Sets the size of memory.
    pub fn memory_mib(self, memory_mib: u32) -> Self {
        Self { memory_mib, ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if !(1..=MAX_CPUS).contains(&self.cpus) {
            return Err(Error::Unsupported(format!(
                "a machine has 1 to {MAX_CPUS} vCPUs, not {}",
                self.cpus
            )));
        }
        check_kernel(&self.kernel)
    }

    pub(crate) fn no_room(&self) -> Error {
        Error::Unsupported(format!("{} MiB cannot hold the kernel and its initramfs", self.memory_mib))
    }
}

pub(crate) fn check_command_line(line: &str) -> Result<(), Error> {
    /// `COMMAND_LINE_SIZE`, which counts the final NUL.
    const MAX_LEN: usize = 2048;
    if line.len() >= MAX_LEN {
        return Err(Error::Unsupported(format!("the kernel's command line must be under {MAX_LEN} bytes")));
    }
    Ok(())
}

/// Checks from its header that `kernel` is of the kind that this host boots.
pub fn check_kernel(kernel: &File) -> Result<(), Error> {
    let mut header = [0; 64];
    let read = kernel.read_exact_at(&mut header, 0).and_then(|()| kernel.metadata());
    let metadata = read.map_err(|error| Error::Kernel(format!("its header is unreadable: {error}")))?;
    arch::check_kernel_header(&header, metadata.len())
}
