//! The machine, and what its vCPUs share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use devices::{Memory, Saved, json};
use parking_lot::{Condvar, Mutex};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::HvfVcpu;
use super::framework::{Machine, mach_absolute_time};
use super::psci::Power;
use super::registers::VcpuState;
use crate::error::During;
use crate::hypervisor::{Hypervisor, Origin, Vm};
use crate::{Error, Snapshot, arch};

/// Hypervisor.framework. A process can have one machine at a time, if its program is signed with the entitlement
/// `com.apple.security.hypervisor`.
#[derive(Debug)]
pub struct Hvf(Option<Machine>);

impl Hvf {
    /// Checks that this Mac has the framework. This makes no machine, and so takes no entitlement.
    pub fn open() -> Result<Self, Error> {
        (base::os::host::number(c"kern.hv_support") != 0).then_some(Self(None)).ok_or(Error::HvfUnavailable)
    }

    /// Creates the machine now, with room for this much memory, so that the process can then enter its sandbox.
    pub fn create_machine(self, memory_mib: u32) -> Result<Self, Error> {
        Machine::new(memory_mib).map(Some).map(Self)
    }

    /// Fails if this host's processor is not like the one that the guest in `snapshot` ran on.
    pub fn check(self, snapshot: &Snapshot) -> Result<(), Error> {
        snapshot.state.vcpus.iter().try_for_each(|saved| VcpuState::parse(saved).map(drop))
    }
}

impl Hypervisor for Hvf {
    type Vm = HvfVm;

    fn create_vm(self, memory: &Memory, cpus: u8) -> Result<HvfVm, Error> {
        let board = Board {
            cpus: Mutex::new((0..cpus).map(|index| (arch::affinity(index), Power::Off)).collect()),
            changed: Condvar::new(),
            counter_offset: mach_absolute_time().into(),
        };
        let memory_mib = (memory.iter().map(GuestMemoryRegion::len).sum::<u64>() >> 20) as u32;
        let mut machine = self.0.map_or_else(|| Machine::new(memory_mib), Ok)?;
        machine.map(memory).during("give the guest its memory")?;
        Ok(HvfVm { machine: machine.into(), board: board.into() })
    }
}

/// A machine in Hypervisor.framework.
#[derive(Debug)]
pub struct HvfVm {
    machine: Arc<Machine>,
    board: Arc<Board>,
}

#[derive(Debug)]
pub(super) struct Board {
    /// Each vCPU's affinity and power state.
    pub cpus: Mutex<Vec<(u64, Power)>>,
    /// Wakes the vCPUs that are off, after a change of power or a kick.
    pub changed: Condvar,
    /// Each vCPU takes this before it first runs.
    pub counter_offset: AtomicU64,
}

impl Vm for HvfVm {
    type Vcpu = HvfVcpu;

    fn create_vcpu(&self, index: u8, origin: Origin) -> Result<HvfVcpu, Error> {
        HvfVcpu::new(self.machine.clone(), self.board.clone(), index, origin)
    }

    fn save(&self) -> Result<Saved, Error> {
        let gic = BASE64_STANDARD.encode(self.machine.gic().during("save the interrupt controller")?);
        let counter = mach_absolute_time().wrapping_sub(self.board.counter_offset.load(Ordering::SeqCst));
        Ok(json!({ "gic": gic, "counter": counter }))
    }

    fn restore(&self, saved: Saved) -> Result<(), Error> {
        let gic = saved["gic"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
        let (gic, counter) =
            gic.zip(saved["counter"].as_u64()).ok_or(Error::Snapshot("it was not saved on a Mac".into()))?;
        self.board.counter_offset.store(mach_absolute_time().wrapping_sub(counter), Ordering::SeqCst);
        self.machine.set_gic(&gic).map_err(|error| Error::Snapshot(error.to_string()))
    }

    fn interrupt(&self, line: u32) {
        // This fails only for an interrupt that the GIC does not have.
        let _ = self.machine.raise(arch::FIRST_SHARED_INTERRUPT + line);
    }
}
