//! Puts a machine together, and ends it.

use std::io::Write;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use devices::serial::{self, Serial};
use devices::virtio::Engine;
use devices::virtio::mmio::{NOTIFY_OFFSET, Transport, WINDOW_LEN};
use devices::{Description, Device, Tracer};

use crate::bus::Bus;
use crate::error::During;
use crate::hypervisor::{Hypervisor, Space, Vm};
use crate::{Boot, Error, arch, event_loop, memory, processors};

/// A machine's devices, before it has a processor.
#[derive(Default)]
pub struct MachineBuilder {
    devices: Vec<Box<dyn Device>>,
    tracer: Tracer,
}

impl MachineBuilder {
    /// A machine with no devices.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts `device` in the next slot.
    pub fn device(mut self, device: impl Device + 'static) -> Self {
        self.devices.push(Box::new(device));
        self
    }

    /// Records register accesses and requests.
    pub fn tracer(self, tracer: Tracer) -> Self {
        Self { tracer, ..self }
    }

    /// The devices so far, in slot order.
    pub fn descriptions(&self) -> Vec<Description> {
        self.devices.iter().map(|device| device.describe()).collect()
    }

    /// Starts the guest on `hypervisor`. Its serial port writes to `console`.
    pub fn boot(
        self,
        hypervisor: impl Hypervisor,
        mut boot: Boot,
        console: impl Write + Send + 'static,
    ) -> Result<Machine, Error> {
        boot.check()?;
        if self.devices.len() > arch::slots().len() {
            return Err(Error::Unsupported(format!("a machine has at most {} devices", arch::slots().len())));
        }
        let memory = memory::allocate(boot.memory_mib)?;
        let vm = Arc::new(hypervisor.create_vm(&memory, boot.cpus)?);
        let line = |number| {
            let vm = vm.clone();
            move || vm.interrupt(number)
        };

        let mut bus = Bus::default();
        let (space, address, number) = arch::SERIAL;
        let tracer = self.tracer.clone();
        bus.insert(
            space,
            address,
            serial::REGISTER_COUNT,
            Serial::new(Box::new(console), line(number), &tracer),
        );

        let (mut machine, engines) = self.start_devices()?;
        for (engine, (address, number)) in engines.into_iter().zip(arch::slots()) {
            // A bound doorbell is faster, but its writes would be missing from the trace.
            if !tracer.is_on() {
                vm.bind_doorbell(address + NOTIFY_OFFSET, engine.doorbell())?;
            }
            bus.insert(
                Space::Memory,
                address,
                WINDOW_LEN,
                Transport::new(engine, memory.clone(), line(number)),
            );
            boot = boot.arguments(&format!("virtio_mmio.device={WINDOW_LEN}@{address:#x}:{number}"));
        }

        let entry = arch::load(&memory, &boot)?;
        processors::start(&mut machine, &vm, bus, boot.cpus, entry)?;
        Ok(machine)
    }

    /// Gives each device its thread.
    pub(crate) fn start_devices(self) -> Result<(Machine, Vec<Arc<Engine>>), Error> {
        let (report, endings) = mpsc::channel();
        let mut machine = Machine { report, endings, stoppers: Vec::new(), threads: Vec::new() };
        let start = |device| {
            let engine = Arc::new(Engine::new(device, &self.tracer).during("set up a device")?);
            event_loop::start(&mut machine, &engine)?;
            Ok(engine)
        };
        let engines = self.devices.into_iter().map(start).collect::<Result<_, Error>>()?;
        Ok((machine, engines))
    }
}

/// A running machine: a set of threads, of which the first to return ends it. Dropping it is a
/// power cut.
pub struct Machine {
    report: mpsc::Sender<Result<(), Error>>,
    endings: mpsc::Receiver<Result<(), Error>>,
    stoppers: Vec<Box<dyn FnOnce() + Send>>,
    threads: Vec<JoinHandle<()>>,
}

impl Machine {
    /// Blocks until the guest powers off, reboots or panics. To tell those apart, give its console
    /// to a [`Tail`](crate::console::Tail). Call it once, and then drop the machine.
    pub fn wait(&mut self) -> Result<(), Error> {
        self.endings.recv().unwrap_or(Ok(()))
    }

    pub(crate) fn spawn(
        &mut self,
        name: String,
        work: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let report = self.report.clone();
        let thread = thread::Builder::new().name(name.clone()).spawn(move || {
            let ending = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            let _ = report.send(ending.unwrap_or(Err(Error::Panicked(name))));
        });
        self.threads.push(thread.during("start a thread")?);
        Ok(())
    }

    /// Registers what makes a thread return.
    pub(crate) fn on_stop(&mut self, stop: impl FnOnce() + Send + 'static) {
        self.stoppers.push(Box::new(stop));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stoppers.drain(..).rev().for_each(|stop| stop());
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
