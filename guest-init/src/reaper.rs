//! Reaps every process that exits, init's own children and orphans alike.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process_group, wait, waitid};

/// Where to send the status of each command, by process ID. Nothing is reaped except under this
/// lock, so a child is always registered before it is reaped, and a registered ID is never another process's.
static COMMANDS: Mutex<BTreeMap<i32, RunningCommand>> = Mutex::new(BTreeMap::new());
static SPAWNED: Condvar = Condvar::new();

struct RunningCommand {
    status: PipeWriter,
    has_terminal: bool,
}

fn commands() -> MutexGuard<'static, BTreeMap<i32, RunningCommand>> {
    COMMANDS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn run() {
    loop {
        let _ = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let mut commands = commands();
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                if let Some(mut command) = commands.remove(&pid.as_raw_pid()) {
                    let _ = command.status.write_all(&status.as_raw().to_ne_bytes());
                }
            }
            Err(Errno::CHILD) => drop(SPAWNED.wait(commands)),
            Ok(None) | Err(_) => {}
        }
    }
}

/// Whether init is the only process. Every other is its descendant.
pub fn is_alone() -> bool {
    let any = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG);
    matches!(any, Err(Errno::CHILD))
}

#[expect(unsafe_code, reason = "no safe wrapper signals every process")]
pub fn signal_all(signal: i32) {
    // SAFETY: this call touches no memory, and spares the caller.
    unsafe { libc::kill(-1, signal) };
}

/// Sends SIGHUP to every command that has a terminal. An interactive shell ignores the other catchable signals
/// that would end it.
pub fn hang_up_terminals() {
    let commands = commands();
    for (pid, command) in commands.iter() {
        if command.has_terminal
            && let Some(pid) = Pid::from_raw(*pid)
        {
            let _ = kill_process_group(pid, Signal::HUP);
        }
    }
}

/// A started command. Its descriptor becomes readable when it ends.
pub struct Child {
    pid: Pid,
    status: PipeReader,
    ended: Option<ExitStatus>,
}

impl Child {
    /// Calls `start`, and registers the process that it creates.
    pub fn spawn(start: impl FnOnce() -> io::Result<Pid>, has_terminal: bool) -> io::Result<Self> {
        let (status, pipe) = io::pipe()?;
        let mut commands = commands();
        // Wake the reaper first, since a child whose exec fails must be reaped too.
        SPAWNED.notify_one();
        let pid = start()?;
        commands.insert(pid.as_raw_pid(), RunningCommand { status: pipe, has_terminal });
        Ok(Self { pid, status, ended: None })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    /// Signals the command's process group, as a terminal would.
    pub fn signal(&self, signal: Signal) {
        let commands = commands();
        if commands.contains_key(&self.pid.as_raw_pid()) {
            let _ = kill_process_group(self.pid, signal);
        }
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        let mut status = [0; 4];
        if self.ended.is_none() {
            self.status.read_exact(&mut status)?;
        }
        Ok(*self.ended.get_or_insert(ExitStatus::from_raw(i32::from_ne_bytes(status))))
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.status.as_fd()
    }
}
