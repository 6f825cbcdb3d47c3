//! Routes a vCPU's register accesses to devices.

use std::collections::BTreeMap;
use std::io;

use devices::{Registers, Saved};

use crate::hypervisor::Space;

/// Register windows by their start. The set is fixed before any vCPU runs.
#[derive(Default)]
pub struct Bus(BTreeMap<(Space, u64), Window>);

struct Window {
    len: u64,
    registers: Box<dyn Registers>,
}

impl Bus {
    pub fn insert(&mut self, space: Space, start: u64, len: u64, registers: impl Registers + 'static) {
        self.0.insert((space, start), Window { len, registers: Box::new(registers) });
    }

    /// Where there is no device, a read gives all ones, as on a real bus.
    pub fn read(&self, space: Space, address: u64, data: &mut [u8]) {
        match self.find(space, address) {
            Some((registers, offset)) => registers.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write(&self, space: Space, address: u64, data: &[u8]) {
        if let Some((registers, offset)) = self.find(space, address) {
            registers.write(offset, data);
        }
    }

    pub fn save(&self) -> Vec<Saved> {
        self.0.values().map(|window| window.registers.save()).collect()
    }

    pub fn restore(&self, saved: Vec<Saved>) -> io::Result<()> {
        if saved.len() != self.0.len() {
            return Err(io::Error::other(format!(
                "it has {} devices, but this machine has {}",
                saved.len(),
                self.0.len()
            )));
        }
        self.0.values().zip(saved).try_for_each(|(window, saved)| window.registers.restore(saved))
    }

    fn find(&self, space: Space, address: u64) -> Option<(&dyn Registers, u64)> {
        let ((_, start), window) = self.0.range((space, 0)..=(space, address)).next_back()?;
        (address - start < window.len).then_some((&*window.registers, address - start))
    }
}
