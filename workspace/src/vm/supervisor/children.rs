//! The machine and QEMU: starting them, reading the console that they share, and ending them.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::ops::RangeFrom;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use vmm::console::Tail;

use super::events::{SupervisorEvent, spawn};
use crate::Result;
use crate::error::Cannot;
use crate::state::Log;
use crate::vm::channel::Channel;
use crate::vm::{MACHINE, helper};

#[derive(Default)]
pub struct Children {
    /// The machine, and then QEMU if there is one.
    processes: Vec<Child>,
    console: Option<(PipeWriter, JoinHandle<Tail>)>,
    log: Arc<Mutex<Option<Log>>>,
    pub signaller: Signaller,
}

/// Signals the children from other threads, until they are about to be reaped.
#[derive(Clone, Default)]
pub struct Signaller(Arc<Mutex<Vec<Pid>>>);

impl Signaller {
    pub fn signal(&self, which: RangeFrom<usize>, signal: Signal) {
        for child in self.0.lock().iter().skip(which.start) {
            let _ = kill_process(*child, signal);
        }
    }
}

/// The console output and exit statuses of children that have exited.
#[derive(Default)]
pub struct ExitReport {
    pub console: Tail,
    /// The machine's, and then QEMU's.
    pub statuses: Vec<ExitStatus>,
}

impl Children {
    pub fn start_machine(
        &mut self,
        log: Option<Log>,
        events: SyncSender<SupervisorEvent>,
    ) -> Result<Channel> {
        let (reader, writer) = io::pipe().cannot("make the console")?;
        self.log = Arc::new(Mutex::new(log));
        let log = self.log.clone();
        self.console = Some((writer, spawn(move || read_console(reader, &log, &events))?));

        let (mut command, channel) = base::os::process::own_program()
            .and_then(|own| helper(&own, MACHINE))
            .cannot("start the machine")?;
        self.start(command.env_clear()).cannot("start the machine")?;
        Ok(channel)
    }

    #[cfg(target_os = "macos")]
    pub fn start_emulator(&mut self, _: vmm::Boot, _: &[u32]) -> Result<Vec<UnixStream>> {
        Err(crate::config::Backend::Emulated.wrong_system())
    }

    #[cfg(target_os = "linux")]
    pub fn start_emulator(&mut self, boot: vmm::Boot, device_ids: &[u32]) -> Result<Vec<UnixStream>> {
        use std::os::unix::process::CommandExt;

        use rustix::process::{getpid, getppid};

        let (mut command, sockets) = vmm::emulated::command(boot, device_ids)?;
        let supervisor = getpid();
        let die_with_supervisor = move || {
            base::os::process::die_with_parent()?;
            if getppid() == Some(supervisor) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        };
        #[expect(unsafe_code, reason = "code between fork and exec")]
        // SAFETY: the closure only makes system calls. It takes no lock and does not allocate.
        let command = unsafe { command.pre_exec(die_with_supervisor) };

        self.start(command).cannot("start QEMU")?;
        Ok(sockets)
    }

    fn start(&mut self, command: &mut Command) -> io::Result<()> {
        if let Some((console, _)) = &self.console {
            command.stdout(console.try_clone()?).stderr(console.try_clone()?);
        }
        let child = command.spawn()?;
        log::debug!(
            "started process {}: {:?} {:?}",
            child.id(),
            command.get_program(),
            command.get_args().collect::<Vec<_>>()
        );

        self.signaller.0.lock().push(Pid::from_child(&child));
        self.processes.push(child);
        Ok(())
    }

    pub fn ids(&self) -> Vec<u32> {
        self.processes.iter().map(Child::id).collect()
    }

    /// Stops copying the console to the log, so nothing more is written in the workspace's folder.
    pub fn close_log(&mut self) {
        self.log.lock().take();
    }

    /// Kills QEMU before the machine, or QEMU would report the loss of its devices.
    pub fn kill(&mut self) {
        for child in self.processes.iter_mut().rev() {
            let _ = child.kill();
        }
    }

    pub fn reap(&mut self) -> Vec<ExitStatus> {
        self.signaller.0.lock().clear();
        self.processes.drain(..).filter_map(|mut child| child.wait().ok()).collect()
    }

    /// Kills and reaps the children, and reads their console to its end.
    pub fn kill_and_report(&mut self) -> ExitReport {
        self.kill();
        let statuses = self.reap();
        let reader = self.console.take().map(|(_, reader)| reader);
        ExitReport { console: reader.and_then(|reader| reader.join().ok()).unwrap_or_default(), statuses }
    }
}

fn read_console(
    mut console: PipeReader,
    log: &Mutex<Option<Log>>,
    events: &SyncSender<SupervisorEvent>,
) -> Tail {
    let mut tail = Tail::default();
    let mut buffer = [0; 4096];
    while let Ok(len @ 1..) = console.read(&mut buffer) {
        let before = tail.kernel_exit();
        tail.push(&buffer[..len]);
        if let Some(log) = log.lock().as_mut() {
            let _ = log.append(&buffer[..len]);
        }

        if let Some(message) = tail.kernel_exit()
            && Some(message) != before
        {
            let _ = events.send(SupervisorEvent::KernelStopping(message));
        }
    }
    tail
}
