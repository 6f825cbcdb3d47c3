//! The arm64 machine: where things are, and how Linux is entered.

mod device_tree;
mod loader;

use devices::virtio::mmio::WINDOW_LEN;

pub use self::loader::{ENTRY_PSTATE, Entry, KERNEL_CODE, check_kernel_header, load};
use crate::hypervisor::Space;

/// A panic or a reboot ends the machine at once, through PSCI.
pub const COMMAND_LINE: &str = "console=ttyS0 panic=-1";

/// The serial port: its address space, address and interrupt line.
pub const SERIAL: (Space, u64, u32) = (Space::Memory, 0x0900_0000, 0);

/// The GICv3's base addresses. Hypervisor.framework takes 32 MiB for the redistributors, however many there are.
pub const DISTRIBUTOR: u64 = 0x0800_0000;
pub const REDISTRIBUTORS: u64 = 0x0c00_0000;
const REDISTRIBUTORS_LEN: u64 = 32 << 20;

/// The GIC's number for line 0. Those below it are private to each processor.
pub const FIRST_SHARED_INTERRUPT: u32 = 32;

const FIRST_SLOT: u64 = 0x1000_0000;
const RAM_START: u64 = 1 << 30;

/// The address and interrupt line of each virtio slot.
pub fn slots() -> impl ExactSizeIterator<Item = (u64, u32)> {
    (1..20).map(|line| (FIRST_SLOT + u64::from(line - 1) * WINDOW_LEN, line))
}

/// The start and length of each range that `len` bytes of RAM occupy.
pub fn ram_ranges(len: u64) -> impl Iterator<Item = (u64, u64)> {
    [(RAM_START, len)].into_iter()
}

/// A vCPU's address in `MPIDR_EL1`. The GIC can signal only 16 to a cluster.
pub fn affinity(index: u8) -> u64 {
    u64::from(index >> 4) << 8 | u64::from(index & 0xf)
}

/// The rate of the counter, in Hz. No hypervisor can change it for a guest.
#[expect(unsafe_code, reason = "a system register")]
pub fn counter_rate() -> u64 {
    let rate;
    // SAFETY: Linux and macOS let every process read this register, which touches no memory.
    unsafe { std::arch::asm!("mrs {}, cntfrq_el0", out(reg) rate, options(nomem, nostack)) };
    rate
}

/// Fails unless a guest that was saved with this [`counter_rate`] would keep time here.
pub fn check_counter_rate(saved: u64) -> Result<(), crate::Error> {
    let fault = || crate::Error::Snapshot(format!("this processor cannot run its clock at {saved} Hz"));
    (saved == counter_rate()).then_some(()).ok_or_else(fault)
}
