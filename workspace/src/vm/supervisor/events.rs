//! The events that a supervisor receives. Each source has a thread that blocks on it, and decides nothing.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::{io, thread};

use protocol::Features;
use protocol::control::{self, Configuration};
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGCONT, SIGINT, SIGTERM};

use super::machine_client::MachineClient;
use super::network::Network;
use crate::error::Cannot;
use crate::guest::Init;
use crate::vm::channel::Channel;
use crate::vm::messages::{FromMachine, StopRequest, ToSupervisor};
use crate::{Error, Result};

/// The machine is not trusted, so it cannot fill the log.
const MAX_MACHINE_LOG_LINES: usize = 10_000;

pub enum SupervisorEvent {
    /// `None` when the channel has closed.
    Caller(Option<ToSupervisor>),
    Machine(Option<FromMachine>),
    /// Someone wants the VM to end.
    End(StopRequest),
    ClockJumped,
    Prepared,
    Configured(Features),
    ShutDown,
    InitFailed(Error),
    InitLost(io::Error),
    /// The guest's kernel has printed a halt or panic message.
    KernelStopping(vmm::console::KernelExit),
}

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<thread::JoinHandle<T>> {
    thread::Builder::new().spawn(work).cannot("start a thread")
}

pub fn from_caller(channel: Channel, events: SyncSender<SupervisorEvent>) -> Result<()> {
    from_channel(channel, move |message| _ = events.send(SupervisorEvent::Caller(message)))
}

/// Reads the machine's messages. The guest's vsock connections are handled here, since replying can block.
pub fn from_machine(
    channel: Channel,
    machine_client: Arc<MachineClient>,
    network: Arc<Network>,
    replies: SyncSender<Result<String>>,
    events: SyncSender<SupervisorEvent>,
) -> Result<()> {
    let mut log_lines = 0;
    from_channel(channel, move |message| match message {
        Some(FromMachine::Log(line)) => {
            if log_lines < MAX_MACHINE_LOG_LINES {
                log_lines += 1;
                base::debug_log::relay("machine", &line);
            }
        }
        Some(FromMachine::Done(reply)) => _ = replies.try_send(reply),
        Some(FromMachine::Call(call)) => {
            let machine_client = machine_client.clone();
            network.call(call.host, move |socket| machine_client.answer(call, socket));
        }
        message => _ = events.send(SupervisorEvent::Machine(message)),
    })
}

fn from_channel<M: DeserializeOwned>(
    channel: Channel,
    mut on_message: impl FnMut(Option<M>) + Send + 'static,
) -> Result<()> {
    spawn(move || {
        while let Ok(message) = channel.receive() {
            on_message(Some(message));
        }
        on_message(None);
    })
    .map(drop)
}

/// Sends init's reply as an event. Returns whether init did as it was asked.
fn report(
    events: &SyncSender<SupervisorEvent>,
    reply: io::Result<Result<Features>>,
    success: fn(Features) -> SupervisorEvent,
) -> bool {
    let succeeded = matches!(reply, Ok(Ok(_)));
    let _ = events.send(match reply {
        Ok(Ok(features)) => success(features),
        Ok(Err(error)) => SupervisorEvent::InitFailed(error),
        Err(error) => SupervisorEvent::InitLost(error),
    });
    succeeded
}

fn greet(init: &mut Init, network: Option<control::Network>, events: &SyncSender<SupervisorEvent>) -> bool {
    let prepared = init.await_hello().and_then(|greeted| match greeted {
        Ok(()) => init.prepare(network),
        Err(error) => Ok(Err(error)),
    });
    report(events, prepared, |_| SupervisorEvent::Prepared)
}

/// Configures init, which mounts the root, and then waits for it to report a shutdown.
pub fn from_init(
    connection: UnixStream,
    is_restored: bool,
    configuration: Configuration,
    events: SyncSender<SupervisorEvent>,
) -> Result<()> {
    spawn(move || {
        let mut init = Init::new(connection);
        if !is_restored && !greet(&mut init, configuration.network, &events) {
            return;
        }
        if report(&events, init.configure(configuration), SupervisorEvent::Configured) {
            report(&events, init.await_shutdown(), |_| SupervisorEvent::ShutDown);
        }
    })
    .map(drop)
}

/// Halts the VM on SIGINT or SIGTERM, so that a host's shutdown leaves the workspace's disk consistent. SIGCONT
/// means that the process was stopped, so the guest's clock is behind.
pub fn from_signals(events: SyncSender<SupervisorEvent>) -> Result<()> {
    let mut signals =
        signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGCONT]).cannot("catch signals")?;
    let halt = StopRequest::halt("its supervisor was told to end");
    let forward = move || {
        for signal in signals.forever() {
            let event = match signal {
                SIGCONT => SupervisorEvent::ClockJumped,
                _ => SupervisorEvent::End(halt.clone()),
            };
            let _ = events.send(event);
        }
    };
    spawn(forward).map(drop)
}

pub fn from_clock(events: SyncSender<SupervisorEvent>) -> Result<()> {
    spawn(move || base::os::host::watch_clock(|| _ = events.send(SupervisorEvent::ClockJumped))).map(drop)
}
