//! The [`Hypervisor`](crate::hypervisor::Hypervisor) of macOS 15 and later, on Apple Silicon.
//!
//! **It has been compiled, but never run.** The framework supplies the GIC and the timers, and leaves to us what
//! KVM does itself: decoding a trapped instruction, and starting and stopping processors. Those two parts make no
//! calls, and are tested on every system.

#[cfg(target_os = "macos")]
mod framework;
mod psci;
#[cfg(target_os = "macos")]
mod registers;
mod trap;
#[cfg(target_os = "macos")]
mod vcpu;
#[cfg(target_os = "macos")]
mod vm;

#[cfg(target_os = "macos")]
pub use self::{vcpu::HvfVcpu, vm::Hvf, vm::HvfVm};
