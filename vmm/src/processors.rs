//! One thread for each vCPU.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use devices::Saved;

use crate::bus::Bus;
use crate::hypervisor::{Exit, Kicker, Origin, Vcpu, Vm};
use crate::{Error, Machine};

/// A handle through which other threads control a vCPU thread. The vCPU starts paused.
pub struct Processor {
    commands: Sender<Command>,
    kick: Arc<Kicker>,
}

enum Command {
    /// The vCPU thread drops the sender once it has paused.
    Pause(Sender<()>),
    Settle(Sender<Result<(), Error>>),
    Save(Sender<Result<Saved, Error>>),
    MapAhead(Vec<(u64, u64)>, Sender<()>),
    Resume,
    Stop,
}

impl Processor {
    pub fn start(
        machine: &mut Machine,
        vm: &Arc<impl Vm>,
        bus: &Arc<Bus>,
        index: u8,
        origin: Origin,
    ) -> Result<Self, Error> {
        let (created, creation) = mpsc::channel();
        let (commands, inbox) = mpsc::channel();
        let (vm, bus) = (vm.clone(), bus.clone());
        machine.spawn(format!("vcpu{index}"), move || match vm.create_vcpu(index, origin) {
            Ok(vcpu) => {
                let _ = created.send(Ok(vcpu.kicker()));
                run(vcpu, &bus, &inbox)
            }
            Err(error) => {
                let _ = created.send(Err(error));
                Ok(())
            }
        })?;

        let kick = Arc::new(creation.recv().map_err(|_| Error::Panicked(format!("vcpu{index}")))??);
        let stop_handle = Self { commands: commands.clone(), kick: kick.clone() };
        machine.on_stop(move || stop_handle.send_and_kick(Command::Stop));
        Ok(Self { commands, kick })
    }

    /// Pauses every vCPU, and returns once none is running guest code.
    pub fn pause_all(processors: &[Self]) {
        let (pending, paused) = mpsc::channel();
        processors.iter().for_each(|processor| processor.send_and_kick(Command::Pause(pending.clone())));
        drop(pending);
        let _ = paused.recv();
    }

    pub fn resume(&self) {
        let _ = self.commands.send(Command::Resume);
    }

    /// Returns once it is done, since a vCPU that ran meanwhile would spin as it waited for this one.
    pub fn map_ahead(&self, runs: Vec<(u64, u64)>) {
        let (pending, done) = mpsc::channel();
        let _ = self.commands.send(Command::MapAhead(runs, pending));
        let _ = done.recv();
    }

    pub fn settle(&self) -> Result<(), Error> {
        self.request(Command::Settle)
    }

    pub fn save(&self) -> Result<Saved, Error> {
        self.request(Command::Save)
    }

    fn request<T>(&self, command: fn(Sender<Result<T, Error>>) -> Command) -> Result<T, Error> {
        let (sender, reply) = mpsc::channel();
        let _ = self.commands.send(command(sender));
        reply.recv().unwrap_or_else(|_| Err(Error::Vcpu("its thread has exited".into())))
    }

    fn send_and_kick(&self, command: Command) {
        let _ = self.commands.send(command);
        (self.kick)();
    }
}

fn run(mut vcpu: impl Vcpu, bus: &Bus, commands: &Receiver<Command>) -> Result<(), Error> {
    let mut is_paused = true;
    loop {
        while let Some(command) = if is_paused { commands.recv().ok() } else { commands.try_recv().ok() } {
            match command {
                Command::Pause(_pending) => is_paused = true,
                Command::Settle(reply) => _ = reply.send(vcpu.settle()),
                Command::Save(reply) => _ = reply.send(vcpu.save()),
                Command::MapAhead(runs, _pending) => vcpu.map_ahead(&runs),
                Command::Resume => is_paused = false,
                Command::Stop => return Ok(()),
            }
        }
        // Commands are read only after a kick, because a register access is not complete until the next run.
        loop {
            match vcpu.run()? {
                Exit::Read(space, address, data) => bus.read(space, address, data),
                Exit::Write(space, address, data) => bus.write(space, address, data),
                Exit::Kicked => break,
                Exit::Stopped => return Ok(()),
            }
        }
    }
}
