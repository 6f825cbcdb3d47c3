//! A small virtual machine monitor. It boots an uncompressed Linux kernel directly, with no
//! firmware, ACPI or PCI, and gives it a serial console and virtio-mmio devices.
//!
//! ```no_run
//! use microagent_vmm::{Boot, MachineBuilder, kvm::Kvm};
//!
//! let kernel = std::fs::File::open("vmlinux")?;
//! let boot = Boot::new(kernel).initramfs(std::fs::read("initramfs.cpio")?).cpus(2).memory_mib(512);
//! let machine = MachineBuilder::new().device(devices::entropy::Entropy);
//! let (mut machine, _controls) = machine.boot(Kvm::open()?, boot, std::io::stdout())?;
//! machine.wait()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`MachineBuilder::boot`] drives any [`hypervisor`]. Where there is none, [`emulated`] serves the
//! same devices to QEMU's software CPU. A machine's [`Controls`] save a [`Snapshot`], from which
//! [`MachineBuilder::restore`] starts any number of others. [`confinement`] walls in the process that
//! does all this.

mod boot;
mod bus;
pub mod confinement;
pub mod console;
pub mod emulated;
mod error;
mod event_loop;
pub mod hypervisor;
pub mod kvm;
mod machine;
mod memory;
mod processors;
mod snapshot;
mod x86_64;

pub use boot::{Boot, MAX_CPUS, check_kernel};
pub use error::Error;
pub use machine::{Machine, MachineBuilder};
pub use snapshot::{Controls, Snapshot};
use x86_64 as arch;
