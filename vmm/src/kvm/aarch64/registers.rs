//! A vCPU's registers, which KVM lists and names by number (`KVM_GET_ONE_REG` in its `api.rst`).

use std::io;
use std::mem::offset_of;

use devices::Saved;
use kvm_bindings::*;
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};

use crate::hypervisor::Entry;
use crate::{Error, arch};

/// The most registers that kvm-bindings can list.
const MAX_REGISTERS: usize = 500;

/// This is stored in snapshots, so it must stay compatible.
#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    counter_rate: u64,
    mp_state: u32,
    /// Each register's ID, and the low and high halves of its value. The guest's counter is among them, so it
    /// resumes from its saved value.
    registers: Vec<(u64, u64, u64)>,
}

/// A register's width in bytes. None is wider than 16, since guests are not offered SVE.
fn width(id: u64) -> usize {
    16.min(1 << ((id & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT))
}

fn get(vcpu: &VcpuFd, id: u64) -> io::Result<u128> {
    let mut bytes = [0; 16];
    vcpu.get_one_reg(id, &mut bytes[..width(id)])?;
    Ok(u128::from_le_bytes(bytes))
}

fn set(vcpu: &VcpuFd, id: u64, value: u128) -> io::Result<()> {
    Ok(vcpu.set_one_reg(id, &value.to_le_bytes()[..width(id)]).map(drop)?)
}

pub fn enter(vcpu: &VcpuFd, entry: Entry) -> io::Result<()> {
    let id =
        |offset: usize| KVM_REG_ARM64 | KVM_REG_SIZE_U64 | u64::from(KVM_REG_ARM_CORE) | (offset / 4) as u64;
    set(vcpu, id(offset_of!(user_pt_regs, regs)), entry.x0.into())?;
    set(vcpu, id(offset_of!(user_pt_regs, pc)), entry.pc.into())?;
    set(vcpu, id(offset_of!(user_pt_regs, pstate)), arch::ENTRY_PSTATE.into())
}

impl VcpuState {
    pub fn of(vcpu: &VcpuFd) -> io::Result<Self> {
        let mut ids = RegList::new(MAX_REGISTERS).map_err(io::Error::other)?;
        vcpu.get_reg_list(&mut ids)?;
        let read = |id: &u64| get(vcpu, *id).map(|value| (*id, value as u64, (value >> 64) as u64));
        Ok(Self {
            counter_rate: arch::counter_rate(),
            mp_state: vcpu.get_mp_state()?.mp_state,
            registers: ids.as_slice().iter().map(read).collect::<io::Result<_>>()?,
        })
    }

    pub fn parse(saved: &Saved) -> Result<Self, Error> {
        let state = Self::deserialize(saved).map_err(|error| Error::Snapshot(error.to_string()))?;
        arch::check_counter_rate(state.counter_rate).map(|()| state)
    }

    /// KVM refuses an ID register that claims a feature which this host lacks. A register that it does
    /// not have at all is ignored if its saved value is zero.
    pub fn apply(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        for (id, low, high) in &self.registers {
            let value = u128::from(*high) << 64 | u128::from(*low);
            if set(vcpu, *id, value).is_err() && get(vcpu, *id).unwrap_or(0) != value {
                return Err(Error::Snapshot(format!(
                    "this processor refuses {value:#x} in its register {id:#x}"
                )));
            }
        }
        let mp_state = kvm_mp_state { mp_state: self.mp_state };
        vcpu.set_mp_state(mp_state).map_err(|error| Error::Snapshot(error.to_string()))
    }
}
