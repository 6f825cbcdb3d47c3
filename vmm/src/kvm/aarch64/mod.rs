//! What KVM needs on arm64: a GIC, and each vCPU's initial state. KVM itself answers PSCI and runs the timers.

mod gic;
mod registers;

use std::io;

use devices::{Saved, json};
use kvm_bindings::*;
use kvm_ioctls::{VcpuFd, VmFd};
use rustix::ioctl::opcode::{read, read_write, write};

use self::gic::Gic;
use self::registers::VcpuState;
use super::KVM;
use crate::error::During;
use crate::hypervisor::Origin;
use crate::{Error, arch};

/// KVM's number for our interrupt line 0.
pub const FIRST_LINE: u32 = KVM_ARM_IRQ_TYPE_SPI << KVM_ARM_IRQ_TYPE_SHIFT | arch::FIRST_SHARED_INTERRUPT;

/// The `ioctl` requests that are made on arm64 alone.
pub const REQUESTS: &[u32] = &[
    write::<kvm_one_reg>(KVM, 0xab),            // GET_ONE_REG
    write::<kvm_one_reg>(KVM, 0xac),            // SET_ONE_REG
    write::<kvm_vcpu_init>(KVM, 0xae),          // ARM_VCPU_INIT
    read::<kvm_vcpu_init>(KVM, 0xaf),           // ARM_PREFERRED_TARGET
    read_write::<kvm_reg_list>(KVM, 0xb0),      // GET_REG_LIST
    read_write::<kvm_create_device>(KVM, 0xe0), // CREATE_DEVICE
    write::<kvm_device_attr>(KVM, 0xe1),        // SET_DEVICE_ATTR
    write::<kvm_device_attr>(KVM, 0xe2),        // GET_DEVICE_ATTR
];

/// What a machine's vCPUs have in common.
#[derive(Debug)]
pub struct Platform {
    gic: Gic,
    target: kvm_vcpu_init,
}

/// Per-vCPU data: the saved state that has not been restored yet.
pub struct Model(Option<VcpuState>);

impl Model {
    pub fn save(&self, vcpu: &VcpuFd) -> io::Result<Saved> {
        VcpuState::of(vcpu).map(|state| json!(state))
    }

    /// arm64 has no way to tell a guest that it was paused.
    pub fn note_pause(&self, _: &VcpuFd) {}

    pub fn settle(&mut self, vcpu: &VcpuFd) -> Result<(), Error> {
        self.0.take().map_or(Ok(()), |state| state.apply(vcpu))
    }
}

impl Platform {
    pub fn prepare(_: &kvm_ioctls::Kvm, vm: &VmFd, count: u8) -> Result<Self, Error> {
        let mut target = kvm_vcpu_init::default();
        vm.get_preferred_target(&mut target).during("read the processor's features")?;
        target.features[0] = 1 << KVM_ARM_VCPU_PSCI_0_2;
        Ok(Self { gic: Gic::new(vm, count)?, target })
    }

    pub fn complete(&self) -> Result<(), Error> {
        self.gic.start().during("start the interrupt controller")
    }

    pub fn save(&self, _: &VmFd) -> io::Result<Saved> {
        self.gic.save().map(|values| json!({ "gic": values }))
    }

    pub fn restore(&self, _: &VmFd, mut saved: Saved) -> io::Result<()> {
        self.gic.restore(serde_json::from_value(saved.get_mut("gic").map(Saved::take).unwrap_or_default())?)
    }

    pub fn set_up(&self, vcpu: &VcpuFd, _: u8, origin: Origin) -> Result<Model, Error> {
        let mut target = self.target;
        target.features[0] |= u32::from(matches!(origin, Origin::Reset)) << KVM_ARM_VCPU_POWER_OFF;
        vcpu.vcpu_init(&target).during("set up a vCPU")?;
        match origin {
            Origin::Entry(entry) => {
                registers::enter(vcpu, entry).during("set up a vCPU").map(|()| Model(None))
            }
            Origin::Reset => Ok(Model(None)),
            Origin::Saved(saved) => VcpuState::parse(&saved).map(|state| Model(Some(state))),
        }
    }
}

/// Only a vCPU can say which values its ID registers will take, so one is made to try them on.
pub fn check_snapshot(kvm: &kvm_ioctls::Kvm, vcpus: &[Saved]) -> Result<(), Error> {
    let vm = super::create_vm(kvm)?;
    let (platform, vcpu) = (Platform::prepare(kvm, &vm, 1)?, vm.create_vcpu(0).during("create a vCPU")?);
    platform.set_up(&vcpu, 0, Origin::Reset)?;
    platform.complete()?;
    vcpus.first().map_or(Ok(()), |saved| VcpuState::parse(saved)?.apply(&vcpu))
}
