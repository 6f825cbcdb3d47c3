//! The machine process: vCPUs and devices. Its stdout is the guest's console. It confines itself before it
//! reads a snapshot or a disk.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Instant;
use std::{io, process, thread};

use base::debug_log::{self, Destination};
use devices::balloon::Balloon;
use devices::block::{Access, Block};
use devices::disk::{self, Layer};
use devices::entropy::Entropy;
use devices::net::Net;
use devices::vsock::{Muxer, Vsock};
use devices::{Device, Tracer};
use net::gateway::Gateway;
use vmm::{Controls, Machine, MachineBuilder, Native, Snapshot, confinement};

use super::channel::{Channel, Fd};
use super::device_models::create_device;
use super::messages::{Confined, Disk, FromMachine, MachineCommand, MachineConfig, SavedState, ToMachine};
use crate::error::Cannot;
use crate::guest::boot_config;
use crate::{Error, ErrorKind, Result};

/// What the supervisor's commands act on.
struct Handles {
    muxer: Muxer,
    /// The writable disks, by serial number.
    disks: HashMap<String, disk::Disk>,
    /// What [`MachineCommand::OpenStacks`] has opened, by serial number.
    next_stacks: HashMap<String, disk::Disk>,
}

type Started = (Machine, Controls, Handles);

pub fn serve(supervisor: Channel) -> io::Result<()> {
    base::os::process::die_with_parent()?;
    let config: MachineConfig = match supervisor.receive() {
        // The supervisor has refused the start, and reports why.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
        received => received?,
    };
    if config.sends_log {
        let supervisor = supervisor.clone();
        debug_log::start(Destination::Forward(Box::new(move |line| {
            _ = supervisor.send(&FromMachine::Log(line))
        })));
    }

    let is_restored = config.saved.is_some();
    let locations: Vec<_> =
        config.disks.iter().map(|disk| (disk.serial.clone(), disk.location.clone())).collect();
    let ((mut machine, mut controls, handles), confinement) = match confine_and_start(&supervisor, config) {
        Ok(started) => started,
        Err(error) => return supervisor.send(&FromMachine::Ended(Err(error))),
    };

    log::debug!("the guest {}", if is_restored { "resumes" } else { "boots" });
    controls.resume();
    supervisor.send(&FromMachine::Started { is_restored, confinement })?;

    let commands = supervisor.clone();
    thread::Builder::new().spawn(move || serve_commands(&commands, controls, handles))?;
    // The reason is sent before the machine is dropped, which closes its connections and takes time.
    supervisor.send(&FromMachine::Ended(machine.wait().map_err(|error| explain(error, &locations))))
}

/// Converts `error`, naming the host path if its disk is full. `locations` has each disk's serial and location.
fn explain(error: vmm::Error, locations: &[(String, String)]) -> Error {
    let vmm::Error::StorageFull { device, source, .. } = &error else { return error.into() };
    let disk = locations.iter().find(|(serial, _)| device.strip_prefix("block:") == Some(serial));
    let location = disk.map_or(device, |(_, location)| location);
    Error::new(
        ErrorKind::ResourceExhausted,
        format!("the host's disk that holds {location} is full, so the guest was stopped: {source}"),
        "Free some disk space there, and try again. `microagent gc` frees what the state directory no longer needs.",
    )
}

/// The hypervisor's device and the kernel's file are closed when this returns, before the guest runs.
fn confine_and_start(supervisor: &Channel, mut config: MachineConfig) -> Result<(Started, Confined)> {
    let attached = config.devices.iter().map(create_device).collect::<Result<_>>()?;
    if base::os::process::has_threads() {
        let remedy =
            "Call serve_if_helper before any runtime or thread starts, and start none in making a device.";
        return Err(Error::invalid(
            "the machine cannot be confined, since its program has started threads",
            remedy,
        ));
    }

    let hypervisor = match config.hypervisor.take() {
        Some((hypervisor, kernel)) => Some((hypervisor.open(config.resources.memory_mib)?, kernel.0.into())),
        None => None,
    };

    let began = Instant::now();
    let layers = confine(&config)?;
    let confined = (layers, began.elapsed());
    log::debug!("confined by {:?}", confined.0);

    let snapshot = config.saved.take().map(open_snapshot).transpose()?;
    Ok((start(supervisor, &config, hypervisor, snapshot, attached)?, confined))
}

fn open_snapshot(saved: SavedState) -> Result<Snapshot> {
    let layers = saved.layers.into_iter().map(|fd| fd.0.into()).collect();
    let snapshot = Snapshot::new(&saved.state, layers)?.watched(saved.is_watched);
    Ok(match saved.working_set {
        Some(file) => snapshot.with_working_set(&file.0.into()),
        None => snapshot,
    })
}

fn confine(config: &MachineConfig) -> Result<Vec<confinement::Layer>> {
    let len = |disk: &Disk| match disk.layers.last() {
        Some((_, len)) => Ok(*len),
        None => rustix::fs::fstat(&disk.file.0).map(|file| file.st_size.unsigned_abs()),
    };
    let lens = config.disks.iter().map(len).collect::<Result<Vec<_>, _>>().cannot("measure a disk")?;
    Ok(confinement::confine(config.resources.memory_mib, lens.into_iter().max().unwrap_or(0))?)
}

fn clone_fd<T: From<OwnedFd>>(fd: &Fd) -> Result<T> {
    fd.0.try_clone().map(T::from).cannot("copy a descriptor")
}

fn open_disk(given: &Disk) -> Result<disk::Disk> {
    let open_layer = |(file, len): &(Fd, u64)| Layer::open(clone_fd(file)?, *len).cannot("open a disk");
    let base = clone_fd(&given.file)?;
    let layers = given.layers.iter().map(open_layer).collect::<Result<_>>()?;
    disk::Disk::new(base, layers).cannot("open a disk")
}

/// Builds the machine, paused. The order of the devices is a part of every snapshot.
fn start(
    supervisor: &Channel,
    config: &MachineConfig,
    hypervisor: Option<(Native, File)>,
    snapshot: Option<Snapshot>,
    attached: Vec<Box<dyn Device>>,
) -> Result<Started> {
    let (vsock, muxer) = Vsock::new().cannot("make the socket device")?;
    muxer.accept_once(protocol::CONTROL_PORT, clone_fd(&config.control)?).cannot("listen for init")?;
    for port in &config.listening {
        let supervisor = supervisor.clone();
        muxer.listen(*port, move |call| _ = supervisor.send(&FromMachine::Call(call)));
    }

    let tracer = match &config.trace {
        Some(file) => Tracer::new(clone_fd::<File>(file)?),
        None => Tracer::default(),
    };
    let mut builder =
        MachineBuilder::new().paused(true).tracer(tracer).device(vsock).device(Entropy::default());
    let mut disks = HashMap::new();

    // QEMU runs all its vCPUs on one thread.
    let disk_queues = if hypervisor.is_some() { config.resources.cpus.try_into().unwrap_or(1) } else { 1 };
    for given in &config.disks {
        let disk = open_disk(given)?;
        let block = Block::new(disk.clone(), &given.serial, given.access).cannot("open a disk")?;
        builder = builder.device(block.queues(disk_queues));
        if given.access != Access::ReadOnly {
            disks.insert(given.serial.clone(), disk);
        }
    }
    if let Some(link) = &config.link {
        builder = builder.device(Net::new(Gateway::new(clone_fd(link)?).cannot("make the gateway")?));
    }

    if hypervisor.is_some() {
        builder = builder.device(Balloon::default());
    }
    builder = attached.into_iter().fold(builder, MachineBuilder::boxed_device);

    log::debug!(
        "devices: {:?}",
        Vec::from_iter(builder.descriptions().into_iter().map(|device| device.name))
    );

    let (machine, controls) = match (hypervisor, snapshot) {
        (Some((hypervisor, _)), Some(snapshot)) => builder.restore(hypervisor, snapshot, io::stdout()),
        (Some((hypervisor, kernel)), None) => {
            builder.boot(hypervisor, boot_config(kernel, config.resources), io::stdout())
        }
        #[cfg(target_os = "macos")]
        (None, _) => return Err(crate::config::Backend::Emulated.wrong_system()),
        #[cfg(target_os = "linux")]
        (None, _) => {
            let ids = builder.descriptions().iter().map(|device| device.id).collect();
            builder.serve(ask_for_emulator(supervisor, ids).cannot("reach the supervisor")?)
        }
    }?;
    Ok((machine, controls, Handles { muxer, disks, next_stacks: HashMap::new() }))
}

#[cfg(target_os = "linux")]
fn ask_for_emulator(supervisor: &Channel, ids: Vec<u32>) -> io::Result<Vec<std::os::unix::net::UnixStream>> {
    supervisor.send(&FromMachine::NeedsEmulator(ids))?;
    let ToMachine::Emulator(sockets) = supervisor.receive()? else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    Ok(sockets.into_iter().map(|socket| socket.0.into()).collect())
}

fn serve_commands(supervisor: &Channel, mut controls: Controls, mut handles: Handles) {
    loop {
        // If this process or the device has no room, the socket closes, and that tells its other end.
        match supervisor.receive() {
            Ok(ToMachine::Connect(port, socket)) => _ = handles.muxer.connect(port, socket.0.into()),
            Ok(ToMachine::Answer(call, socket)) => {
                handles.muxer.answer(call, socket.map(|socket| socket.0.into()))
            }
            Ok(ToMachine::MachineCommand) => {
                let command = supervisor.receive().cannot("receive a command from the supervisor");
                let outcome = command.and_then(|command| execute(command, &mut controls, &mut handles));
                _ = supervisor.send(&FromMachine::Done(outcome))
            }
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {}
            _ => process::exit(0),
        }
    }
}

fn execute(command: MachineCommand, controls: &mut Controls, handles: &mut Handles) -> Result<String> {
    match command {
        MachineCommand::Pause => controls.pause(),
        MachineCommand::Resume => controls.resume(),
        MachineCommand::Flush(serial) => {
            handles.disks.get(&serial).map_or(Ok(()), disk::Disk::flush).cannot("write out a disk")?
        }
        MachineCommand::OpenStacks(stacks) => {
            // `Cover` would do this, with the guest paused.
            flush_covered(handles)?;
            let open = |given: Disk| Ok((given.serial.clone(), open_disk(&given)?));
            handles.next_stacks = stacks.into_iter().map(open).collect::<Result<_>>()?;
        }
        MachineCommand::Cover => {
            for (serial, next) in handles.next_stacks.drain() {
                handles
                    .disks
                    .get(&serial)
                    .map_or(Ok(()), |disk| disk.cover(next))
                    .cannot("add a layer to a disk")?;
            }
        }
        MachineCommand::FlushCovered => flush_covered(handles)?,
        MachineCommand::Save { kept, layer, is_shared } => {
            return Ok(controls.save_layer(kept, &layer.0.into(), is_shared)?);
        }
        MachineCommand::SaveWorkingSet(file) => controls.save_working_set(&file.0.into())?,
    }
    Ok(String::new())
}

fn flush_covered(handles: &Handles) -> Result<()> {
    handles.disks.values().try_for_each(disk::Disk::flush_covered).cannot("write out a disk")
}
