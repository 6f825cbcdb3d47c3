//! The KVM [`Hypervisor`].

mod cpuid;
mod requests;
mod state;
mod vcpu;
mod x86_64;

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use devices::{Memory, Saved, json};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

pub(crate) use self::requests::REQUESTS;
use self::state::VmState;
pub use self::vcpu::KvmVcpu;
use self::x86_64::Processors;
use crate::error::During;
use crate::hypervisor::{Hypervisor, Origin, Vm};
use crate::{Error, Snapshot};

/// An open `/dev/kvm`. It converts to and from a descriptor, so that one process can open it for
/// another that opens nothing.
#[derive(Debug)]
pub struct Kvm(OwnedFd);

impl Kvm {
    /// Opens KVM if it can run Linux on this host. This takes microseconds: it makes no machine.
    pub fn open() -> Result<Self, Error> {
        x86_64::check_host()?;
        let device = std::fs::File::options().read(true).write(true).open("/dev/kvm");
        match device.as_ref().map_err(|error| (error.kind(), error.raw_os_error())) {
            Err((ErrorKind::PermissionDenied, _)) => Err(Error::KvmDenied),
            Err((ErrorKind::NotFound, _) | (_, Some(libc::ENODEV | libc::ENXIO))) => {
                Err(Error::KvmUnavailable("there is no /dev/kvm"))
            }
            _ => Ok(Self(device.during("open /dev/kvm")?.into())),
        }
    }

    /// Fails if this host's processor lacks a feature that the guest in `snapshot` was given.
    pub fn check(self, snapshot: &Snapshot) -> Result<(), Error> {
        x86_64::check_snapshot(&self.into_ioctls(), &snapshot.state.vcpus)
    }

    #[expect(unsafe_code, reason = "kvm-ioctls takes only a raw descriptor")]
    fn into_ioctls(self) -> kvm_ioctls::Kvm {
        // SAFETY: the descriptor's ownership passes from `self`.
        unsafe { kvm_ioctls::Kvm::from_raw_fd(self.0.into_raw_fd()) }
    }
}

impl From<OwnedFd> for Kvm {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Kvm> for OwnedFd {
    fn from(kvm: Kvm) -> Self {
        kvm.0
    }
}

#[expect(unsafe_code, reason = "KVM is given guest memory by address")]
impl Hypervisor for Kvm {
    type Vm = KvmVm;

    fn create_vm(self, memory: &Memory, cpus: u8) -> Result<KvmVm, Error> {
        let kvm = self.into_ioctls();
        let vm = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => break result.during("create a KVM machine")?,
            }
        };
        for (region, slot) in memory.iter().zip(0..) {
            let mapping = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the machine and each vCPU hold `memory`, so it stays mapped while a guest can
            // run. Its regions do not overlap.
            unsafe { vm.set_user_memory_region(mapping) }.during("give the guest its memory")?;
        }
        let processors = Processors::prepare(&kvm, &vm, cpus)?;
        Ok(KvmVm { vm, processors, memory: memory.clone() })
    }
}

/// A KVM machine.
#[derive(Debug)]
pub struct KvmVm {
    vm: VmFd,
    processors: Processors,
    memory: Memory,
}

impl Vm for KvmVm {
    type Vcpu = KvmVcpu;

    fn create_vcpu(&self, index: u8, origin: Origin) -> Result<KvmVcpu, Error> {
        let vcpu = self.vm.create_vcpu(index.into()).during("create a vCPU")?;
        let model = self.processors.set_up(&vcpu, index, origin)?;
        KvmVcpu::new(vcpu, model, self.memory.clone())
    }

    fn save(&self) -> Result<Saved, Error> {
        VmState::of(&self.vm).map(|state| json!(state)).during("save the interrupt controller")
    }

    fn restore(&self, saved: Saved) -> Result<(), Error> {
        let apply = || serde_json::from_value::<VmState>(saved)?.apply(&self.vm);
        apply().map_err(|error| Error::Snapshot(error.to_string()))
    }

    /// An irqfd would pass each interrupt through a kernel worker on its way to the I/O APIC.
    fn interrupt(&self, line: u32) {
        // These fail only for a machine with no interrupt controller, and ours always has one.
        let _ = self.vm.set_irq_line(line, true);
        let _ = self.vm.set_irq_line(line, false);
    }

    fn bind_doorbell(&self, address: u64, doorbell: BorrowedFd<'_>) -> Result<(), Error> {
        #[expect(unsafe_code, reason = "kvm-ioctls takes only its own eventfd type")]
        // SAFETY: the wrapper is never dropped, and is used only while `doorbell` is borrowed.
        let eventfd = std::mem::ManuallyDrop::new(unsafe { EventFd::from_raw_fd(doorbell.as_raw_fd()) });
        let bound = self.vm.register_ioevent(&eventfd, &IoEventAddress::Mmio(address), NoDatamatch);
        bound.map_err(io::Error::from).during("bind a device's doorbell")
    }
}
