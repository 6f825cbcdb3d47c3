//! The KVM [`Hypervisor`].

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod vcpu;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use devices::{Memory, Saved};
use kvm_bindings::{KVMIO, kvm_ioeventfd, kvm_irq_level, kvm_mp_state, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use rustix::ioctl::opcode::{none, read, write};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

#[cfg(target_arch = "aarch64")]
use self::aarch64 as arch;
use self::arch::Platform;
pub use self::vcpu::KvmVcpu;
#[cfg(target_arch = "x86_64")]
use self::x86_64 as arch;
use crate::error::During;
use crate::hypervisor::{Hypervisor, Origin, Vm};
use crate::{Error, Snapshot};

const KVM: u8 = KVMIO as u8;

/// The `ioctl` requests that this back end makes, from `linux/kvm.h`. A confined machine can make no others.
/// The filter tries them in order, so the two that a running guest needs come first.
pub(crate) fn requests() -> impl Iterator<Item = u32> {
    let common = [
        none(KVM, 0x80),                                 // RUN
        write::<kvm_irq_level>(KVM, 0x61),               // IRQ_LINE
        none(KVM, 0x01),                                 // CREATE_VM
        none(KVM, 0x03),                                 // CHECK_EXTENSION
        none(KVM, 0x04),                                 // GET_VCPU_MMAP_SIZE
        none(KVM, 0x41),                                 // CREATE_VCPU
        write::<kvm_userspace_memory_region>(KVM, 0x46), // SET_USER_MEMORY_REGION
        write::<kvm_ioeventfd>(KVM, 0x79),               // IOEVENTFD
        read::<kvm_mp_state>(KVM, 0x98),                 // GET_MP_STATE
        write::<kvm_mp_state>(KVM, 0x99),                // SET_MP_STATE
    ];
    common.into_iter().chain(arch::REQUESTS.iter().copied())
}

fn create_vm(kvm: &kvm_ioctls::Kvm) -> Result<VmFd, Error> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => break result.during("create a KVM machine"),
        }
    }
}

/// An open `/dev/kvm`. It converts to and from a descriptor, so that one process can open it for
/// another that opens nothing.
#[derive(Debug)]
pub struct Kvm(OwnedFd);

impl Kvm {
    /// Opens KVM if it can run Linux on this host. This takes microseconds: it makes no machine.
    pub fn open() -> Result<Self, Error> {
        #[cfg(target_arch = "x86_64")]
        arch::check_host()?;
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
        arch::check_snapshot(&self.into_ioctls(), &snapshot.state.vcpus)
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
        let vm = create_vm(&kvm)?;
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
        let platform = Platform::prepare(&kvm, &vm, cpus)?;
        Ok(KvmVm { vm, platform, memory: memory.clone() })
    }
}

/// A KVM machine.
#[derive(Debug)]
pub struct KvmVm {
    vm: VmFd,
    platform: Platform,
    memory: Memory,
}

impl Vm for KvmVm {
    type Vcpu = KvmVcpu;

    fn create_vcpu(&self, index: u8, origin: Origin) -> Result<KvmVcpu, Error> {
        let vcpu = self.vm.create_vcpu(index.into()).during("create a vCPU")?;
        let model = self.platform.set_up(&vcpu, index, origin)?;
        KvmVcpu::new(vcpu, model, self.memory.clone())
    }

    #[cfg(target_arch = "aarch64")]
    fn complete(&self) -> Result<(), Error> {
        self.platform.complete()
    }

    fn save(&self) -> Result<Saved, Error> {
        self.platform.save(&self.vm).during("save the interrupt controller")
    }

    fn restore(&self, saved: Saved) -> Result<(), Error> {
        self.platform.restore(&self.vm, saved).map_err(|error| Error::Snapshot(error.to_string()))
    }

    /// An irqfd would pass each interrupt through a kernel worker on its way to the guest.
    fn interrupt(&self, line: u32) {
        // These fail only for a machine with no interrupt controller, and ours always has one.
        let _ = self.vm.set_irq_line(arch::FIRST_LINE + line, true);
        let _ = self.vm.set_irq_line(arch::FIRST_LINE + line, false);
    }

    fn bind_doorbell(&self, address: u64, doorbell: BorrowedFd<'_>) -> Result<(), Error> {
        #[expect(unsafe_code, reason = "kvm-ioctls takes only its own eventfd type")]
        // SAFETY: the wrapper is never dropped, and is used only while `doorbell` is borrowed.
        let eventfd = std::mem::ManuallyDrop::new(unsafe { EventFd::from_raw_fd(doorbell.as_raw_fd()) });
        let bound = self.vm.register_ioevent(&eventfd, &IoEventAddress::Mmio(address), NoDatamatch);
        bound.map_err(io::Error::from).during("bind a device's doorbell")
    }
}
