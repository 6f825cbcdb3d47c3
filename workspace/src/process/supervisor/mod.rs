//! The supervisor process: it owns a workspace's files and children, and outlives its caller just
//! long enough to remove them.
//!
//! Each source of news has a thread that blocks on it. One loop makes every decision.

mod children;
mod postmortem;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use protocol::control::{UPPER_DIR, WORK_DIR};
use rootfs::LockedFolder;
use serde::de::DeserializeOwned;

use self::children::Children;
use self::postmortem::Symptom;
use super::channel::{Channel, Fd};
use super::guest::{self, Init};
use super::messages::*;
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

/// Long enough for an emulated guest inside an emulated, overloaded host.
const BOOT_DEADLINE: Duration = Duration::from_secs(180);

/// How long a guest gets to enforce a timeout itself.
const GRACE: Duration = Duration::from_secs(3);

/// How long to wait for a better reason, once a connection to init has broken.
const LAST_BREATH: Duration = Duration::from_secs(20);

enum Event {
    /// `None` when the channel has closed.
    Caller(Option<ToSupervisor>),
    Machine(Option<FromMachine>),
    Greeted,
    Configured,
    InitFailed(Error),
    InitLost(io::Error),
    /// The guest's kernel has said that it is stopping.
    LastWords(vmm::console::LastWords),
}

/// Why supervision is ending.
enum Stop {
    Asked,
    TimedOut,
    Failed(Error),
    /// The guest is in trouble, and its console may say more.
    Died(Symptom),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub fn serve(caller: Channel) -> io::Result<()> {
    if caller.receive::<(u32, u32)>()? != VERSION {
        return Err(io::Error::other(format!(
            "it is version {}, and does not match its caller",
            crate::VERSION
        )));
    }
    let launch: Launch = caller.receive()?;
    let (image, mut children) = (std::fs::File::from(launch.image.0.try_clone()?), Children::default());
    let ending = match claim(Path::new(&launch.folder)) {
        Ok(folder) => {
            let Err(stop) = supervise(&caller, launch, folder.path(), &mut children);
            match stop {
                Stop::Asked => Ending::Finished,
                Stop::TimedOut => Ending::TimedOut,
                Stop::Failed(error) => Ending::Failed(error),
                Stop::Died(symptom) => Ending::Failed(postmortem::explain(symptom, children.last_words())),
            }
        }
        Err(error) => Ending::Failed(error),
    };
    children.kill();
    // The dying machine still has the image open, but need not keep it from being removed.
    let _ = image.unlock();
    // The caller is free from here, while the host is still reclaiming the guest's memory.
    let _ = caller.send(&FromSupervisor::Ended(ending));
    children.reap();
    Ok(())
}

fn claim(folder: &Path) -> Result<LockedFolder> {
    let claimed = LockedFolder::try_acquire(folder).cannot(format_args!("create {}", folder.display()))?;
    claimed.ok_or_else(|| {
        let message = format!("a workspace named {:?} is running", folder.file_name().unwrap_or_default());
        Error::new(ErrorKind::Conflict, message, "Choose another --name, or wait for it to end.")
    })
}

fn supervise(
    caller: &Channel,
    launch: Launch,
    folder: &Path,
    children: &mut Children,
) -> Result<std::convert::Infallible, Stop> {
    let Launch { resources, kvm, kernel, image, trace, hostname, timeout, .. } = launch;
    let (sender, events) = mpsc::sync_channel(0);
    let writable =
        rootfs::format_overlay_disk(&folder.join("disk.ext4"), resources.disk_mib, UPPER_DIR, WORK_DIR);
    let writable = writable.map_err(Error::from)?.into();
    let (control, machines_end) = UnixStream::pair().cannot("make a socket")?;
    let (hypervisor, mut kernel_for_qemu) = match kvm {
        Some(kvm) => (Some((kvm, kernel)), None),
        None => (None, Some(kernel)),
    };

    let mut phase_began = Instant::now();
    let machine = children.start_machine(sender.clone())?;
    // If a send to the machine fails, it has died, and its channel's thread will say so.
    let _ =
        machine.send(&Parts { resources, hypervisor, image, writable, control: machines_end.into(), trace });
    listen(caller, &sender, Event::Caller)?;
    listen(&machine, &sender, Event::Machine)?;
    spawn(move || converse(Init::new(control), hostname, &sender))?;

    let mut lap = || std::mem::replace(&mut phase_began, Instant::now()).elapsed();
    let mut times = BootTimes::default();
    let mut deadline = Deadline::after(BOOT_DEADLINE, Stop::Died(Symptom::NeverReady(BOOT_DEADLINE)));
    loop {
        match deadline.wait(&events)? {
            Event::Caller(Some(ToSupervisor::OpenExec(socket))) => {
                let _ = machine.send(&ToMachine::Connect(protocol::EXEC_PORT, socket));
            }
            Event::Caller(Some(ToSupervisor::Explain(reason))) => {
                deadline = Deadline::after(LAST_BREATH, Stop::Died(Symptom::LostInit(reason)));
            }
            Event::Caller(Some(ToSupervisor::Finish) | None) => return Err(Stop::Asked),

            Event::Machine(Some(FromMachine::NeedsEmulator(ids))) => {
                let kernel = kernel_for_qemu.take().ok_or(Stop::Died(Symptom::MachineLost))?;
                let sockets = children.start_emulator(guest::boot(kernel.0.into(), resources), &ids)?;
                let _ = machine.send(&ToMachine::Emulator(sockets.into_iter().map(Fd::from).collect()));
            }
            Event::Machine(Some(FromMachine::Started)) => times.machine = lap(),
            Event::Machine(Some(FromMachine::Ended(Ok(())))) => return Err(Stop::Died(Symptom::Stopped)),
            Event::Machine(Some(FromMachine::Ended(Err(error)))) => return Err(error.distrusted().into()),
            Event::Machine(None) => return Err(Stop::Died(Symptom::MachineLost)),

            Event::Greeted => times.kernel = lap(),
            Event::Configured => {
                times.root = lap();
                let _ = caller.send(&FromSupervisor::Ready(times));
                deadline =
                    Deadline::after(timeout.unwrap_or(Duration::MAX).saturating_add(GRACE), Stop::TimedOut);
            }
            Event::InitFailed(error) => return Err(error.into()),
            Event::InitLost(error) => {
                deadline = Deadline::after(LAST_BREATH, Stop::Died(Symptom::LostInit(error.to_string())))
            }
            Event::LastWords(vmm::console::LastWords::Halt) => return Err(Stop::Died(Symptom::Stopped)),
            // A panicking kernel resets itself once it has printed the details.
            Event::LastWords(_) => {}
        }
    }
}

/// A time at which supervision stops, and why.
struct Deadline(Option<Instant>, Stop);

impl Deadline {
    fn after(wait: Duration, stop: Stop) -> Self {
        Self(Instant::now().checked_add(wait), stop)
    }

    /// A flood of events cannot put the deadline off.
    fn wait(&mut self, events: &Receiver<Event>) -> Result<Event, Stop> {
        let left =
            self.0.map_or(Some(Duration::MAX), |deadline| deadline.checked_duration_since(Instant::now()));
        left.and_then(|left| events.recv_timeout(left).ok())
            .ok_or_else(|| std::mem::replace(&mut self.1, Stop::Asked))
    }
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<thread::JoinHandle<T>> {
    thread::Builder::new().spawn(work).cannot("start a thread")
}

fn listen<M: DeserializeOwned + 'static>(
    channel: &Channel,
    events: &SyncSender<Event>,
    wrap: fn(Option<M>) -> Event,
) -> Result<()> {
    let (channel, events) = (channel.clone(), events.clone());
    spawn(move || {
        while let Ok(message) = channel.receive() {
            let _ = events.send(wrap(Some(message)));
        }
        let _ = events.send(wrap(None));
    })
    .map(drop)
}

/// Takes init from its greeting to a mounted root, and then keeps its connection open.
fn converse(mut init: Init, hostname: String, events: &SyncSender<Event>) {
    let report = |result: io::Result<Result<()>>, success| {
        let succeeded = matches!(result, Ok(Ok(())));
        let _ =
            events
                .send(result.map_or_else(Event::InitLost, |reply| {
                    reply.map_or_else(Event::InitFailed, |()| success)
                }));
        succeeded
    };
    if report(init.await_greeting(), Event::Greeted) {
        report(init.configure(hostname), Event::Configured);
    }
    // Init powers the guest off when this connection closes.
    std::mem::forget(init);
}
