//! A VM that exists only to be saved or measured. It has the CPUs, memory and devices of a launch, and none of its data.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use protocol::Features;

use crate::error::Cannot;
use crate::guest::{Guest, Init};
use crate::state::{FileIdentity, NewMemory, SavedMachine};
use crate::vm::channel::{Channel, Fd};
use crate::vm::hypervisor_handle::Hypervisor;
use crate::vm::messages::{Disk, FromMachine, Launch, MachineCommand, MachineConfig, SavedState, ToMachine};
use crate::vm::supervisor::children::Children;
use crate::vm::supervisor::diagnosis::CONSOLE_HEADING;
use crate::{Error, Result};

/// How long the machine or init may take over one reply.
const TIMEOUT: Duration = Duration::from_secs(90);

/// Dropping this ends the VM.
pub struct TemplateVm {
    children: Children,
    machine: Channel,
    init: Init,
    /// The other end of the gateway's link. Nothing reads it, so the guest reaches nothing.
    _link: UnixStream,
}

impl TemplateVm {
    /// Restores `saved`, or else boots. The first disks are `disks`, and the rest are empty.
    pub fn start(launch: &Launch, saved: Option<SavedState>, disks: Vec<Disk>) -> Result<Self> {
        let (config, init, link) = configure(launch, saved, disks).cannot("prepare a machine")?;
        let mut children = Children::default();
        let machine = children.start_machine(None, mpsc::sync_channel(0).0)?;
        let vm = Self { children, machine, init: Init::new(init), _link: link };

        base::os::sockets::set_read_timeout(vm.machine.socket(), Some(TIMEOUT))
            .and_then(|()| vm.machine.send(&config))
            .cannot("send the machine its configuration")?;
        match vm.receive()? {
            FromMachine::Started { .. } => Ok(vm),
            _ => Err(stopped()),
        }
    }

    pub fn ask_init<T>(&mut self, ask: impl FnOnce(&mut Init) -> io::Result<Result<T>>) -> Result<T> {
        let error = match ask(&mut self.init) {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        // The connection closes when the machine ends, and that may have said why.
        if error.kind() == io::ErrorKind::UnexpectedEof {
            self.receive()?;
        }
        let console = self.children.kill_and_report().console.lines(1).concat();
        let heading = if console.is_empty() { "" } else { CONSOLE_HEADING };
        Err(Error::invalid(format!("{}{heading} {console:.200}", lost("guest", &error)).trim_end(), ""))
    }

    pub fn execute(&self, command: MachineCommand) -> Result<String> {
        command.send_to(&self.machine).cannot("reach the machine")?;
        match self.receive()? {
            FromMachine::Done(outcome) => outcome.map_err(Error::sanitized),
            _ => Err(stopped()),
        }
    }

    /// Saves the paused VM in `folder`, which already has the layers `kept` and the `disks`.
    pub fn save<'a>(
        &self,
        folder: &Path,
        kept: &[FileIdentity],
        disks: impl IntoIterator<Item = &'a str>,
    ) -> Result<()> {
        let top = NewMemory::create(folder)?;
        let state = self.execute(MachineCommand::Save {
            kept: kept.len(),
            layer: top.share()?.into(),
            is_shared: true,
        })?;
        SavedMachine::write(folder, kept, top, disks, folder, &state)
    }

    pub fn guest(&self) -> Arc<dyn Guest> {
        Arc::new(Ports(self.machine.clone()))
    }

    fn receive(&self) -> Result<FromMachine> {
        match self.machine.receive() {
            Ok(FromMachine::Ended(Err(error))) => Err(error.sanitized()),
            received => received.map_err(|error| lost("machine", &error)),
        }
    }
}

impl Drop for TemplateVm {
    fn drop(&mut self) {
        self.children.kill_and_report();
    }
}

fn stopped() -> Error {
    lost("guest", &io::ErrorKind::UnexpectedEof.into())
}

/// Says why the connection to the guest or to the machine failed with `error`.
fn lost(part: &str, error: &io::Error) -> Error {
    let what = match error.kind() {
        io::ErrorKind::WouldBlock => format!("did not answer for {} s", TIMEOUT.as_secs()),
        _ => "stopped".into(),
    };
    Error::invalid(format!("the {part} that was to be saved {what}"), "")
}

struct Ports(Channel);

impl Guest for Ports {
    fn open(&self, port: u32) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().cannot("connect to the guest")?;
        self.0.send(&ToMachine::Connect(port, theirs.into())).cannot("connect to the guest")?;
        Ok(ours)
    }

    fn explain(&self, error: &io::Error) -> Error {
        lost("guest", error)
    }

    fn features(&self) -> Result<Features> {
        Ok(Features::current())
    }
}

/// Returns the machine's configuration, and our ends of init's connection and of the gateway's link.
fn configure(
    launch: &Launch,
    saved: Option<SavedState>,
    mut disks: Vec<Disk>,
) -> io::Result<(MachineConfig, UnixStream, UnixStream)> {
    for disk in &launch.disks[disks.len()..] {
        disks.push(Disk {
            serial: disk.serial.clone(),
            location: String::new(),
            file: File::open("/dev/null")?.into(),
            layers: Vec::new(),
            access: disk.access,
        });
    }
    let (init, control) = UnixStream::pair()?;
    base::os::sockets::set_read_timeout(&init, Some(TIMEOUT))?;
    let (unread_link, link) = UnixStream::pair()?;
    let hypervisor = launch.hypervisor.as_ref().map(Hypervisor::try_clone).transpose()?;
    let kernel = Fd(launch.kernel.0.try_clone()?);

    let config = MachineConfig {
        resources: launch.resources,
        hypervisor: hypervisor.map(|hypervisor| (hypervisor, kernel)),
        saved,
        disks,
        control: control.into(),
        link: launch.configuration.network.map(|_| link.into()),
        listening: Vec::new(),
        devices: launch.devices.clone(),
        trace: None,
        sends_log: false,
    };
    Ok((config, init, unread_link))
}
