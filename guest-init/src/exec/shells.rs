//! Shells that their callers have detached from, kept for a later `connect`.

use std::io::{self, PipeWriter};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use protocol::exec::Command;
use rustix::process::{Signal, kill_process_group};
use rustix::termios::tcgetpgrp;

use super::history::History;
use super::launch::{self, Process};
use super::{background, stdio};
use crate::user::User;

static DETACHED: Mutex<Vec<DetachedShell>> = Mutex::new(Vec::new());

/// The state of a command that a client can reattach to.
pub struct Shell {
    settings: Arc<Settings>,
    pub history: History,
}

/// How a shell was started.
struct Settings {
    argv: Vec<Vec<u8>>,
    user: User,
    workdir: String,
    env: Vec<(Vec<u8>, Vec<u8>)>,
}

struct DetachedShell {
    settings: Arc<Settings>,
    /// Closing this pipe makes the `reader` thread return the shell, unless the shell has exited.
    cancel: PipeWriter,
    reader: JoinHandle<Option<Process>>,
}

impl Shell {
    pub fn new(command: &Command, user: User) -> Self {
        Self { settings: Settings::of(command, user).into(), history: History::default() }
    }
}

impl Settings {
    fn of(command: &Command, user: User) -> Self {
        // A fork has a different host name, but must still match the shells that it inherited.
        let env = command.env.iter().filter(|(name, _)| name != b"HOSTNAME").cloned().collect();
        Self { argv: command.argv.clone(), user, workdir: command.workdir.clone(), env }
    }

    /// Whether this shell can serve a request for `wanted`. The user must be the same. The working directory and
    /// variables are compared only if the caller gave them, and the caller's variables come last in the list.
    fn matches(&self, wanted: &Self, gave_workdir: bool) -> bool {
        self.argv == wanted.argv
            && (self.user.uid, self.user.gid) == (wanted.user.uid, wanted.user.gid)
            && (!gave_workdir || self.workdir == wanted.workdir)
            && self.env.starts_with(&wanted.env)
    }
}

/// Keeps a shell for [`resume`]. Any other command just keeps running in the background.
pub fn keep_detached(process: Process) -> io::Result<()> {
    let Some(settings) = process.shell.as_ref().map(|shell| shell.settings.clone()) else {
        return background::detach(process);
    };
    let (cancelled, cancel) = io::pipe()?;
    let reader =
        thread::Builder::new().spawn(move || background::drain_until_exit(process, Some(&cancelled)))?;

    let mut detached = DETACHED.lock().unwrap_or_else(PoisonError::into_inner);
    detached.retain(|shell| !shell.reader.is_finished());
    detached.push(DetachedShell { settings, cancel, reader });
    Ok(())
}

/// Takes the most recently detached shell that is still running and matches `command`.
pub fn resume(command: &Command) -> Option<Process> {
    let wanted = Settings::of(command, User::look_up(&command.user).ok()?);
    let mut process = loop {
        let mut detached = DETACHED.lock().unwrap_or_else(PoisonError::into_inner);
        let index =
            detached.iter().rposition(|shell| shell.settings.matches(&wanted, !command.make_workdir))?;
        let DetachedShell { cancel, reader, .. } = detached.remove(index);
        drop(detached);
        drop(cancel);
        if let Ok(Some(process)) = reader.join() {
            break process;
        }
    };

    process.deadline = launch::deadline_of(command).or(process.deadline);
    if let Some((terminal, size)) = process.streams.outputs[0].as_ref().zip(command.terminal) {
        stdio::resize(terminal, size);
        // SIGWINCH makes a full-screen program redraw, but the kernel sends it only if the size has changed.
        let _ = tcgetpgrp(terminal).and_then(|foreground| kill_process_group(foreground, Signal::WINCH));
    }
    Some(process)
}
