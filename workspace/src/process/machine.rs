//! The machine process: vCPUs and devices. Its stdout is the guest's console.

use std::fs::File;
use std::{io, process, thread};

use devices::Tracer;
use devices::block::{Access, Block};
use devices::entropy::Entropy;
use devices::vsock::{Switchboard, Vsock};
use vmm::kvm::Kvm;
use vmm::{Machine, MachineBuilder};

use super::channel::{Channel, Fd};
use super::guest::{self, IMAGE_SERIAL, WRITABLE_SERIAL};
use super::messages::{FromMachine, Parts, ToMachine};
use crate::Result;
use crate::error::Cannot;

pub fn serve(supervisor: Channel) -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let (mut machine, switchboard) = match start(&supervisor, supervisor.receive()?) {
        Ok(started) => started,
        Err(error) => return supervisor.send(&FromMachine::Ended(Err(error))),
    };
    supervisor.send(&FromMachine::Started)?;
    let orders = supervisor.clone();
    thread::Builder::new().spawn(move || obey(&orders, &switchboard))?;
    // The reason goes before the machine is dropped, which closes its connections and takes time.
    supervisor.send(&FromMachine::Ended(machine.wait().map_err(Into::into)))
}

fn start(supervisor: &Channel, parts: Parts) -> Result<(Machine, Switchboard)> {
    let disk = |fd: Fd, serial, access| Block::new(fd.0.into(), serial, access).cannot("open a disk");
    let (vsock, switchboard) = Vsock::new().cannot("make the socket device")?;
    switchboard.accept_once(protocol::CONTROL_PORT, parts.control.0.into()).cannot("listen for init")?;

    let builder = MachineBuilder::new()
        .tracer(parts.trace.map_or_else(Tracer::default, |fd| Tracer::new(File::from(fd.0))))
        .device(vsock)
        .device(Entropy)
        .device(disk(parts.image, IMAGE_SERIAL, Access::ReadOnly)?)
        .device(disk(parts.writable, WRITABLE_SERIAL, Access::Throwaway)?);

    let machine = match parts.hypervisor {
        Some((kvm, kernel)) => {
            builder.boot(Kvm::from(kvm.0), guest::boot(kernel.0.into(), parts.resources), io::stdout())
        }
        None => {
            let ids = builder.descriptions().iter().map(|device| device.id).collect();
            builder.serve(ask_for_emulator(supervisor, ids).cannot("reach the supervisor")?)
        }
    };
    Ok((machine?, switchboard))
}

fn ask_for_emulator(supervisor: &Channel, ids: Vec<u32>) -> io::Result<Vec<std::os::unix::net::UnixStream>> {
    supervisor.send(&FromMachine::NeedsEmulator(ids))?;
    let ToMachine::Emulator(sockets) = supervisor.receive()? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    Ok(sockets.into_iter().map(|socket| socket.0.into()).collect())
}

fn obey(supervisor: &Channel, switchboard: &Switchboard) {
    while let Ok(ToMachine::Connect(port, socket)) = supervisor.receive() {
        // If the device has no room, the socket closes, and that tells its other end.
        let _ = switchboard.connect(port, socket.0.into());
    }
    process::exit(0);
}
