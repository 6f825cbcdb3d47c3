//! What KVM needs on x86-64: an interrupt controller, and each vCPU's initial state.

mod cpuid;
mod requests;
mod state;

use std::arch::x86_64::__cpuid;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use devices::{Saved, json};
use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2, kvm_pre_fault_memory, kvm_regs, kvm_segment,
};
use kvm_ioctls::{VcpuFd, VmFd};

use self::requests::PRE_FAULT_MEMORY;
pub use self::requests::REQUESTS;
use self::state::{VcpuState, VmState, write_msrs};
use crate::error::During;
use crate::hypervisor::{Entry, Origin};
use crate::{Error, arch};

/// KVM's number for our interrupt line 0.
pub const FIRST_LINE: u32 = 0;

const CR0_PROTECTED_PAGED: u64 = 1 | 1 << 4 | 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const RFLAGS_RESERVED: u64 = 1 << 1;

/// What firmware would have turned on: fast string copies, and caching of all memory.
const IA32_MISC_ENABLE: (u32, u64) = (0x1a0, 1);
const IA32_MTRR_DEF_TYPE: (u32, u64) = (0x2ff, 1 << 11 | 6);

/// `/dev/kvm` can open on a host with no hardware behind it, and then runs only kernels that were
/// built for that purpose.
pub fn check_host() -> Result<(), Error> {
    let vmx = __cpuid(1).ecx & 1 << 5 != 0;
    let svm = __cpuid(0x8000_0001).ecx & 1 << 2 != 0;
    if !(vmx || svm) {
        Err(Error::KvmUnavailable("the processor offers neither VT-x nor AMD-V"))
    } else if Path::new("/sys/module/kvm_pvm").exists() {
        Err(Error::KvmUnavailable("its KVM is the software-only PVM"))
    } else {
        Ok(())
    }
}

/// What a machine's vCPUs have in common.
#[derive(Debug)]
pub struct Platform {
    supported: CpuId,
    msrs: Vec<u32>,
    count: u8,
    restored_tsc: Arc<OnceLock<u64>>,
}

/// Per-vCPU data: its CPUID, the MSRs to save, and any saved state that has not been restored yet.
pub struct Model {
    cpuid: Vec<kvm_cpuid_entry2>,
    msrs: Vec<u32>,
    pending_restore: Option<(VcpuState, Arc<OnceLock<u64>>)>,
}

impl Model {
    pub fn save(&self, vcpu: &VcpuFd) -> io::Result<Saved> {
        VcpuState::of(vcpu, &self.cpuid, &self.msrs).map(|state| json!(state))
    }

    /// Tells the guest's watchdogs that it was the host that kept this vCPU from running.
    pub fn note_pause(&self, vcpu: &VcpuFd) {
        // This fails only before the guest has set up kvmclock.
        let _ = vcpu.kvmclock_ctrl();
    }

    pub fn settle(&mut self, vcpu: &VcpuFd) -> Result<(), Error> {
        let applied =
            self.pending_restore.take().map_or(Ok(()), |(state, counter)| state.apply(vcpu, &counter));
        applied.map_err(|error| Error::Snapshot(error.to_string()))
    }
}

impl Platform {
    /// There is no PIT: with kvmclock and the TSC deadline timer, Linux never looks for one.
    pub fn prepare(kvm: &kvm_ioctls::Kvm, vm: &VmFd, count: u8) -> Result<Self, Error> {
        vm.set_tss_address(arch::TSS).during("place the task state segment")?;
        vm.create_irq_chip().during("create the interrupt controller")?;
        let msrs = kvm.get_msr_index_list().during("list the processor's registers")?.as_slice().into();
        Ok(Self { supported: supported(kvm)?, msrs, count, restored_tsc: Arc::default() })
    }

    pub fn save(&self, vm: &VmFd) -> io::Result<Saved> {
        VmState::of(vm).map(|state| json!(state))
    }

    pub fn restore(&self, vm: &VmFd, saved: Saved) -> io::Result<()> {
        serde_json::from_value::<VmState>(saved)?.apply(vm)
    }

    pub fn set_up(&self, vcpu: &VcpuFd, index: u8, origin: Origin) -> Result<Model, Error> {
        let mut cpuid = cpuid::for_vcpu(self.supported.as_slice(), index, self.count);
        let set_cpuid = |leaves: &[_]| {
            Ok::<_, io::Error>(vcpu.set_cpuid2(&CpuId::from_entries(leaves).map_err(io::Error::other)?)?)
        };

        let mut pending_restore = None;
        if let Origin::Saved(saved) = origin {
            let state = parse_compatible_state(&saved, &cpuid)?;
            cpuid = state.cpuid();
            set_cpuid(&cpuid)
                .and_then(|()| state.set_clock_rate(vcpu))
                .map_err(|error| Error::Snapshot(error.to_string()))?;
            pending_restore = Some((state, self.restored_tsc.clone()));
        } else {
            // Saved guests keep the features that they have seen, so only new ones are denied any.
            cpuid::hide_unsupported(&mut cpuid, base::os::host::has_stable_tsc());
            set_cpuid(&cpuid).during("set up a vCPU")?;
            write_msrs(vcpu, &[IA32_MISC_ENABLE, IA32_MTRR_DEF_TYPE]).during("set up a vCPU")?;
            if let Origin::Entry(entry) = origin {
                enter_long_mode(vcpu, entry).during("set up a vCPU")?;
            }
        }
        Ok(Model { cpuid, msrs: self.msrs.clone(), pending_restore })
    }
}

/// Maps `range` for the guest as a read of it would. A page that the process has its own copy of becomes writable.
#[expect(unsafe_code, reason = "kvm-ioctls lacks this request")]
pub fn pre_fault(vcpu: &VcpuFd, range: Range<u64>) -> io::Result<()> {
    let mut request =
        kvm_pre_fault_memory { gpa: range.start, size: range.end - range.start, ..Default::default() };
    // SAFETY: the request reads and updates one structure of this type.
    match unsafe { vmm_sys_util::ioctl::ioctl_with_mut_ref(vcpu, PRE_FAULT_MEMORY.into(), &mut request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn supported(kvm: &kvm_ioctls::Kvm) -> Result<CpuId, Error> {
    kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("read the processor's features")
}

pub fn check_snapshot(kvm: &kvm_ioctls::Kvm, vcpus: &[Saved]) -> Result<(), Error> {
    let offered = cpuid::for_vcpu(supported(kvm)?.as_slice(), 0, 1);
    vcpus.iter().try_for_each(|saved| parse_compatible_state(saved, &offered).map(drop))
}

fn parse_compatible_state(saved: &Saved, offered: &[kvm_cpuid_entry2]) -> Result<VcpuState, Error> {
    let state: VcpuState =
        serde::Deserialize::deserialize(saved).map_err(|error| Error::Snapshot(error.to_string()))?;
    match cpuid::incompatibility(&state.cpuid(), offered) {
        Some(reason) => Err(Error::Snapshot(reason)),
        None => Ok(state),
    }
}

fn enter_long_mode(vcpu: &VcpuFd, entry: Entry) -> io::Result<()> {
    let mut sregs = vcpu.get_sregs()?;
    sregs.gdt.base = entry.gdt;
    sregs.gdt.limit = size_of_val(&arch::GDT) as u16 - 1;
    sregs.cs = flat_segment(2);
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [flat_segment(3); 5];
    sregs.cr0 = CR0_PROTECTED_PAGED;
    sregs.cr3 = entry.cr3;
    sregs.cr4 = CR4_PAE;
    sregs.efer = EFER_LONG_MODE;
    vcpu.set_sregs(&sregs)?;
    Ok(vcpu.set_regs(&kvm_regs {
        rip: entry.rip,
        rsi: entry.rsi,
        rflags: RFLAGS_RESERVED,
        ..Default::default()
    })?)
}

/// Unpacks an entry of the boot GDT (Intel SDM volume 3, figure 3-8).
fn flat_segment(index: u16) -> kvm_segment {
    let field = |bit: u32, mask: u8| (arch::GDT[usize::from(index)] >> bit) as u8 & mask;
    kvm_segment {
        selector: index * 8,
        limit: u32::MAX,
        type_: field(40, 0xf),
        s: field(44, 1),
        present: field(47, 1),
        l: field(53, 1),
        db: field(54, 1),
        g: field(55, 1),
        ..Default::default()
    }
}
