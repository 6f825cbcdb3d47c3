//! One thread for each vCPU.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};

use crate::bus::Bus;
use crate::hypervisor::{Entry, Exit, Vcpu, Vm};
use crate::{Error, Machine};

/// Starts `count` vCPUs. The first, which enters the kernel, goes last, because the guest expects
/// the others to exist when it wakes them.
pub fn start(
    machine: &mut Machine,
    vm: &Arc<impl Vm>,
    bus: Bus,
    count: u8,
    entry: Entry,
) -> Result<(), Error> {
    let bus = Arc::new(bus);
    for index in (0..count).rev() {
        let stopping = Arc::new(AtomicBool::new(false));
        let (created, creation) = mpsc::channel();
        let (vm, bus, stop) = (vm.clone(), bus.clone(), stopping.clone());
        machine.spawn(format!("vcpu{index}"), move || {
            match vm.create_vcpu(index, (index == 0).then_some(entry)) {
                Ok(vcpu) => {
                    let _ = created.send(Ok(vcpu.kicker()));
                    run(vcpu, &bus, &stopping)
                }
                Err(error) => {
                    let _ = created.send(Err(error));
                    Ok(())
                }
            }
        })?;
        let kick = creation.recv().map_err(|_| Error::Panicked(format!("vcpu{index}")))??;
        machine.on_stop(move || {
            stop.store(true, Ordering::SeqCst);
            kick();
        });
    }
    Ok(())
}

fn run(mut vcpu: impl Vcpu, bus: &Bus, stopping: &AtomicBool) -> Result<(), Error> {
    while !stopping.load(Ordering::SeqCst) {
        match vcpu.run()? {
            Exit::Read(space, address, data) => bus.read(space, address, data),
            Exit::Write(space, address, data) => bus.write(space, address, data),
            Exit::Kicked => {}
            Exit::Stopped => break,
        }
    }
    Ok(())
}
