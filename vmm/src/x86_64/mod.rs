//! The x86-64 machine: where things are, and how Linux is entered.

mod loader;
mod mp_table;

use devices::virtio::mmio::WINDOW_LEN;

pub use self::loader::{Entry, GDT, KERNEL_CODE, check_kernel_header, load};
use crate::hypervisor::Space;

/// A panic or a reboot ends the machine at once, by a triple fault.
pub const COMMAND_LINE: &str = "console=ttyS0 reboot=t panic=-1";

/// COM1: its address space, address and interrupt line.
pub const SERIAL: (Space, u64, u32) = (Space::Port, 0x3f8, 4);

/// RAM stops here to leave room for registers, and carries on from 4 GiB.
const LOW_MEMORY_END: u64 = 3 << 30;
const HIGH_MEMORY_START: u64 = 4 << 30;

const FIRST_SLOT: u64 = 0xd000_0000;
const IO_APIC: u32 = 0xfec0_0000;
const IO_APIC_LINES: u8 = 24;
const LOCAL_APIC: u32 = 0xfee0_0000;

/// Three pages that Intel processors need for themselves, clear of RAM and registers.
pub const TSS: usize = 0xfffb_d000;

/// The address and interrupt line of each virtio slot. Lines below 5 belong to PC devices.
pub fn slots() -> impl ExactSizeIterator<Item = (u64, u32)> {
    (5..u32::from(IO_APIC_LINES)).map(|line| (FIRST_SLOT + u64::from(line - 5) * WINDOW_LEN, line))
}

/// The start and length of each range that `len` bytes of RAM occupy.
pub fn ram_ranges(len: u64) -> impl Iterator<Item = (u64, u64)> {
    let low = len.min(LOW_MEMORY_END);
    [(0, low), (HIGH_MEMORY_START, len - low)].into_iter().filter(|(_, len)| *len > 0)
}
