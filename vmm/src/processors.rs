//! One thread for each vCPU.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use devices::Saved;

use crate::bus::Bus;
use crate::hypervisor::{Exit, Kicker, Origin, Vcpu, Vm};
use crate::{Error, Machine};

/// A vCPU, as other threads know it. It starts paused.
pub struct Processor {
    orders: Sender<Order>,
    kick: Arc<Kicker>,
}

enum Order {
    /// The sender is dropped once it has.
    Pause(Sender<()>),
    Settle(Sender<Result<(), Error>>),
    Save(Sender<Result<Saved, Error>>),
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
        let ((created, creation), (orders, inbox)) = (mpsc::channel(), mpsc::channel());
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
        let twin = Self { orders: orders.clone(), kick: kick.clone() };
        machine.on_stop(move || twin.interrupt_with(Order::Stop));
        Ok(Self { orders, kick })
    }

    /// Returns once none of them is in the guest.
    pub fn pause_all(processors: &[Self]) {
        let (pending, paused) = mpsc::channel();
        processors.iter().for_each(|processor| processor.interrupt_with(Order::Pause(pending.clone())));
        drop(pending);
        let _ = paused.recv();
    }

    pub fn resume(&self) {
        let _ = self.orders.send(Order::Resume);
    }

    pub fn settle(&self) -> Result<(), Error> {
        self.ask(Order::Settle)
    }

    pub fn save(&self) -> Result<Saved, Error> {
        self.ask(Order::Save)
    }

    fn ask<T>(&self, order: fn(Sender<Result<T, Error>>) -> Order) -> Result<T, Error> {
        let (sender, answer) = mpsc::channel();
        let _ = self.orders.send(order(sender));
        answer.recv().unwrap_or_else(|_| Err(Error::Vcpu("it has ended".into())))
    }

    fn interrupt_with(&self, order: Order) {
        let _ = self.orders.send(order);
        (self.kick)();
    }
}

fn run(mut vcpu: impl Vcpu, bus: &Bus, orders: &Receiver<Order>) -> Result<(), Error> {
    let mut is_paused = true;
    loop {
        while let Some(order) = if is_paused { orders.recv().ok() } else { orders.try_recv().ok() } {
            match order {
                Order::Pause(_pending) => is_paused = true,
                Order::Settle(answer) => _ = answer.send(vcpu.settle()),
                Order::Save(answer) => _ = answer.send(vcpu.save()),
                Order::Resume => is_paused = false,
                Order::Stop => return Ok(()),
            }
        }
        // Orders wait for a kick, because a register access is not complete until the next run.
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
