//! A vCPU's state in a snapshot.

use std::collections::BTreeMap;
use std::io;

use applevisor_sys::{hv_feature_reg_t, hv_gic_icc_reg_t, hv_reg_t, hv_sys_reg_t};
use devices::Saved;
use serde::{Deserialize, Serialize};

use super::framework::{Cpu, Register, features};
use super::psci::Power;
use crate::error::During;
use crate::{Error, arch};

/// Pairs each register with the name that it has in a snapshot.
macro_rules! named {
    ($kind:ident, $family:ident: $($name:ident)*) => {
        [$((stringify!($name).to_owned(), Register::$kind($family::$name))),*]
    };
}

/// A guest has read these feature registers, so it can be restored only where they are the same.
const FEATURES: [hv_feature_reg_t; 8] = {
    use hv_feature_reg_t::*;
    [
        ID_AA64ISAR0_EL1,
        ID_AA64ISAR1_EL1,
        ID_AA64MMFR0_EL1,
        ID_AA64MMFR1_EL1,
        ID_AA64MMFR2_EL1,
        ID_AA64PFR0_EL1,
        CTR_EL0,
        DCZID_EL0,
    ]
};

/// The vCPU's GIC interface registers, in the order that they must be written.
fn interface() -> impl Iterator<Item = (String, Register)> {
    named!(Interface, hv_gic_icc_reg_t: SRE_EL1 CTLR_EL1 PMR_EL1 BPR0_EL1 BPR1_EL1 AP0R0_EL1 AP1R0_EL1 IGRPEN0_EL1
        IGRPEN1_EL1)
    .into_iter()
}

/// The vCPU's virtual timer registers: the deadline, and then the control register.
fn timer() -> impl Iterator<Item = (String, Register)> {
    named!(System, hv_sys_reg_t: CNTV_CVAL_EL0 CNTV_CTL_EL0).into_iter()
}

fn all_but_timer() -> impl Iterator<Item = (String, Register)> {
    let core = named!(Core, hv_reg_t: PC CPSR FPCR FPSR);
    let system = named!(System, hv_sys_reg_t: SP_EL0 SP_EL1 ELR_EL1 SPSR_EL1 SCTLR_EL1 ACTLR_EL1 CPACR_EL1
        TTBR0_EL1 TTBR1_EL1 TCR_EL1 MAIR_EL1 AMAIR_EL1 VBAR_EL1 ESR_EL1 FAR_EL1 PAR_EL1 AFSR0_EL1 AFSR1_EL1
        CONTEXTIDR_EL1 TPIDR_EL0 TPIDRRO_EL0 TPIDR_EL1 CSSELR_EL1 MDSCR_EL1 MDCCINT_EL1
        APIAKEYLO_EL1 APIAKEYHI_EL1 APIBKEYLO_EL1 APIBKEYHI_EL1 APDAKEYLO_EL1 APDAKEYHI_EL1
        APDBKEYLO_EL1 APDBKEYHI_EL1 APGAKEYLO_EL1 APGAKEYHI_EL1 CNTKCTL_EL1);
    let general = (0..31).map(|number| (format!("X{number}"), Register::X(number)));
    let debug = (0..64).map(|number| (format!("DEBUG{number}"), Register::Debug(number)));
    general.chain(core).chain(system).chain(debug).chain(interface())
}

/// This is stored in snapshots, so it must stay compatible.
#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    pub power: Power,
    features: Vec<u64>,
    counter_rate: u64,
    registers: BTreeMap<String, u64>,
    /// The low and high halves of each vector register, since JSON has no 128-bit numbers.
    vectors: Vec<(u64, u64)>,
}

impl VcpuState {
    pub fn of(cpu: &Cpu, power: Power) -> io::Result<Self> {
        let read = |(name, register)| cpu.get(register).map(|value| (name, value));
        Ok(Self {
            power,
            features: features(&FEATURES)?,
            counter_rate: arch::counter_rate(),
            registers: all_but_timer().chain(timer()).map(read).collect::<io::Result<_>>()?,
            vectors: cpu.vectors()?.into_iter().map(|value| (value as u64, (value >> 64) as u64)).collect(),
        })
    }

    /// Fails unless the saved vCPU can run on this host.
    pub fn parse(saved: &Saved) -> Result<Self, Error> {
        let state =
            Self::deserialize(saved).map_err(|_| Error::Snapshot("it was not saved on a Mac".into()))?;
        if state.features != features(&FEATURES).during("read the processor's features")? {
            return Err(Error::Snapshot("it was saved on a processor with other features".into()));
        }
        arch::check_counter_rate(state.counter_rate).map(|()| state)
    }

    pub fn apply(&self, cpu: &Cpu) -> io::Result<()> {
        let vectors: Vec<_> =
            self.vectors.iter().map(|(low, high)| u128::from(*high) << 64 | u128::from(*low)).collect();
        cpu.set_vectors(&vectors).and_then(|()| self.write(cpu, all_but_timer()))
    }

    /// Call this after the GIC is restored, since that may overwrite the interface registers, and after the counter
    /// offset is set, since without it the timer's deadline would have passed.
    pub fn apply_interrupts(&self, cpu: &Cpu) -> io::Result<()> {
        self.write(cpu, interface().chain(timer()))
    }

    fn write(&self, cpu: &Cpu, mut registers: impl Iterator<Item = (String, Register)>) -> io::Result<()> {
        registers.try_for_each(|(name, register)| {
            cpu.set(
                register,
                *self.registers.get(&name).ok_or_else(|| io::Error::other(format!("it lacks {name}")))?,
            )
        })
    }
}
