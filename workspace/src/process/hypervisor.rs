//! The hypervisor, on its way from a caller to the machine, which can open nothing.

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

    pub fn open(&self) -> Result<Native> {
        crate::error::Cannot::cannot(self.try_clone(), "copy a descriptor").map(|copy| copy.device.0.into())
    }
}

/// macOS's has no descriptor.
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

    pub fn open(&self) -> Result<Native> {
        Ok(Native::open()?)
    }
}
