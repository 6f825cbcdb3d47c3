//! One loop that watches a VM from its boot to its end, and makes every decision.

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use devices::block::Access;
use parking_lot::Mutex;
use protocol::control::{Configuration, Request as ToInit};
use protocol::exec::Attachment;
use vmm::console::LastWords;

use super::assembly::{Assembly, Possessions, assemble};
use super::gate::Gate;
use super::keeper::Keeper;
use super::news::{self, News};
use super::postmortem::Symptom;
use super::stall::{STALL_TIME, StallDetector};
use crate::error::Cannot;
use crate::process::channel::{Channel, Fd};
use crate::process::guest;
use crate::process::messages::*;
use crate::state::{Folder, Transcript};
use crate::{Error, Exec, Process, Result, State};

/// Long enough for an emulated guest inside an emulated, overloaded host.
const BOOT_DEADLINE: Duration = Duration::from_secs(180);

/// A restored guest has only its disks to mount, and after this it is booted cold.
const WARM_DEADLINE: Duration = Duration::from_secs(45);

/// How long a guest gets to write out its disks, after its processes have had their grace.
const SYNC_DEADLINE: Duration = Duration::from_secs(60);

/// How long to wait for a better reason, once a connection to init has broken.
const LAST_BREATH: Duration = Duration::from_secs(20);

/// Why the watch is over.
pub enum Stop {
    /// In the way that the VM's own caller, or its own command, wanted.
    AsAsked(Box<Verdict>),
    /// In the way that someone else wanted.
    Interrupted(Box<Verdict>),
    Failed(Error),
    /// The guest is in trouble, and its console may say more.
    Died(Symptom),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

struct Vigil<'a> {
    held: &'a mut Possessions,
    folder: &'a Folder,
    gate: Arc<Gate>,
    init: UnixStream,
    news: SyncSender<News>,
    stop_signal: i32,
    /// Whether any disk outlasts the VM.
    must_sync: bool,
    is_ready: bool,
    /// Whether the VM's own caller asked for the ending that is under way.
    caller_asked: bool,
    /// When to give up on the guest, and why.
    deadline: Option<(Instant, Symptom)>,
    expiry: Option<Instant>,
    /// Watches QEMU, until the guest is ready.
    stall: Option<StallDetector>,
    /// Whether to start the workspace's own command.
    attends_workload: bool,
}

/// Returns only with the reason that the watch is over.
pub fn watch(
    caller: &Channel,
    folder: &Folder,
    launch: Launch,
    held: &mut Possessions,
) -> Result<Infallible, Stop> {
    let mut phase_began = Instant::now();
    let (tenure, resources, stop_signal) = (launch.tenure, launch.resources, launch.stop_signal);
    let must_sync = launch.disks.iter().any(|disk| disk.access == Access::Durable);
    let ttl = launch.opening.as_ref().and_then(|opening| opening.ttl).filter(|ttl| !ttl.is_zero());
    let expiry = ttl.and_then(|ttl| Instant::now().checked_add(ttl));
    let (sender, news) = mpsc::sync_channel(0);
    let Assembly { machine, gate, init, configuration, mut kernel_for_qemu, notice } =
        assemble(folder, launch, &sender, held)?;
    if let Some(notice) = notice {
        let _ = caller.send(&FromSupervisor::Notice(notice));
    }
    let is_quick = held.unproven.is_some() && configuration.grow_to.is_none();
    let boot_deadline = if is_quick { WARM_DEADLINE } else { BOOT_DEADLINE };
    let attends_workload = configuration.attends_workload;
    let mut configuration = Some(configuration);
    match tenure {
        Tenure::Detached => news::from_signals(sender.clone())?,
        _ => news::from_caller(caller.clone(), sender.clone())?,
    }

    let mut lap = || std::mem::replace(&mut phase_began, Instant::now()).elapsed();
    let mut times = BootTimes::default();
    let (is_ready, caller_asked, deadline) = (false, false, None);
    let mut vigil = Vigil {
        held,
        folder,
        gate,
        init,
        news: sender,
        stop_signal,
        must_sync,
        is_ready,
        caller_asked,
        deadline,
        expiry,
        stall: None,
        attends_workload,
    };
    vigil.give_up_after(boot_deadline, Symptom::NeverReady(boot_deadline));
    loop {
        match vigil.next(&news)? {
            News::Caller(Some(ToSupervisor::Open(port, socket))) => {
                _ = vigil.gate.pass(port, socket.0.into())
            }
            News::Caller(Some(ToSupervisor::Explain(reason))) => vigil.lose_touch(reason),
            News::Caller(Some(ToSupervisor::Finish(verdict))) => {
                vigil.caller_asked |= vigil.held.ending.is_none();
                vigil.end(*verdict)?
            }
            News::Caller(None) => vigil.end(Verdict::at_once(State::Stopped, "its caller died"))?,
            News::End(verdict) => vigil.end(verdict)?,

            News::Machine(Some(FromMachine::NeedsEmulator(ids))) => {
                let kernel = kernel_for_qemu.take().ok_or(Stop::Died(Symptom::MachineLost))?;
                let sockets =
                    vigil.held.children.start_emulator(guest::boot(kernel.0.into(), resources), &ids)?;
                vigil.stall = vigil.held.children.ids().pop().map(StallDetector::new);
                let _ = machine.send(&ToMachine::Emulator(sockets.into_iter().map(Fd::from).collect()));
            }
            News::Machine(Some(FromMachine::Call(_) | FromMachine::Done(_))) => {}
            News::Machine(Some(FromMachine::Started { is_restored, confinement: (layers, spent) })) => {
                vigil.begin(is_restored, configuration.take().ok_or(Stop::Died(Symptom::MachineLost))?)?;
                (times.machine, times.confinement) = (lap().saturating_sub(spent), spent);
                vigil.held.books.iter().for_each(|books| books.lock().confined_by(&layers));
            }
            News::Machine(Some(FromMachine::Ended(Err(error)))) => return Err(error.distrusted().into()),
            News::Machine(None) => return Err(Stop::Died(Symptom::MachineLost)),
            News::Machine(Some(FromMachine::Ended(Ok(())))) | News::LastWords(LastWords::Halt) => {
                let was_idle = tenure == Tenure::Detached && vigil.is_ready && vigil.held.workload.is_none();
                return Err(Stop::Died(if was_idle { Symptom::PoweredOff } else { Symptom::Stopped }));
            }
            // A panicking kernel resets itself once it has printed the details.
            News::LastWords(_) => {}

            News::ClockJumped => vigil.in_background(|keeper| _ = keeper.correct_clock())?,
            News::Prepared => times.kernel = lap(),
            News::Configured => {
                times.root = lap();
                vigil.become_ready()?;
                let _ = caller.send(&FromSupervisor::Ready(times));
            }
            News::ShutDown => match vigil.held.ending.take() {
                Some(verdict) => return Err(vigil.stop(verdict)),
                None => vigil.lose_touch("init spoke out of turn".into()),
            },
            News::InitFailed(error) => {
                vigil.held.books.iter().for_each(|books| books.lock().give_up_growing());
                return Err(error.into());
            }
            News::InitLost(error) => vigil.lose_touch(error.to_string()),
        }
    }
}

impl Vigil<'_> {
    /// A flood of news cannot put a deadline off.
    fn next(&mut self, news: &Receiver<News>) -> Result<News, Stop> {
        loop {
            let now = Instant::now();
            if let Some((_, symptom)) = self.deadline.take_if(|(at, _)| *at <= now) {
                return Err(Stop::Died(symptom));
            }
            if self.stall.as_mut().is_some_and(|stall| stall.has_stalled(now)) {
                return Err(Stop::Died(Symptom::EmulatorStalled(STALL_TIME)));
            }
            // A boot is let finish, so that `start` has something to report.
            let expiry = self.expiry.filter(|_| self.is_ready);
            if self.expiry.take_if(|at| self.is_ready && *at <= now).is_some() {
                return Ok(News::End(Verdict::halt("its time to live ran out")));
            }
            let next_check = self.stall.as_ref().map(|stall| stall.next_check);
            let soonest = self.deadline.iter().map(|(at, _)| *at).chain(expiry).chain(next_check).min();
            if let Ok(news) = news.recv_timeout(soonest.map_or(Duration::MAX, |at| at - now)) {
                return Ok(news);
            }
        }
    }

    fn give_up_after(&mut self, wait: Duration, symptom: Symptom) {
        self.deadline = Some((Instant::now() + wait, symptom));
    }

    /// A connection that breaks during a shutdown is only a part of it.
    fn lose_touch(&mut self, reason: String) {
        if self.held.ending.is_none() {
            self.give_up_after(LAST_BREATH, Symptom::LostInit(reason));
        }
    }

    /// The machine has started.
    fn begin(&mut self, is_restored: bool, configuration: Configuration) -> Result<()> {
        news::from_init(
            self.init.try_clone().cannot("copy a socket")?,
            is_restored,
            configuration,
            self.news.clone(),
        )
    }

    fn in_background(&self, work: fn(&Keeper)) -> Result<()> {
        self.held.keeper.clone().map_or(Ok(()), |keeper| news::spawn(move || work(&keeper)).map(drop))
    }

    fn become_ready(&mut self) -> Result<()> {
        (self.is_ready, self.deadline, self.held.unproven, self.stall) = (true, None, None, None);
        self.gate.set_open(true);
        let Some(mut books) = self.held.books.as_deref().map(Mutex::lock) else { return Ok(()) };
        books.running(self.held.children.ids())?;
        if !self.attends_workload {
            return Ok(());
        }
        let (definition, exec) =
            (self.folder.definition()?, Exec { attachment: Attachment::Own, ..Exec::default() });
        let Some(argv) = &definition.workload else { return Ok(()) };
        let command = definition.command(self.folder.name(), argv, &exec, &base::Silent)?;
        let (gate, news) = (self.gate.clone(), self.news.clone());
        let transcript = Transcript::new(self.folder, books.starter.clone());
        self.held.workload = Some(news::spawn(move || {
            let mut process = Process::start(gate.clone(), &command, &exec, None);
            let exit = process.as_mut().map_err(|error| error.clone()).and_then(|process| {
                process.transcript = Some(transcript);
                process.finish()
            });
            // Init waits for the connection to close, so the result is stored before the VM ends.
            drop(process);
            // A broken connection is a dying VM, and the loop will hear a better reason.
            let _ = news.send(match exit {
                Err(error) if error.kind() == crate::ErrorKind::Transient => {
                    News::InitLost(std::io::Error::other(error))
                }
                exit => News::End(Verdict::after_command(exit.map(|exit| exit.status.code()))),
            });
        })?);
        Ok(())
    }

    /// The first to ask decides how the VM ends, unless a later one cuts the power.
    fn end(&mut self, mut verdict: Verdict) -> Result<(), Stop> {
        // A quarantined guest must not run again, even to shut down.
        if self.held.keeper.as_ref().is_some_and(|keeper| *keeper.is_quarantined.lock())
            && self.folder.is_quarantined()
        {
            verdict = Verdict { state: State::Stopped, grace: None, ..verdict };
        }
        let Some(grace) = verdict.grace else {
            self.caller_asked = false;
            return Err(self.stop(verdict));
        };
        if let Some(under_way) = &mut self.held.ending {
            under_way.is_final |= verdict.is_final;
            return Ok(());
        }
        self.gate.set_open(false);
        if !self.must_sync && grace.is_zero() {
            return Err(self.stop(verdict));
        }
        self.held.books.iter().for_each(|books| books.lock().stopping(&verdict));
        if !self.is_ready {
            return Err(self.stop(verdict));
        }
        self.in_background(Keeper::wake)?;
        // If init is gone, its thread will say so.
        let _ = protocol::frame::send(&self.init, &ToInit::Shutdown { signal: self.stop_signal, grace });
        self.give_up_after(grace + SYNC_DEADLINE, Symptom::NeverStopped(grace + SYNC_DEADLINE));
        self.held.ending = Some(verdict);
        Ok(())
    }

    fn stop(&self, verdict: Verdict) -> Stop {
        if self.caller_asked { Stop::AsAsked(verdict.into()) } else { Stop::Interrupted(verdict.into()) }
    }
}
