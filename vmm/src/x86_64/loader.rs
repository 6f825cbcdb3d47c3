//! Prepares memory for Linux's 64-bit entry (the kernel's `Documentation/arch/x86/boot.rst`).

use std::ops::Range;

use devices::Memory;
use devices::virtio::mmio::WINDOW_LEN;
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{Address, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::mp_table;
use crate::{Boot, Error, memory};

// Boot structures, all in the first 640 KiB.
const GDT_START: u64 = 0x500;
const BOOT_PARAMS: u64 = 0x7000;
const PAGE_TABLES: u64 = 0x9000;
const COMMAND_LINE: u64 = 0x2_0000;
const MP_TABLE: u64 = 0x9_f000;

/// From the MP table up to here is not RAM on a PC.
const KERNEL_FLOOR: u64 = 0x10_0000;

/// Where a kernel of the usual configuration is, with its initramfs after it.
const KERNEL: Range<u64> = 16 << 20..34 << 20;

/// The part of `KERNEL` that is all code. The rest has large gaps, which huge pages would make resident.
pub const KERNEL_CODE: Range<u64> = 16 << 20..22 << 20;

const E820_RAM: u32 = 1;
const PAGE: u64 = 0x1000;

/// The boot protocol wants flat 64-bit code at selector 0x10 and flat data at 0x18.
pub const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

/// The first vCPU's state on entry to the kernel, in long mode.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Entry {
    /// The kernel's first instruction.
    pub rip: u64,
    /// The address of `boot_params`.
    pub rsi: u64,
    /// The root of page tables that map the first GiB one to one.
    pub cr3: u64,
    /// The address of the descriptor table.
    pub gdt: u64,
}

pub fn check_kernel_header(header: &[u8; 64], file_len: u64) -> Result<(), Error> {
    const ET_EXEC: [u8; 2] = [2, 0];
    const EM_X86_64: [u8; 2] = [62, 0];
    let is_elf = header.starts_with(b"\x7fELF");
    if header[56..60] == *b"ARM\x64" || is_elf && header[18..20] != EM_X86_64 {
        Err(Error::Kernel("it is for another architecture than x86-64".into()))
    } else if !is_elf {
        Err(Error::Kernel("it is not an uncompressed ELF vmlinux".into()))
    } else if header[16..18] != ET_EXEC {
        Err(Error::Kernel("it is a program or a library, not a vmlinux".into()))
    } else if header[40..48].try_into().map(u64::from_le_bytes).is_ok_and(|sections| sections > file_len) {
        Err(Error::Kernel("its file is cut short".into()))
    } else {
        Ok(())
    }
}

/// Writes the kernel and all that it expects to find, for a machine with this many virtio `devices`.
pub fn load(memory: &Memory, boot: &Boot, devices: usize) -> Result<Entry, Error> {
    // The guest's two clocks are restored one after the other, which its watchdog would take for a fault.
    let mut command_line = format!("{} tsc=nowatchdog", boot.command_line);
    for (address, line) in super::slots().take(devices) {
        command_line += &format!(" virtio_mmio.device={WINDOW_LEN}@{address:#x}:{line}");
    }
    crate::boot::check_command_line(&command_line)?;

    memory::expect_dense_use(memory, KERNEL);

    let kernel =
        Elf::load(memory, None, &mut &boot.kernel, Some(GuestAddress(KERNEL_FLOOR))).map_err(|error| {
            Error::Kernel(format!("it is damaged, or too large for {} MiB: {error}", boot.memory_mib))
        })?;

    // The kernel reserves its own image up to a 2 MiB boundary.
    let initramfs = kernel.kernel_end.next_multiple_of(2 << 20);
    let write =
        |address, bytes: &[u8]| memory.write_slice(bytes, GuestAddress(address)).map_err(|_| boot.no_room());
    write(initramfs, &boot.initramfs)?;
    write(COMMAND_LINE, command_line.as_bytes())?;
    write(GDT_START, &GDT.map(u64::to_le_bytes).concat())?;
    for (address, entries) in page_tables() {
        write(address, &entries.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>())?;
    }
    // Linux searches for the pointer from address 0, remapping memory at every step.
    write(0, &mp_table::floating_pointer(MP_TABLE as u32))?;
    write(MP_TABLE, &mp_table::configuration(boot.cpus))?;
    write(
        BOOT_PARAMS,
        vm_memory::ByteValued::as_slice(&parameters(memory, initramfs, boot.initramfs.len())),
    )?;
    Ok(Entry { rip: kernel.kernel_load.raw_value(), rsi: BOOT_PARAMS, cr3: PAGE_TABLES, gdt: GDT_START })
}

/// Three levels that map the first GiB with 2 MiB pages.
fn page_tables() -> [(u64, Vec<u64>); 3] {
    const PRESENT_WRITABLE: u64 = 0b11;
    const LARGE: u64 = 1 << 7;
    let [top, middle, bottom] = [0, 1, 2].map(|level| PAGE_TABLES + level * PAGE);
    [
        (top, vec![middle | PRESENT_WRITABLE]),
        (middle, vec![bottom | PRESENT_WRITABLE]),
        (bottom, (0..512).map(|page| page << 21 | LARGE | PRESENT_WRITABLE).collect()),
    ]
}

fn parameters(memory: &Memory, initramfs: u64, initramfs_len: usize) -> boot_params {
    let mut params = boot_params::default();
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = COMMAND_LINE as u32;
    params.hdr.ramdisk_image = initramfs as u32;
    params.hdr.ramdisk_size = initramfs_len as u32;

    let regions =
        memory.iter().map(|region| (region.start_addr().0.max(KERNEL_FLOOR), region.last_addr().0 + 1));
    for (index, (start, end)) in [(0, MP_TABLE)].into_iter().chain(regions).enumerate() {
        params.e820_table[index] = boot_e820_entry { addr: start, size: end - start, r#type: E820_RAM };
        params.e820_entries += 1;
    }
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_map_steps_over_the_registers_below_4_gib() {
        let params = parameters(&memory::allocate(crate::arch::ram_ranges(5 << 30)).unwrap(), 0, 0);
        let table = params.e820_table;
        let map: Vec<_> =
            table[..params.e820_entries.into()].iter().map(|e| (e.addr, e.addr + e.size)).collect();
        assert_eq!(map, [(0, 0x9_f000), (1 << 20, 3 << 30), (4 << 30, 6 << 30)]);
    }
}
