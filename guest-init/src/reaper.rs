//! Collects every process that ends, init's own children and orphans alike.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process_group, wait, waitid};

/// Where to send the status of each command, by process ID. Nothing is reaped except under this
/// lock, so a child cannot end before it is listed, and a listed ID is never another process's.
static COMMANDS: Mutex<BTreeMap<i32, PipeWriter>> = Mutex::new(BTreeMap::new());
static SPAWNED: Condvar = Condvar::new();

fn commands() -> MutexGuard<'static, BTreeMap<i32, PipeWriter>> {
    COMMANDS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn run() {
    loop {
        let _ = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let mut commands = commands();
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                if let Some(mut pipe) = commands.remove(&pid.as_raw_pid()) {
                    let _ = pipe.write_all(&status.as_raw().to_ne_bytes());
                }
            }
            Err(Errno::CHILD) => drop(SPAWNED.wait(commands)),
            Ok(None) | Err(_) => {}
        }
    }
}

/// A started command. Its descriptor becomes readable when it ends.
pub struct Child {
    pid: Pid,
    status: PipeReader,
}

impl Child {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let (status, pipe) = io::pipe()?;
        let mut commands = commands();
        let pid = Pid::from_child(&command.spawn()?);
        commands.insert(pid.as_raw_pid(), pipe);
        SPAWNED.notify_one();
        Ok(Self { pid, status })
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
        self.status.read_exact(&mut status)?;
        Ok(ExitStatus::from_raw(i32::from_ne_bytes(status)))
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.status.as_fd()
    }
}
