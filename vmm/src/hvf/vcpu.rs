//! Running a vCPU, and finishing the instructions that it traps on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use applevisor_sys::hv_reg_t::{CPSR, PC};
use applevisor_sys::hv_sys_reg_t::{ID_AA64PFR0_EL1, ID_AA64PFR1_EL1, MPIDR_EL1, SCTLR_EL1};
use devices::{Saved, json};

use super::framework::Register::{Core, System, X};
use super::framework::{self, Cpu, Machine, Stop};
use super::psci::{self, Outcome, Power};
use super::registers::VcpuState;
use super::trap::{self, Load, Trap};
use super::vm::Board;
use crate::error::During;
use crate::hypervisor::{Exit, Kicker, Origin, Space, Vcpu};
use crate::{Error, arch};

/// With the MMU and the caches off. The bits that are set are those that must be.
const SCTLR_AT_RESET: u64 = 0x30d0_0800;

/// A vCPU in Hypervisor.framework. It stays on the thread that made it.
pub struct HvfVcpu {
    cpu: Cpu,
    index: usize,
    board: Arc<Board>,
    is_kicked: Arc<AtomicBool>,
    has_run: bool,
    saved: Option<VcpuState>,
    /// The load that `data` is being filled for.
    load: Option<Load>,
    data: [u8; 8],
}

impl HvfVcpu {
    pub(super) fn new(
        machine: Arc<Machine>,
        board: Arc<Board>,
        index: u8,
        origin: Origin,
    ) -> Result<Self, Error> {
        let (power, saved) = match origin {
            Origin::Entry(entry) => (Power::Starting { pc: entry.pc, x0: entry.x0 }, None),
            Origin::Reset => (Power::Off, None),
            Origin::Saved(saved) => VcpuState::parse(&saved).map(|state| (state.power, Some(state)))?,
        };
        let create = || {
            let cpu = Cpu::new(machine)?;
            cpu.set(System(MPIDR_EL1), 1 << 31 | arch::affinity(index))?;
            // It has a GICv3, and no SME, whose state macOS 15.0 cannot save. Each is in bits 24 to 27.
            for (register, value) in [(ID_AA64PFR0_EL1, 1), (ID_AA64PFR1_EL1, 0)] {
                cpu.set(System(register), cpu.get(System(register))? & !(0xf << 24) | value << 24)?;
            }
            io::Result::Ok(cpu)
        };
        let (cpu, index, is_kicked) = (create().during("create a vCPU")?, usize::from(index), Arc::default());
        board.cpus.lock()[index].1 = power;
        Ok(Self { cpu, index, board, is_kicked, has_run: false, saved, load: None, data: [0; 8] })
    }

    /// Does the work deferred to the next run: the timer and interrupt setup before the first, and any pending load.
    fn catch_up(&mut self) -> io::Result<()> {
        if !std::mem::replace(&mut self.has_run, true) {
            self.cpu.set_counter_offset(self.board.counter_offset.load(Ordering::SeqCst))?;
            self.saved.take().map_or(Ok(()), |saved| saved.apply_interrupts(&self.cpu))?;
            self.cpu.unmask_timer()?;
        }
        self.load.take().map_or(Ok(()), |load| self.give(load.register, load.value(self.data)))
    }

    /// Blocks until this vCPU is powered on. Returns false if it is kicked first.
    fn wait_for_power(&self) -> io::Result<bool> {
        let mut cpus = self.board.cpus.lock();
        while !self.is_kicked.swap(false, Ordering::SeqCst) {
            match cpus[self.index].1 {
                Power::On => return Ok(true),
                Power::Off => self.board.changed.wait(&mut cpus),
                Power::Starting { pc, x0 } => {
                    let entry = [
                        (Core(PC), pc),
                        (Core(CPSR), arch::ENTRY_PSTATE),
                        (X(0), x0),
                        (System(SCTLR_EL1), SCTLR_AT_RESET),
                    ];
                    entry.into_iter().try_for_each(|(register, value)| self.cpu.set(register, value))?;
                    cpus[self.index].1 = Power::On;
                }
            }
        }
        Ok(false)
    }

    fn give(&self, register: trap::Register, value: u64) -> io::Result<()> {
        register.map_or(Ok(()), |number| self.cpu.set(X(number), value))
    }

    /// Handles a PSCI call, and returns whether the machine keeps running.
    fn answer_call(&self) -> io::Result<bool> {
        let [x0, x1, x2, x3] = [0, 1, 2, 3].map(|number| self.cpu.get(X(number)));
        let outcome = psci::call(&mut self.board.cpus.lock(), self.index, [x0?, x1?, x2?, x3?]);
        self.board.changed.notify_all();
        let Outcome::Answer(answer) = outcome else { return Ok(false) };
        self.give(Some(0), answer.cast_unsigned()).map(|()| true)
    }

    fn run_until_exit(&mut self) -> io::Result<Exit<'_>> {
        self.catch_up()?;
        while self.wait_for_power()? {
            let (syndrome, address) = match self.cpu.run()? {
                Stop::Cancelled => break,
                Stop::Exception { syndrome, address } => (syndrome, address),
                // The GIC delivers the timer's interrupt, so no other exit is expected, even for the timer.
                Stop::Other(reason) => return Err(io::Error::other(format!("it left for reason {reason}"))),
            };
            let unknown =
                || io::Error::other(format!("it trapped with syndrome {syndrome:#x} at {address:#x}"));
            let trap = trap::decode(syndrome).ok_or_else(unknown)?;
            if trap != Trap::Call {
                self.cpu.set(Core(PC), self.cpu.get(Core(PC))?.wrapping_add(4))?;
            }
            match trap {
                Trap::Load(load) => {
                    self.load = Some(load);
                    return Ok(Exit::Read(Space::Memory, address, &mut self.data[..load.len]));
                }
                Trap::Store(register, len) => {
                    self.data = register.map_or(Ok(0), |number| self.cpu.get(X(number)))?.to_le_bytes();
                    return Ok(Exit::Write(Space::Memory, address, &self.data[..len]));
                }
                Trap::Call if !self.answer_call()? => return Ok(Exit::Stopped),
                Trap::SecureCall => self.give(Some(0), psci::NOT_SUPPORTED.cast_unsigned())?,
                Trap::Absent(register) => self.give(register, 0)?,
                Trap::Call | Trap::Nothing => {}
            }
        }
        Ok(Exit::Kicked)
    }
}

impl Vcpu for HvfVcpu {
    fn run(&mut self) -> Result<Exit<'_>, Error> {
        self.run_until_exit().map_err(|error| Error::Vcpu(error.to_string()))
    }

    fn settle(&mut self) -> Result<(), Error> {
        let applied = self.saved.as_ref().map_or(Ok(()), |saved| saved.apply(&self.cpu));
        applied.map_err(|error| Error::Snapshot(error.to_string()))
    }

    fn save(&self) -> Result<Saved, Error> {
        let power = self.board.cpus.lock()[self.index].1;
        VcpuState::of(&self.cpu, power).map(|state| json!(state)).during("save a vCPU")
    }

    fn kicker(&self) -> Kicker {
        let (id, board, is_kicked) = (self.cpu.id, self.board.clone(), Arc::downgrade(&self.is_kicked));
        Box::new(move || {
            let Some(is_kicked) = is_kicked.upgrade() else { return };
            // Under this lock a vCPU that is off either has not checked `is_kicked` yet, or is waiting.
            let _cpus = board.cpus.lock();
            is_kicked.store(true, Ordering::SeqCst);
            board.changed.notify_all();
            framework::cancel(id);
        })
    }
}
