//! The interface between the VMM and a hypervisor.
//!
//! It asks for no more than both KVM and Hypervisor.framework give: a vCPU is made on the thread
//! that runs it, interrupts are raised by a call, and doorbells in the kernel are optional.

use std::os::fd::BorrowedFd;

use devices::{Memory, Saved};

use crate::Error;
pub use crate::arch::Entry;

/// A way to make virtual machines.
pub trait Hypervisor {
    /// The hypervisor's VM type.
    type Vm: Vm;

    /// Makes a machine with this memory, an interrupt controller, and room for `cpus` vCPUs.
    fn create_vm(self, memory: &Memory, cpus: u8) -> Result<Self::Vm, Error>;
}

/// One machine's memory map and interrupt controller.
pub trait Vm: Send + Sync + 'static {
    /// The hypervisor's vCPU type.
    type Vcpu: Vcpu;

    /// Makes vCPU number `index`, to be run by the calling thread only.
    fn create_vcpu(&self, index: u8, origin: Origin) -> Result<Self::Vcpu, Error>;

    /// Called once the VM has all its vCPUs, before any of them runs.
    fn complete(&self) -> Result<(), Error> {
        Ok(())
    }

    /// The state of its interrupt controller and its clock. No vCPU may be running.
    fn save(&self) -> Result<Saved, Error>;

    /// Restores what [`save`](Self::save) returned, once the VM has all its vCPUs.
    fn restore(&self, saved: Saved) -> Result<(), Error>;

    /// Sends an edge on an interrupt line.
    fn interrupt(&self, line: u32);

    /// Offers to turn writes at `address` into writes to the eventfd `doorbell` with no exit. If
    /// the hypervisor cannot, they arrive as [`Exit::Write`].
    fn bind_doorbell(&self, _address: u64, _doorbell: BorrowedFd<'_>) -> Result<(), Error> {
        Ok(())
    }
}

/// How a vCPU starts.
#[derive(Debug)]
#[non_exhaustive]
pub enum Origin {
    /// It enters the kernel.
    Entry(Entry),
    /// It waits for the guest to wake it.
    Reset,
    /// It is restored from what [`Vcpu::save`] returned.
    Saved(Saved),
}

/// One virtual processor.
pub trait Vcpu {
    /// Runs the guest until it needs the VMM.
    fn run(&mut self) -> Result<Exit<'_>, Error>;

    /// Finishes restoring an [`Origin::Saved`] vCPU. It is called for each vCPU in turn, once they all exist.
    fn settle(&mut self) -> Result<(), Error>;

    /// Offers to enter these runs of guest addresses, each a start and an end, in the page tables that all the vCPUs
    /// share. What the hypervisor does not enter now, it enters when the guest first touches it.
    fn map_ahead(&mut self, _runs: &[(u64, u64)]) {}

    /// Returns the vCPU's state for a snapshot. Its last run must have ended in [`Exit::Kicked`].
    fn save(&self) -> Result<Saved, Error>;

    /// A function for other threads. It makes the current or next [`run`](Self::run) return
    /// [`Exit::Kicked`], and does nothing once the vCPU is gone.
    fn kicker(&self) -> Kicker;
}

/// See [`Vcpu::kicker`].
pub type Kicker = Box<dyn Fn() + Send + Sync>;

/// The address space of a device register.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Space {
    /// Guest physical memory (MMIO).
    Memory,
    /// x86 I/O ports.
    Port,
}

/// Why a vCPU left the guest.
#[derive(Debug)]
#[non_exhaustive]
pub enum Exit<'a> {
    /// It is reading a register. Fill the bytes before running it again.
    Read(Space, u64, &'a mut [u8]),
    /// It wrote a register.
    Write(Space, u64, &'a [u8]),
    /// It was kicked, or left for no reason that needs handling.
    Kicked,
    /// The guest powered off or reset.
    Stopped,
}
