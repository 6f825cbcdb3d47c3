//! The KVM state of an x86-64 machine and its vCPUs. It is stored in snapshots, so it must stay compatible.

use std::io;
use std::sync::OnceLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use kvm_bindings::*;
use kvm_ioctls::{VcpuFd, VmFd};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const IA32_TSC: u32 = 0x10;
const IA32_TSC_DEADLINE: u32 = 0x6e0;

/// KVM keeps the memory type range registers, but does not list them.
const MTRRS: [std::ops::Range<u32>; 5] =
    [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];

/// KVM lists the MSRs of performance counters, VMX, AMD-V and Hyper-V, which guests are not offered. Some
/// kernels then refuse to restore the values that they returned.
const UNOFFERED: [std::ops::Range<u32>; 5] = [
    0x345..0x346,
    0x480..0x4a0,
    0xc000_0104..0xc000_0105,
    0xc001_0114..0xc001_0118,
    0x4000_0000..0x4000_0200,
];

/// One of KVM's structures, whose layout is a part of Linux's stable interface.
struct Raw<T>(T);

impl<T: IntoBytes + Immutable> Serialize for Raw<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let len = self.0.as_bytes().iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0.as_bytes()[..len]))
    }
}

impl<'de, T: FromBytes> Deserialize<'de> for Raw<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut bytes =
            BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
        bytes.resize(size_of::<T>().max(bytes.len()), 0);
        T::read_from_bytes(&bytes).map(Self).map_err(|_| serde::de::Error::custom("a structure is too long"))
    }
}

#[derive(Serialize, Deserialize)]
pub struct VmState {
    interrupt_controllers: Vec<Raw<kvm_irqchip>>,
    clock: u64,
}

impl VmState {
    pub fn of(vm: &VmFd) -> io::Result<Self> {
        let read = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            vm.get_irqchip(&mut chip).map(|()| Raw(chip))
        };
        let chips = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC].map(read);
        Ok(Self {
            interrupt_controllers: chips.into_iter().collect::<Result<_, _>>()?,
            clock: vm.get_clock()?.clock,
        })
    }

    /// The guest's clock resumes from its saved value, so that none of its timers expires while it is saved.
    pub fn apply(&self, vm: &VmFd) -> io::Result<()> {
        self.interrupt_controllers.iter().try_for_each(|chip| vm.set_irqchip(&chip.0))?;
        Ok(vm.set_clock(&kvm_clock_data { clock: self.clock, ..Default::default() })?)
    }
}

#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    cpuid: Vec<Raw<kvm_cpuid_entry2>>,
    tsc_khz: u32,
    mp_state: u32,
    registers: Raw<kvm_regs>,
    special: Raw<kvm_sregs>,
    xsave: Raw<kvm_xsave>,
    xcrs: Raw<kvm_xcrs>,
    debug: Raw<kvm_debugregs>,
    lapic: Raw<kvm_lapic_state>,
    msrs: Vec<(u32, u64)>,
    events: Raw<kvm_vcpu_events>,
}

impl VcpuState {
    /// The order of reads matters: reading the MP state can change the rest, and the rest can change the events.
    pub fn of(vcpu: &VcpuFd, cpuid: &[kvm_cpuid_entry2], listed_msrs: &[u32]) -> io::Result<Self> {
        Ok(Self {
            cpuid: cpuid.iter().copied().map(Raw).collect(),
            tsc_khz: vcpu.get_tsc_khz()?,
            mp_state: vcpu.get_mp_state()?.mp_state,
            registers: Raw(vcpu.get_regs()?),
            special: Raw(vcpu.get_sregs()?),
            xsave: Raw(vcpu.get_xsave()?),
            xcrs: Raw(vcpu.get_xcrs()?),
            debug: Raw(vcpu.get_debug_regs()?),
            lapic: Raw(vcpu.get_lapic()?),
            msrs: read_msrs(vcpu, listed_msrs)?,
            events: Raw(vcpu.get_vcpu_events()?),
        })
    }

    pub fn cpuid(&self) -> Vec<kvm_cpuid_entry2> {
        self.cpuid.iter().map(|leaf| leaf.0).collect()
    }

    pub fn set_clock_rate(&self, vcpu: &VcpuFd) -> io::Result<()> {
        let fault =
            |_| io::Error::other(format!("this processor cannot run its clock at {} kHz", self.tsc_khz));
        if vcpu.get_tsc_khz()? == self.tsc_khz {
            Ok(())
        } else {
            vcpu.set_tsc_khz(self.tsc_khz).map_err(fault)
        }
    }

    /// Every vCPU must exist, with its CPUID and its clock rate. Each step depends on those before it.
    ///
    /// KVM keeps the TSCs of vCPUs synchronized only if they are all given nearly the same value, so
    /// `counter` holds the first vCPU's TSC, for all to use.
    pub fn apply(mut self, vcpu: &VcpuFd, counter: &OnceLock<u64>) -> io::Result<()> {
        for (_, value) in self.msrs.iter_mut().filter(|(index, _)| *index == IA32_TSC) {
            // Before Linux 6.7, a first value of under a second is taken as a request to synchronize to zero.
            if counter.set(*value).is_ok() {
                write_msrs(vcpu, &[(IA32_TSC, value.wrapping_add(u64::from(self.tsc_khz) * 10_000))])?;
            }
            *value = *counter.get_or_init(|| *value);
        }

        vcpu.set_mp_state(kvm_mp_state { mp_state: self.mp_state })?;
        vcpu.set_regs(&self.registers.0)?;
        vcpu.set_sregs(&self.special.0)?;
        #[expect(
            unsafe_code,
            reason = "KVM reads more than this structure if larger state has been asked for"
        )]
        // SAFETY: this process never asks for that, which takes `arch_prctl`.
        unsafe { vcpu.set_xsave(&self.xsave.0) }?;
        vcpu.set_xcrs(&self.xcrs.0)?;
        vcpu.set_debug_regs(&self.debug.0)?;
        vcpu.set_lapic(&self.lapic.0)?;
        write_msrs(vcpu, &self.msrs)?;
        Ok(vcpu.set_vcpu_events(&self.events.0)?)
    }
}

fn batch(msrs: impl Iterator<Item = (u32, u64)>) -> io::Result<Msrs> {
    let entries =
        msrs.take(KVM_MAX_MSR_ENTRIES - 1).map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 });
    Msrs::from_entries(&entries.collect::<Vec<_>>()).map_err(io::Error::other)
}

/// Skips any MSR that the vCPU does not have. KVM stops a batch at the first such MSR.
fn read_msrs(vcpu: &VcpuFd, listed: &[u32]) -> io::Result<Vec<(u32, u64)>> {
    let offered = listed.iter().copied().filter(|index| !UNOFFERED.iter().any(|range| range.contains(index)));
    let mut wanted: Vec<_> = offered.chain(MTRRS.into_iter().flatten()).collect();
    // The deadline is measured on the TSC, so it has to be written after the TSC.
    wanted.sort_by_key(|index| *index == IA32_TSC_DEADLINE);

    let mut left = &wanted[..];
    let mut found = Vec::new();
    while !left.is_empty() {
        let mut msrs = batch(left.iter().map(|index| (*index, 0)))?;
        let count = vcpu.get_msrs(&mut msrs)?;
        found.extend(msrs.as_slice()[..count].iter().map(|msr| (msr.index, msr.data)));
        left = &left[count.max(1)..];
    }

    // A deadline that has just passed reads as none, though its interrupt is still to be raised.
    let now = found.iter().find(|(index, _)| *index == IA32_TSC).map_or(0, |(_, now)| *now);
    found.iter_mut().filter(|msr| **msr == (IA32_TSC_DEADLINE, 0)).for_each(|msr| msr.1 = now);
    Ok(found)
}

/// An MSR that this host lacks is skipped if its value is zero, and is an error otherwise.
pub fn write_msrs(vcpu: &VcpuFd, mut left: &[(u32, u64)]) -> io::Result<()> {
    while let Some((index, value)) = left.first() {
        let count = vcpu.set_msrs(&batch(left.iter().copied())?)?;
        if count == 0 && *value != 0 {
            return Err(io::Error::other(format!(
                "this processor refuses {value:#x} in its register {index:#x}"
            )));
        }
        left = &left[count.max(1)..];
    }
    Ok(())
}
