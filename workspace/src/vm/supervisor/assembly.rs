//! Sets up what one boot needs: the network, the recorder, the machine process and the control socket.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Instant;

use devices::block::Access;
use parking_lot::Mutex;
use protocol::control::Configuration;

use super::children::Children;
use super::events::{self, SupervisorEvent};
use super::machine_client::MachineClient;
use super::network::Network;
use super::recorder::Recorder;
use super::suspend::SuspendSettings;
use super::vm_control::VmControl;
use super::{control_socket, origin};
use crate::Result;
use crate::error::Cannot;
use crate::state::WorkspaceDir;
use crate::vm::channel::{Channel, Fd};
use crate::vm::messages::{Launch, Lifetime, MachineConfig};

/// What must be cleaned up, however the boot ends.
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
    /// Where to move the workspace's folder, if it is to be discarded.
    pub trash: Option<PathBuf>,
}

/// A machine that has been told to start.
pub struct Assembly {
    pub machine: Channel,
    pub machine_client: Arc<MachineClient>,
    pub init: UnixStream,
    /// Taken when the machine has started.
    pub configuration: Option<Configuration>,
    pub kernel_for_qemu: Option<Fd>,
    /// What went wrong with the cache of saved guests.
    pub notices: Vec<String>,
}

pub fn assemble(
    folder: &WorkspaceDir,
    launch: Launch,
    sender: &SyncSender<SupervisorEvent>,
    boot_resources: &mut BootResources,
    expiry: Option<Instant>,
) -> Result<Assembly> {
    // The machine's program loads while the rest is prepared.
    let machine = boot_resources.children.start_machine(Some(folder.output()), sender.clone())?;
    let origin::RestorePoint { saved, layers, warm, notices } = origin::find(folder, &launch)?;
    let Launch {
        lifetime,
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
    let written =
        || disks.iter().filter(|disk| disk.access == Access::Durable).map(|disk| disk.serial.clone());
    let suspend_settings =
        boot_record.as_ref().filter(|_| lifetime == Lifetime::Detached).map(|record| SuspendSettings {
            runs_workload: configuration.runs_workload,
            expiry,
            idle_suspend: record.idle_suspend,
            capacity: record.capacity,
            written_disks: written().collect(),
        });

    // The network opens before any state is recorded, so a port that is in use leaves the workspace's state unchanged.
    let (network, link) = Network::open(folder, network_setup)?;
    boot_resources.network = Some(network.clone());
    if let Some(boot_record) = boot_record {
        let recorder = Recorder::open(folder, boot_record, resources)?;
        boot_resources.recorder = Some(Arc::new(Mutex::new(recorder)));
    }

    // There is a socket only while the record is live, so whoever records a crash also removes it.
    let listener = if boot_resources.recorder.is_some() { Some(folder.socket().listen()?) } else { None };
    // Whoever stores rules or a quarantine after this finds the socket, and notifies the supervisor.
    network.reload_rules()?;
    if listener.is_some() {
        folder.quarantine().check_allows("start")?;
    }

    let (init, init_machine_end) = UnixStream::pair().cannot("make a socket")?;
    let memory = Mutex::new(hypervisor.as_ref().map(|_| layers));
    let (hypervisor, kernel_for_qemu) = match hypervisor {
        Some(hypervisor) => (Some((hypervisor, kernel)), None),
        None => (None, Some(kernel)),
    };

    // If the send fails because the machine has died, the thread that reads its channel reports that.
    match machine.send(&MachineConfig {
        resources,
        hypervisor,
        saved,
        disks,
        control: init_machine_end.into(),
        link: link.map(Into::into),
        listening: network.vsock_ports(),
        devices,
        trace,
        sends_log: base::debug_log::is_on(),
    }) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
        sent => sent.cannot("send the machine its configuration")?,
    }

    let (reply_sender, replies) = mpsc::sync_channel(1);
    let machine_client = Arc::new(MachineClient::new(machine.clone(), replies));
    events::from_machine(
        machine.clone(),
        machine_client.clone(),
        network.clone(),
        reply_sender,
        sender.clone(),
    )?;

    if let Some((recorder, listener)) = boot_resources.recorder.clone().zip(listener) {
        let control = Arc::new(VmControl {
            folder: folder.clone(),
            recorder,
            machine_client: machine_client.clone(),
            network,
            children: boot_resources.children.signaller.clone(),
            events: sender.clone(),
            memory,
            secrets: Mutex::new(secrets),
            suspend_settings,
            operation: Mutex::new(0),
            is_quarantined: Mutex::new(false),
            has_unflushed_layer: Mutex::new(false),
        });
        boot_resources.control = Some(control.clone());
        control_socket::serve(listener, control)?;
        events::from_clock(sender.clone())?;
    }

    boot_resources.warm_snapshot = warm;
    Ok(Assembly {
        machine,
        machine_client,
        init,
        configuration: Some(configuration),
        kernel_for_qemu,
        notices,
    })
}
