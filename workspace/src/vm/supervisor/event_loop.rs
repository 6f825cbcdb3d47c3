//! Feeds what happens to the [`StateMachine`], and carries out the steps that it returns.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use protocol::control::Request as ToInit;
use protocol::exec::Attachment;
use protocol::tunnel::Endpoint;
use protocol::{Feature, Features};

use super::assembly::{Assembly, BootResources, assemble};
use super::diagnosis::Symptom;
use super::events::SupervisorEvent;
use super::recorder::Recorder;
use super::stall::{STALL_TIME, StallDetector};
use super::state_machine::{Input, Outcome, StateMachine, Step};
use super::vm_control::VmControl;
use super::{events, idle};
use crate::config::{Exec, Identity, Resources, TerminalSize};
use crate::error::Cannot;
use crate::guest::{Agent, Process, Transcript, boot_config};
use crate::state::{State, WorkspaceDir};
use crate::vm::channel::{Channel, Fd};
use crate::vm::messages::{
    BootTimes, FromMachine, FromSupervisor, Launch, Lifetime, StopRequest, ToMachine, ToSupervisor,
};
use crate::{ErrorKind, Result};

struct EventLoop<'a> {
    caller: &'a Channel,
    folder: &'a WorkspaceDir,
    boot_resources: &'a mut BootResources,
    state: &'a mut StateMachine,
    assembly: Assembly,
    sender: SyncSender<SupervisorEvent>,
    resources: Resources,
    stop_signal: i32,
    /// Whether to start the workspace's own command.
    runs_workload: bool,
    /// Where the workspace goes when its VM ends, once the guest has been ready.
    trash: Option<PathBuf>,
    /// A supervisor that outlives its caller must not keep the caller's terminal or pipe open.
    closes_log_when_ready: bool,
    /// Watches QEMU, until the guest is ready.
    stall: Option<StallDetector>,
    times: BootTimes,
    phase_began: Instant,
}

/// Boots the VM and watches it. Returns only with the reason that it must end.
pub fn run(
    caller: &Channel,
    folder: &WorkspaceDir,
    mut launch: Launch,
    boot_resources: &mut BootResources,
    state: &mut StateMachine,
) -> Result<Infallible, Outcome> {
    let phase_began = Instant::now();
    let Launch { lifetime, resources, stop_signal, .. } = launch;
    let runs_workload = launch.configuration.runs_workload;
    let has_slow_steps = launch.configuration.grow_to.is_some() || launch.configuration.dockerd.is_some();
    let trash = launch.boot_record.as_mut().and_then(|record| record.trash.take()).map(Into::into);
    let log = launch.log.take().map(|log| File::from(log.0));
    let logs_to_file = log.is_some_and(|log| log.metadata().is_ok_and(|found| found.is_file()));

    let (sender, receiver) = mpsc::sync_channel(0);
    let mut assembly = assemble(folder, launch, &sender, boot_resources, state.expiry())?;
    for notice in assembly.notices.drain(..) {
        let _ = caller.send(&FromSupervisor::Notice(notice));
    }
    match lifetime {
        Lifetime::Detached => events::from_signals(sender.clone())?,
        _ => events::from_caller(caller.clone(), sender.clone())?,
    }
    state.begin_boot(Instant::now(), boot_resources.warm_snapshot.is_some() && !has_slow_steps);

    let mut event_loop = EventLoop {
        caller,
        folder,
        boot_resources,
        state,
        assembly,
        sender,
        resources,
        stop_signal,
        runs_workload,
        trash,
        closes_log_when_ready: lifetime == Lifetime::Detached && !logs_to_file,
        stall: None,
        times: BootTimes::default(),
        phase_began,
    };
    loop {
        let input = event_loop.next_input(&receiver)?;
        log::debug!("event: {input:?}");
        let is_quarantined = event_loop.is_quarantined();
        for step in event_loop.state.handle(input, Instant::now(), is_quarantined) {
            log::debug!("step: {step:?}");
            event_loop.perform(step)?;
        }
    }
}

impl EventLoop<'_> {
    /// Waits for the next input. Timers are checked first, so a flood of events cannot delay one.
    fn next_input(&mut self, receiver: &Receiver<SupervisorEvent>) -> Result<Input> {
        loop {
            let now = Instant::now();
            let timer = self.state.next_timer();
            if timer.is_some_and(|at| at <= now) {
                return Ok(Input::Timer);
            }
            if self.stall.as_mut().is_some_and(|stall| stall.has_stalled(now)) {
                return Ok(Input::Crashed(Symptom::EmulatorStalled(STALL_TIME)));
            }

            let next_check = self.stall.as_ref().map(|stall| stall.next_check);
            let wake_at = timer.into_iter().chain(next_check).min();
            let wait = wake_at.map_or(Duration::MAX, |at| at - now);
            if let Ok(event) = receiver.recv_timeout(wait)
                && let Some(input) = self.translate(event)?
            {
                return Ok(input);
            }
        }
    }

    /// Deals with an event that needs no decision, and turns any other into an input.
    fn translate(&mut self, event: SupervisorEvent) -> Result<Option<Input>> {
        use SupervisorEvent::*;
        Ok(match event {
            Caller(Some(ToSupervisor::Open(port, socket))) => {
                let _ = self.assembly.machine_client.connect_client(port, socket.0.into());
                None
            }
            Caller(Some(ToSupervisor::Explain(reason))) => Some(Input::ConnectionBroke(reason)),
            Caller(Some(ToSupervisor::Finish(request))) => Some(Input::CallerFinished(*request)),
            Caller(Some(ToSupervisor::Discard(request, trash))) => {
                self.boot_resources.trash = Some(trash.into());
                Some(Input::CallerFinished(*request))
            }
            Caller(None) => Some(Input::Stop(StopRequest::at_once(State::Stopped, "its caller died"))),
            End(request) => Some(Input::Stop(request)),

            Machine(Some(message)) => self.translate_from_machine(message)?,
            Machine(None) => Some(Input::Crashed(Symptom::MachineLost)),
            KernelStopping(vmm::console::KernelExit::Halt) => Some(Input::GuestStopped),
            // A panicking kernel resets itself once it has printed the details.
            KernelStopping(_) => None,

            ClockJumped => {
                self.in_background(|control| _ = control.correct_clock())?;
                None
            }
            Prepared => {
                log::debug!("the kernel has booted, and init has answered");
                self.times.kernel = self.end_phase();
                None
            }
            Configured(features) => {
                for missing in Feature::ALL.into_iter().filter(|feature| !features.has(*feature)) {
                    log::debug!("init is from an earlier release, and cannot {}", missing.describe());
                }
                *self.assembly.machine_client.features.lock() = features;
                self.times.root = self.end_phase();
                Some(Input::GuestReady)
            }
            ShutDown => Some(Input::GuestShutDown),
            InitFailed(error) => Some(Input::InitFailed(error)),
            InitLost(error) => Some(Input::ConnectionBroke(error.to_string())),
        })
    }

    /// The machine is not trusted, so a message that comes twice ends it.
    fn translate_from_machine(&mut self, message: FromMachine) -> Result<Option<Input>> {
        let lost = Ok(Some(Input::Crashed(Symptom::MachineLost)));
        match message {
            FromMachine::NeedsEmulator(device_ids) => {
                let Some(kernel) = self.assembly.kernel_for_qemu.take() else { return lost };
                let boot = boot_config(kernel.0.into(), self.resources);
                let sockets = self.boot_resources.children.start_emulator(boot, &device_ids)?;
                self.stall = self.boot_resources.children.ids().pop().map(StallDetector::new);
                let message = ToMachine::Emulator(sockets.into_iter().map(Fd::from).collect());
                let _ = self.assembly.machine.send(&message);
            }
            FromMachine::Started { is_restored, confinement: (layers, spent) } => {
                let Some(configuration) = self.assembly.configuration.take() else { return lost };
                let init = self.assembly.init.try_clone().cannot("copy a socket")?;
                events::from_init(init, is_restored, configuration, self.sender.clone())?;
                self.times.machine = self.end_phase().saturating_sub(spent);
                self.times.confinement = spent;
                self.record(|recorder| recorder.confined_by(&layers));
            }
            FromMachine::Ended(Ok(())) => return Ok(Some(Input::GuestStopped)),
            FromMachine::Ended(Err(error)) => return Err(error.sanitized()),
            FromMachine::Call(_) | FromMachine::Done(_) | FromMachine::Log(_) => {}
        }
        Ok(None)
    }

    fn perform(&mut self, step: Step) -> Result<(), Outcome> {
        match step {
            Step::BecomeReady => {
                let features = *self.assembly.machine_client.features.lock();
                self.become_ready(features)?;
                if self.closes_log_when_ready {
                    base::debug_log::stop();
                }
                let _ = self.caller.send(&FromSupervisor::Ready(self.times, features));
            }
            Step::RefuseConnections => self.assembly.machine_client.set_open(false),
            Step::RecordStopping(request) => self.record(|recorder| recorder.stopping(&request)),
            Step::ShutDownGuest { grace } => {
                self.in_background(VmControl::wake)?;
                // If init is gone, the thread that reads from it reports that.
                let request = ToInit::Shutdown { signal: self.stop_signal, grace };
                let _ = protocol::frame::send(&self.assembly.init, &request);
            }
            Step::GiveUpGrowingDisk => self.record(Recorder::give_up_growing),
            Step::Exit(outcome) => return Err(outcome),
        }
        Ok(())
    }

    fn become_ready(&mut self, features: Features) -> Result<()> {
        self.boot_resources.warm_snapshot = None;
        self.stall = None;
        self.assembly.machine_client.set_open(true);
        if let Some(network) = &self.boot_resources.network {
            let guest = self.assembly.machine_client.clone();
            let tunnel = move |port| {
                let opened = Agent(&*guest).tunnel(Endpoint::Loopback(port));
                opened
                    .inspect_err(|_| log::debug!("nothing in the guest takes connections on port {port}"))
                    .ok()
            };
            network.ports.serve(Some(Arc::new(tunnel)))?;
        }

        let Some(recorder) = self.boot_resources.recorder.clone() else { return Ok(()) };
        let mut recorder = recorder.lock();
        recorder.running(self.boot_resources.children.ids(), features)?;
        self.boot_resources.trash = self.trash.take();
        if let Some(control) = &self.boot_resources.control
            && let Some(idle_time) =
                control.suspend_settings.as_ref().and_then(|settings| settings.idle_suspend)
        {
            idle::watch(control.clone(), self.boot_resources.children.ids()[0], idle_time)?;
        }
        if self.runs_workload {
            self.start_workload(recorder.starter.clone())?;
        }
        Ok(())
    }

    /// Runs the workspace's own command on a thread, which asks for the VM's end when the command has ended.
    fn start_workload(&mut self, starter: Identity) -> Result<()> {
        let definition = self.folder.definition()?;
        let Some(argv) = &definition.workload else { return Ok(()) };
        let streams = definition.workload_streams;
        let terminal = streams.terminal.then(|| TerminalSize::new(24, 80));
        let exec = Exec { attachment: Attachment::Own, stdin: streams.stdin, terminal, ..Exec::default() };
        let command = definition.command(self.folder.name(), argv, &exec, &base::Silent)?;
        let transcript = Transcript::new(self.folder, starter);
        let guest = self.assembly.machine_client.clone();
        let sender = self.sender.clone();

        let run = move || {
            let mut process = Process::start(guest, &command, &exec)?;
            process.transcript = Some(transcript);
            let _held_open = process.take_stdin();
            // Init waits for the connection to close, so the result is stored before the VM ends.
            process.finish()
        };
        self.boot_resources.workload = Some(events::spawn(move || {
            let _ = sender.send(match run() {
                // A broken connection means that the VM is crashing, and the event loop will get a better reason.
                Err(error) if error.kind() == ErrorKind::Transient => {
                    SupervisorEvent::InitLost(io::Error::other(error))
                }
                exit => SupervisorEvent::End(StopRequest::after_command(exit.map(|exit| exit.status.code()))),
            });
        })?);
        Ok(())
    }

    fn is_quarantined(&self) -> bool {
        let is_frozen =
            self.boot_resources.control.as_ref().is_some_and(|control| *control.is_quarantined.lock());
        is_frozen && self.folder.quarantine().is_set()
    }

    /// Applies `change` to the recorder. A setup or maintenance VM has none, and then this does nothing.
    fn record(&self, change: impl FnOnce(&mut Recorder)) {
        if let Some(recorder) = &self.boot_resources.recorder {
            change(&mut recorder.lock());
        }
    }

    fn in_background(&self, work: fn(&VmControl)) -> Result<()> {
        match self.boot_resources.control.clone() {
            Some(control) => events::spawn(move || work(&control)).map(drop),
            None => Ok(()),
        }
    }

    fn end_phase(&mut self) -> Duration {
        std::mem::replace(&mut self.phase_began, Instant::now()).elapsed()
    }
}
