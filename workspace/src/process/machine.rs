//! The machine process: vCPUs and devices. Its stdout is the guest's console.

use std::fs::File;
use std::{io, process, thread};

use devices::Tracer;
use devices::block::Block;
use devices::entropy::Entropy;
use devices::net::Net;
use devices::vsock::{Switchboard, Vsock};
use net::gateway::Gateway;
use vmm::kvm::Kvm;
use vmm::{Machine, MachineBuilder};

use super::channel::Channel;
use super::guest;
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
    let (vsock, switchboard) = Vsock::new().cannot("make the socket device")?;
    switchboard.accept_once(protocol::CONTROL_PORT, parts.control.0.into()).cannot("listen for init")?;
    for port in parts.listening {
        let supervisor = supervisor.clone();
        switchboard.listen(port, move |call| _ = supervisor.send(&FromMachine::Call(call)));
    }

    let mut builder = MachineBuilder::new()
        .tracer(parts.trace.map_or_else(Tracer::default, |fd| Tracer::new(File::from(fd.0))))
        .device(vsock)
        .device(Entropy);
    for disk in parts.disks {
        builder =
            builder.device(Block::new(disk.file.0.into(), &disk.serial, disk.access).cannot("open a disk")?);
    }
    if let Some(link) = parts.link {
        builder = builder.device(Net::new(Gateway::new(link.0.into()).cannot("make the gateway")?));
    }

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
    loop {
        // If this process or the device has no room, the socket closes, and that tells its other end.
        match supervisor.receive() {
            Ok(ToMachine::Connect(port, socket)) => _ = switchboard.connect(port, socket.0.into()),
            Ok(ToMachine::Answer(call, socket)) => {
                switchboard.answer(call, socket.map(|socket| socket.0.into()))
            }
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {}
            _ => process::exit(0),
        }
    }
}
