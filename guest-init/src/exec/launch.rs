//! Starts a command as its user, in its folder and its cgroup.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;

use protocol::exec::{Command, Obstacle};
use rustix::process::{Gid, Uid, fchdir, ioctl_tiocsctty, setsid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use super::stdio::{self, Streams};
use crate::cgroup::Cgroup;
use crate::reaper::Child;
use crate::user::User;

/// A running command.
pub struct Process {
    pub child: Child,
    pub streams: Streams,
}

pub fn launch(command: &Command) -> Result<(Process, Cgroup), (Obstacle, String)> {
    let lacking =
        |error: io::Error| (Obstacle::Resources, format!("the guest cannot start a process: {error}"));
    let mut argv = command.argv.iter().map(|word| OsStr::from_bytes(word));
    let program = argv.next().unwrap_or_default();
    let user = User::look_up(&command.user).map_err(|error| (Obstacle::User, format!("{error:#}")))?;
    let workdir = open_workdir(Path::new(&command.workdir), &user)
        .map_err(|error| (Obstacle::Workdir, format!("cannot work in {:?}: {error}", command.workdir)))?;
    let cgroup = Cgroup::new().map_err(lacking)?;
    let mut entrance = cgroup.entrance().map_err(lacking)?;

    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let (streams, [stdin, stdout, stderr]) =
        stdio::open(command.stdin, command.terminal, uid).map_err(lacking)?;
    let is_terminal = streams.is_terminal;

    let mut process = std::process::Command::new(program);
    process.args(argv).stdin(stdin).stdout(stdout).stderr(stderr).env_clear().env("HOME", &user.home);
    process.envs(command.env.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))));
    let become_workload = move || {
        entrance.write_all(b"0")?;
        setsid()?;
        if is_terminal {
            ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        fchdir(&workdir)?;
        set_thread_groups(&groups)?;
        set_thread_gid(gid)?;
        Ok(set_thread_uid(uid)?)
    };
    #[expect(unsafe_code, reason = "code between fork and exec")]
    // SAFETY: the closure only makes system calls. It takes no lock and does not allocate.
    unsafe {
        process.pre_exec(become_workload)
    };

    let child = Child::spawn(&mut process).map_err(|error| match error.kind() {
        ErrorKind::NotFound if Path::new(program).is_absolute() && Path::new(program).exists() => (
            Obstacle::NotFound,
            format!("{program:?} needs an interpreter or loader that is not in the image"),
        ),
        ErrorKind::NotFound => (Obstacle::NotFound, format!("{program:?} was not found in the image")),
        ErrorKind::OutOfMemory | ErrorKind::WouldBlock => lacking(error),
        _ => (Obstacle::NotExecutable, format!("{program:?} cannot be executed: {error}")),
    })?;
    Ok((Process { child, streams }, cgroup))
}

/// A folder that the image lacks is made, for the user to write in.
fn open_workdir(path: &Path, user: &User) -> io::Result<fs::File> {
    if !path.try_exists()? {
        fs::create_dir_all(path)?;
        chown(path, Some(user.uid), Some(user.gid))?;
    }
    fs::File::open(path.join("."))
}
