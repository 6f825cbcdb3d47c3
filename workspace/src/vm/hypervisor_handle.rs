//! The hypervisor handle that a caller passes to the machine process, which can open nothing itself.

use std::io;

use serde::{Deserialize, Serialize};
use vmm::Native;

use crate::Result;

#[cfg(target_os = "linux")]
#[derive(Serialize, Deserialize)]
pub struct Hypervisor {
    device: super::channel::Fd,
}

#[cfg(target_os = "linux")]
impl Hypervisor {
    pub fn new(kvm: Native) -> Self {
        Self { device: kvm.into() }
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { device: self.device.0.try_clone()?.into() })
    }

    /// The machine calls this before it confines itself.
    pub fn open(self, _memory_mib: u32) -> Result<Native> {
        Ok(self.device.0.into())
    }
}

/// Hypervisor.framework has no descriptor to pass.
#[cfg(target_os = "macos")]
#[derive(Serialize, Deserialize)]
pub struct Hypervisor {}

#[cfg(target_os = "macos")]
impl Hypervisor {
    pub fn new(_: Native) -> Self {
        Self {}
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {})
    }

    /// The machine calls this before it enters its sandbox, since Apple does not say what `hv_vm_create` opens.
    pub fn open(self, memory_mib: u32) -> Result<Native> {
        Ok(Native::open()?.create_machine(memory_mib)?)
    }
}
