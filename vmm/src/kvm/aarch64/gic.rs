//! KVM's GICv3 (the kernel's `Documentation/virt/kvm/devices/arm-vgic-v3.rst`, and Arm's IHI 0069).

use std::io;
use std::ops::Range;

use kvm_bindings::*;
use kvm_ioctls::{DeviceFd, VmFd};

use crate::error::During;
use crate::{Error, arch};

/// The fewest interrupts that KVM allows: 32 private and 32 shared.
const INTERRUPTS: u64 = 64;

// Offsets of 32-bit registers, in the order to restore them. Snapshots depend on that order.

const DISTRIBUTOR: [Range<u64>; 9] = [
    0x0008..0x000c, // IIDR, which tells KVM how to interpret the rest
    0x0000..0x0004, // CTLR
    0x0084..0x0088, // IGROUPR
    0x6100..0x6200, // IROUTER
    0x0c08..0x0c10, // ICFGR
    0x0420..0x0440, // IPRIORITYR
    0x0104..0x0108, // ISENABLER
    0x0204..0x0208, // ISPENDR
    0x0304..0x0308, // ISACTIVER
];

const REDISTRIBUTOR: [Range<u64>; 5] = [
    0x1_0080..0x1_0084, // IGROUPR
    0x1_0400..0x1_0420, // IPRIORITYR
    0x1_0100..0x1_0104, // ISENABLER
    0x1_0200..0x1_0204, // ISPENDR
    0x1_0300..0x1_0304, // ISACTIVER
];

/// A redistributor starts with some interrupts enabled, and `ISENABLER` can only add to those.
const ICENABLER: u64 = 0x1_0180;

/// `ICC_` system registers, by their encodings: SRE, CTLR, IGRPEN0, IGRPEN1, PMR, BPR0, BPR1, AP0R0 and AP1R0.
/// With 5 bits of priority, as virtual GICs usually have, only the first of each group of `AP` registers exists.
const INTERFACE: [u64; 9] = [0xc665, 0xc664, 0xc666, 0xc667, 0xc230, 0xc643, 0xc663, 0xc644, 0xc648];

#[derive(Debug)]
pub struct Gic {
    device: DeviceFd,
    cpus: u8,
}

impl Gic {
    pub fn new(vm: &VmFd, cpus: u8) -> Result<Self, Error> {
        let mut kind = kvm_create_device { type_: kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3, fd: 0, flags: 0 };
        let device = match vm.create_device(&mut kind) {
            Err(error) if error.errno() == libc::ENODEV => {
                return Err(Error::Unsupported(
                    "the kvm back end needs a GICv3 interrupt controller, and this host has only a GICv2, as a \
                     Raspberry Pi 4 or 5 does; --backend emulated works without one"
                        .into(),
                ));
            }
            created => created.during("create the interrupt controller")?,
        };
        let gic = Self { device, cpus };
        let settings = [
            ((KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_DIST.into()), arch::DISTRIBUTOR),
            ((KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_VGIC_V3_ADDR_TYPE_REDIST.into()), arch::REDISTRIBUTORS),
            ((KVM_DEV_ARM_VGIC_GRP_NR_IRQS, 0), INTERRUPTS),
        ];
        let placed = settings.into_iter().try_for_each(|(attribute, value)| gic.set(attribute, value));
        placed.during("place the interrupt controller").map(|()| gic)
    }

    /// No vCPU can be added after this.
    pub fn start(&self) -> io::Result<()> {
        self.set((KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT.into()), 0)
    }

    pub fn save(&self) -> io::Result<Vec<u64>> {
        self.registers().map(|register| self.get(register)).collect()
    }

    pub fn restore(&self, values: Vec<u64>) -> io::Result<()> {
        if values.len() != self.registers().count() {
            return Err(io::Error::other("its interrupt controller is of another kind"));
        }
        let disable = |cpu| self.set((KVM_DEV_ARM_VGIC_GRP_REDIST_REGS, cpu | ICENABLER), u32::MAX.into());
        self.processors().try_for_each(disable)?;
        self.registers().zip(values).try_for_each(|(register, value)| self.set(register, value))
    }

    /// Each vCPU's affinity, shifted into the high half of an attribute, where it selects that vCPU's register.
    fn processors(&self) -> impl Iterator<Item = u64> {
        (0..self.cpus).map(|index| arch::affinity(index) << 32)
    }

    fn registers(&self) -> impl Iterator<Item = (u32, u64)> {
        let private = |cpu| {
            let offsets = REDISTRIBUTOR.into_iter().flat_map(|range| range.step_by(4));
            let interface = INTERFACE.map(|code| (KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS, cpu | code));
            offsets.map(move |offset| (KVM_DEV_ARM_VGIC_GRP_REDIST_REGS, cpu | offset)).chain(interface)
        };
        let shared = DISTRIBUTOR.into_iter().flat_map(|range| range.step_by(4));
        shared
            .map(|offset| (KVM_DEV_ARM_VGIC_GRP_DIST_REGS, offset))
            .chain(self.processors().flat_map(private))
    }

    /// KVM takes the first four bytes of a narrow value, which are its low ones.
    fn set(&self, (group, attr): (u32, u64), value: u64) -> io::Result<()> {
        let addr = (&raw const value).expose_provenance() as u64;
        Ok(self.device.set_device_attr(&kvm_device_attr { flags: 0, group, attr, addr })?)
    }

    #[expect(unsafe_code, reason = "KVM writes the value to an address")]
    fn get(&self, (group, attr): (u32, u64)) -> io::Result<u64> {
        let mut value = 0u64;
        let addr = (&raw mut value).expose_provenance() as u64;
        // SAFETY: no register of a GIC is wider than `value`.
        unsafe { self.device.get_device_attr(&mut kvm_device_attr { flags: 0, group, attr, addr }) }?;
        Ok(value)
    }
}
