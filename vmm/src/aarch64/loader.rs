//! Prepares memory for Linux's arm64 entry (the kernel's `Documentation/arch/arm64/booting.rst`).

use std::io::Seek;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use devices::Memory;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, ReadVolatile};

use super::{RAM_START, device_tree};
use crate::error::During;
use crate::{Boot, Error, memory};

const DEVICE_TREE: u64 = RAM_START;

/// The kernel must be at a multiple of 2 MiB, which is also the most that the device tree may take.
const KERNEL: u64 = RAM_START + (2 << 20);

/// The part of a kernel of the usual configuration that is code.
pub const KERNEL_CODE: Range<u64> = KERNEL..KERNEL + (6 << 20);

/// EL1 on its own stack, with every exception masked.
pub const ENTRY_PSTATE: u64 = 0x3c5;

/// A vCPU's state on entry to the kernel, with its MMU off.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Entry {
    /// The kernel's first instruction.
    pub pc: u64,
    /// The address of the device tree.
    pub x0: u64,
}

pub fn check_kernel_header(header: &[u8; 64], file_len: u64) -> Result<(), Error> {
    const EM_AARCH64: [u8; 2] = [183, 0];
    let (is_image, len_in_memory) =
        (header[56..60] == *b"ARM\x64", u64::from_le_bytes(header.as_chunks().0[2]));
    let fault = match header.starts_with(b"\x7fELF") {
        // The header does not give the file's length, but little of a kernel is zeros that the file leaves out.
        _ if is_image && file_len < len_in_memory / 2 => "it is cut short",
        _ if is_image => return Ok(()),
        true if header[18..20] != EM_AARCH64 => "it is for another architecture than arm64",
        _ => "it is not an uncompressed arch/arm64/boot/Image",
    };
    Err(Error::Kernel(fault.into()))
}

/// Writes the kernel and all that it expects to find, for a machine with this many virtio `devices`.
pub fn load(memory: &Memory, boot: &Boot, devices: usize) -> Result<Entry, Error> {
    crate::boot::check_command_line(&boot.command_line)?;
    let (mut file, mut fields) = (&boot.kernel, [[0; 8]; 3]);
    file.read_exact_at(fields.as_flattened_mut(), 0)
        .and_then(|()| file.rewind())
        .during("read the kernel")?;
    let ([_, offset, len_in_memory], len) =
        (fields.map(u64::from_le_bytes), file.metadata().during("read the kernel")?.len());

    let no_room = || boot.no_room();
    let pc = KERNEL.checked_add(offset).ok_or_else(no_room)?;
    let end = pc
        .checked_add(len.max(len_in_memory))
        .filter(|end| *end < memory.last_addr().0)
        .ok_or_else(no_room)?;
    let initramfs = end.next_multiple_of(64 << 10);
    let initramfs = initramfs..initramfs + boot.initramfs.len() as u64;
    memory::expect_dense_use(memory, KERNEL..initramfs.end.next_multiple_of(2 << 20));

    let mut place = memory.get_slice(GuestAddress(pc), len as usize).map_err(|_| no_room())?;
    file.read_exact_volatile(&mut place).map_err(std::io::Error::other).during("read the kernel")?;
    let write =
        |address, bytes: &[u8]| memory.write_slice(bytes, GuestAddress(address)).map_err(|_| no_room());
    write(initramfs.start, &boot.initramfs)?;
    let mut seed = [0; 64];
    getrandom::fill(&mut seed).during("seed the guest")?;
    let tree = device_tree::describe(boot, initramfs, devices, &seed);
    write(DEVICE_TREE, &tree.map_err(std::io::Error::other).during("describe the machine")?)?;
    Ok(Entry { pc, x0: DEVICE_TREE })
}
