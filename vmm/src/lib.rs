//! A small virtual machine monitor. It boots an uncompressed Linux kernel directly, with no
//! firmware, ACPI or PCI, and gives it a serial console and virtio-mmio devices.
//!
//! ```no_run
//! # use devices as microagent_devices;
//! use microagent_vmm::{Boot, MachineBuilder, Native};
//!
//! let kernel = std::fs::File::open("vmlinux")?;
//! let boot = Boot::new(kernel).initramfs(std::fs::read("initramfs.cpio")?).cpus(2).memory_mib(512);
//! let machine = MachineBuilder::new().device(microagent_devices::entropy::Entropy::default());
//! let (mut machine, _controls) = machine.boot(Native::open()?, boot, std::io::stdout())?;
//! machine.wait()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A machine's [`Controls`] save a [`Snapshot`], from which [`MachineBuilder::restore`] starts any number of others.
//!
//! The modules that are hidden here serve the `microagent` crate, and may change. `hypervisor` has the traits
//! that `kvm` and `hvf` implement, and `emulated` serves the same devices to QEMU's software CPU.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod boot;
mod builder;
mod bus;
pub mod confinement;
pub mod console;
mod device_threads;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod emulated;
mod error;
#[cfg(any(target_os = "macos", test))]
#[doc(hidden)]
pub mod hvf;
#[doc(hidden)]
pub mod hypervisor;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod kvm;
mod machine;
mod memory;
mod processors;
mod snapshot;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64 as arch;
pub use boot::{Boot, MAX_CPUS, check_kernel};
pub use builder::MachineBuilder;
pub use error::Error;
/// This system's hypervisor.
#[cfg(target_os = "macos")]
#[doc(inline)]
pub use hvf::Hvf as Native;
/// This system's hypervisor.
#[cfg(target_os = "linux")]
#[doc(inline)]
pub use kvm::Kvm as Native;
pub use machine::Machine;
pub use snapshot::{Controls, Snapshot};
#[cfg(target_arch = "x86_64")]
use x86_64 as arch;
