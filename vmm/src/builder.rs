//! Puts a machine together.

use std::io::Write;
use std::sync::Arc;

use devices::serial::{self, Serial};
use devices::virtio::Engine;
use devices::virtio::mmio::{NOTIFY_OFFSET, Transport, WINDOW_LEN};
use devices::{Description, Device, Memory, Tracer};

use crate::bus::Bus;
use crate::error::During;
use crate::hypervisor::{Hypervisor, Origin, Space, Vm};
use crate::memory::layers::Extents;
use crate::processors::Processor;
use crate::snapshot::Core;
use crate::{Boot, Controls, Error, Machine, Snapshot, arch, device_threads, memory};

/// A machine's devices, before it has a processor.
#[derive(Default)]
pub struct MachineBuilder {
    devices: Vec<Box<dyn Device>>,
    tracer: Tracer,
    starts_paused: bool,
}

impl MachineBuilder {
    /// A machine with no devices.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts `device` in the next slot.
    pub fn device(self, device: impl Device + 'static) -> Self {
        self.boxed_device(Box::new(device))
    }

    /// The same, for a device whose type is chosen at run time.
    pub fn boxed_device(mut self, device: Box<dyn Device>) -> Self {
        self.devices.push(device);
        self
    }

    /// Records register accesses and requests.
    pub fn tracer(self, tracer: Tracer) -> Self {
        Self { tracer, ..self }
    }

    /// Under a hypervisor, has the guest wait for [`Controls::resume`].
    pub fn paused(self, starts_paused: bool) -> Self {
        Self { starts_paused, ..self }
    }

    /// The devices so far, in slot order.
    #[doc(hidden)]
    pub fn descriptions(&self) -> Vec<Description> {
        self.devices.iter().map(|device| device.describe()).collect()
    }

    /// Starts the guest on `hypervisor`. Its serial port writes to `console`.
    pub fn boot(
        self,
        hypervisor: impl Hypervisor,
        boot: Boot,
        console: impl Write + Send + 'static,
    ) -> Result<(Machine, Controls), Error> {
        boot.check()?;
        let memory = memory::allocate(arch::ram_ranges(u64::from(boot.memory_mib) << 20))?;
        let devices = self.devices.len();
        let (vm, entry) =
            create_vm_during(hypervisor, &memory, boot.cpus, || arch::load(&memory, &boot, devices))?;
        let origins =
            [Origin::Entry(entry?)].into_iter().chain((1..boot.cpus).map(|_| Origin::Reset)).collect();
        let starts_paused = self.starts_paused;
        let (machine, mut controls) = self.assemble(&vm, memory, Vec::new(), origins, console)?;
        (!starts_paused).then(|| controls.resume());
        Ok((machine, controls))
    }

    /// Goes on from `snapshot`. The devices must be of the same kinds as those saved, in the same order.
    pub fn restore(
        self,
        hypervisor: impl Hypervisor,
        Snapshot { state, layers, working_set, is_watched }: Snapshot,
        console: impl Write + Send + 'static,
    ) -> Result<(Machine, Controls), Error> {
        let refusal = |error: std::io::Error| Error::Snapshot(error.to_string());
        let memory = memory::allocate(arch::ram_ranges(u64::from(state.memory_mib) << 20))?;
        for (file, extents) in layers.iter().zip(&state.memory) {
            memory::layers::map(&memory, file, extents).map_err(refusal)?;
        }
        let has_huge_code = memory::expect_scattered_reads(&memory, arch::KERNEL_CODE);
        if is_watched {
            let skipped = if has_huge_code { arch::KERNEL_CODE } else { 0..0 };
            memory::working_set::watch(&memory, &state.memory, skipped);
        }
        let cpus = state.vcpus.len() as u8;
        let (vm, ()) = create_vm_during(hypervisor, &memory, cpus, || working_set.copy_written(&memory))?;

        let (origins, starts_paused) =
            (state.vcpus.into_iter().map(Origin::Saved).collect(), self.starts_paused);
        let (machine, mut controls) = self.assemble(&vm, memory, state.memory, origins, console)?;
        controls.core.iter().flat_map(|core| &core.processors).try_for_each(Processor::settle)?;
        // Devices come last, since they may raise interrupts at once.
        vm.restore(state.vm)?;
        controls.core.as_ref().map_or(Ok(()), |core| core.bus.restore(state.devices)).map_err(refusal)?;
        if let Some(first) = controls.core.iter().flat_map(|core| &core.processors).next() {
            first.map_ahead(working_set.runs());
        }
        (!starts_paused).then(|| controls.resume());
        Ok((machine, controls))
    }

    /// Its vCPUs are left paused.
    fn assemble(
        self,
        vm: &Arc<impl Vm>,
        memory: Memory,
        base: Vec<Extents>,
        origins: Vec<Origin>,
        console: impl Write + Send + 'static,
    ) -> Result<(Machine, Controls), Error> {
        if self.devices.len() > arch::slots().len() {
            return Err(Error::Unsupported(format!("a machine has at most {} devices", arch::slots().len())));
        }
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
        for (engine, (address, number)) in engines.iter().cloned().zip(arch::slots()) {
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
        }

        let bus = Arc::new(bus);
        let start = |(origin, index)| Processor::start(&mut machine, vm, &bus, index, origin);
        let processors = origins.into_iter().zip(0..).map(start).collect::<Result<_, _>>()?;
        vm.complete()?;
        let saved_vm = vm.clone();
        let core = Core { processors, bus, save_vm: Box::new(move || saved_vm.save()), memory, base };
        Ok((machine, Controls { engines, core: Some(core), is_paused: true }))
    }

    /// Gives each device its thread.
    pub(crate) fn start_devices(self) -> Result<(Machine, Vec<Arc<Engine>>), Error> {
        let mut machine = Machine::new();
        let start = |device| {
            let engine = Arc::new(Engine::new(device, &self.tracer).during("set up a device")?);
            device_threads::start(&mut machine, &engine)?;
            Ok(engine)
        };
        let engines = self.devices.into_iter().map(start).collect::<Result<_, Error>>()?;
        Ok((machine, engines))
    }
}

/// Creates the VM while `fill_memory` runs on another thread, since KVM mostly waits as it does that.
fn create_vm_during<H: Hypervisor, T: Send>(
    hypervisor: H,
    memory: &Memory,
    cpus: u8,
    fill_memory: impl FnOnce() -> T + Send,
) -> Result<(Arc<H::Vm>, T), Error> {
    memory::conceal(memory);
    std::thread::scope(|scope| {
        let filling =
            std::thread::Builder::new().spawn_scoped(scope, fill_memory).during("start a thread")?;
        let vm = hypervisor.create_vm(memory, cpus);
        let filled = filling.join().map_err(|_| Error::Panicked("loader".into()))?;
        Ok((Arc::new(vm?), filled))
    })
}
