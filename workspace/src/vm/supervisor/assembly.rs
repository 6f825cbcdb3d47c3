//! Puts together all that one boot needs: its network, its record, its machine and its socket.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use protocol::control::Configuration;

use super::children::Children;
use super::events::{self, SupervisorEvent};
use super::machine_client::MachineClient;
use super::network::Network;
use super::recorder::Recorder;
use super::vm_control::VmControl;
use super::{control_socket, origin};
use crate::Result;
use crate::error::Cannot;
use crate::state::WorkspaceDir;
use crate::vm::channel::{Channel, Fd};
use crate::vm::messages::{Launch, MachineConfig};

/// What must be cleared up, however the boot ends.
#[derive(Default)]
pub struct BootResources {
    pub children: Children,
    pub recorder: Option<Arc<Mutex<Recorder>>>,
    pub control: Option<Arc<VmControl>>,
    pub network: Option<Arc<Network>>,
    /// The thread that runs the workspace's own command.
    pub workload: Option<JoinHandle<()>>,
    /// The warm snapshot that the guest came from, until the guest is ready.
    pub warm_snapshot: Option<PathBuf>,
}

/// A machine that has been told to start.
pub struct Assembly {
    pub machine: Channel,
    pub machine_client: Arc<MachineClient>,
    pub init: UnixStream,
    /// Taken when the machine has started.
    pub configuration: Option<Configuration>,
    pub kernel_for_qemu: Option<Fd>,
    /// Why a start that should have been warm is cold.
    pub notice: Option<String>,
}

pub fn assemble(
    folder: &WorkspaceDir,
    launch: Launch,
    sender: &SyncSender<SupervisorEvent>,
    held: &mut BootResources,
) -> Result<Assembly> {
    let origin::Found { parts: saved, layers, warm, notice } = origin::find(folder, &launch)?;
    let Launch {
        boot_record,
        resources,
        configuration,
        hypervisor,
        kernel,
        disks,
        devices,
        trace,
        mut network_setup,
        ..
    } = launch;
    let secrets = std::mem::take(&mut network_setup.secrets);
    // A port that is taken leaves the workspace's state as it was.
    let (network, link) = Network::open(folder, network_setup)?;
    held.network = Some(network.clone());
    held.recorder = boot_record
        .map(|boot_record| Recorder::open(folder, boot_record, resources))
        .transpose()?
        .map(|recorder| Arc::new(recorder.into()));
    // There is a socket only while the record is live, so whoever records a death also removes it.
    let listener = held.recorder.as_ref().map(|_| folder.socket().listen()).transpose()?;
    // Whoever stores rules or a quarantine after this finds the socket, and says so.
    network.reload_rules()?;
    listener.as_ref().map(|_| folder.quarantine().check_allows("start")).transpose()?;

    let (init, machines_end) = UnixStream::pair().cannot("make a socket")?;
    let memory = Mutex::new(hypervisor.as_ref().map(|_| layers));
    let (hypervisor, kernel_for_qemu) = match hypervisor {
        Some(hypervisor) => (Some((hypervisor, kernel)), None),
        None => (None, Some(kernel)),
    };
    let machine = held.children.start_machine(Some(folder.output()), sender.clone())?;
    let (control, link, listening) = (machines_end.into(), link.map(Into::into), network.vsock_ports());
    // If a send to the machine fails because it has died, its channel's thread will say so.
    match machine.send(&MachineConfig {
        resources,
        hypervisor,
        saved,
        disks,
        control,
        link,
        listening,
        devices,
        trace,
        sends_log: base::debug_log::is_on(),
    }) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
        sent => sent.cannot("brief the machine")?,
    }
    let (answers, answered) = mpsc::sync_channel(1);
    let machine_client = Arc::new(MachineClient::new(machine.clone(), answered));
    events::from_machine(machine.clone(), machine_client.clone(), network.clone(), answers, sender.clone())?;
    if let Some((recorder, listener)) = held.recorder.clone().zip(listener) {
        let (folder, machine_client, children, events) =
            (folder.clone(), machine_client.clone(), held.children.signaller.clone(), sender.clone());
        let (turn, is_quarantined) = Default::default();
        let control = VmControl {
            folder,
            recorder,
            machine_client,
            network,
            children,
            events,
            memory,
            secrets,
            turn,
            is_quarantined,
        };
        control_socket::serve(listener, held.control.insert(control.into()).clone())?;
        events::from_clock(sender.clone())?;
    }
    held.warm_snapshot = warm;
    Ok(Assembly {
        machine,
        machine_client,
        init,
        configuration: Some(configuration),
        kernel_for_qemu,
        notice,
    })
}
