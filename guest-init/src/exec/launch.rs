//! Starts a command as its user, in its folder and its cgroup.

use std::ffi::{CString, OsStr};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::Instant;

use protocol::exec::{Attachment, Command, FullDisk, Outcome, StartFailure};
use rustix::process::{Gid, Uid, chdir, ioctl_tiocsctty, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use super::limits;
use super::shells::Shell;
use super::spawn::Program;
use super::stdio::{self, Streams};
use crate::cgroup::Cgroup;
use crate::reaper::Child;
use crate::user::User;

/// A running command.
pub struct Process {
    pub child: Child,
    pub streams: Streams,
    pub cgroup: Cgroup,
    pub deadline: Option<Instant>,
    /// Present if it is a shell that a later connection can reattach to.
    pub shell: Option<Shell>,
    /// A disk that was full when the command wrote to stderr. It may free the space before it exits.
    pub full_disk: Option<FullDisk>,
}

impl Process {
    /// Kills the command and all its descendants if the deadline has just passed. Returns whether it did.
    pub fn enforce_deadline(&mut self) -> io::Result<bool> {
        let passed = self.deadline.take_if(|deadline| *deadline <= Instant::now());
        if passed.is_some() {
            self.cgroup.kill()?;
        }
        Ok(passed.is_some())
    }

    /// Waits for the command's end.
    pub fn outcome(&mut self, timed_out: bool) -> io::Result<Outcome> {
        let status = self.child.wait()?;
        Ok(match (timed_out, status.signal()) {
            (true, _) => Outcome::TimedOut,
            (_, Some(signal)) => Outcome::Signaled(signal as u8),
            (_, None) => Outcome::Exited(status.code().unwrap_or(0) as u8),
        })
    }
}

pub fn deadline_of(command: &Command) -> Option<Instant> {
    command.timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

pub fn launch(command: &Command) -> Result<Process, (StartFailure, String)> {
    let out_of_resources =
        |error: io::Error| (StartFailure::Resources, format!("the guest cannot start a process: {error}"));
    let user = User::look_up(&command.user).map_err(|error| (StartFailure::User, format!("{error:#}")))?;
    let workdir = check_workdir(command, &user)
        .map_err(|error| (StartFailure::Workdir, format!("cannot work in {:?}: {error}", command.workdir)))?;
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();

    let (streams, [stdin, stdout, stderr]) =
        stdio::open(command.stdin, command.terminal, uid).map_err(out_of_resources)?;
    limits::prepare(&command.limits).map_err(out_of_resources)?;
    let cgroup = Cgroup::take().map_err(out_of_resources)?;

    let pre_exec = || {
        cgroup.enter()?;
        crate::affinity::use_all_cpus()?;
        setsid()?;
        dup2_stdin(&stdin)?;
        dup2_stdout(&stdout)?;
        dup2_stderr(&stderr)?;
        if streams.is_terminal {
            ioctl_tiocsctty(&stdin)?;
        }
        limits::apply(&command.limits)?;
        chdir(&workdir)?;
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        Ok(set_thread_uid(uid)?)
    };
    #[expect(unsafe_code, reason = "code that runs before exec")]
    let start = |program: Program| {
        // SAFETY: the closure only makes system calls. It takes no lock and does not allocate.
        Child::spawn(|| unsafe { program.start(&pre_exec) }, streams.is_terminal)
    };

    let error = match Program::new(command, &user.home).and_then(start) {
        Ok(child) => {
            crate::thrashing::command_started();
            let shell = (command.attachment == Attachment::Resumed).then(|| Shell::new(command, user));
            return Ok(Process {
                child,
                streams,
                cgroup,
                deadline: deadline_of(command),
                shell,
                full_disk: None,
            });
        }
        Err(error) => error,
    };

    cgroup.release();
    let program = Path::new(command.argv.first().map_or(OsStr::new(""), |word| OsStr::from_bytes(word)));
    Err(match error.kind() {
        ErrorKind::NotFound if program.is_absolute() && program.exists() => (
            StartFailure::NotFound,
            format!("{program:?} needs an interpreter or loader that is not in the image"),
        ),
        ErrorKind::NotFound => (StartFailure::NotFound, format!("{program:?} was not found in the image")),
        ErrorKind::OutOfMemory | ErrorKind::WouldBlock => out_of_resources(error),
        _ => (StartFailure::NotExecutable, format!("{program:?} cannot be executed: {error}")),
    })
}

/// Returns a path and not a descriptor, since the path may resolve to a different mount for the command than
/// for init.
fn check_workdir(command: &Command, user: &User) -> io::Result<CString> {
    let path = Path::new(&command.workdir);
    if command.make_workdir {
        user.provide_folder(path)?;
    }
    fs::metadata(path.join("."))?;
    Ok(CString::new(&*command.workdir)?)
}
