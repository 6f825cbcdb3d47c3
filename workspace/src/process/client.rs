//! The caller's handle on a supervisor.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use rootfs::LockedFolder;

use super::channel::Channel;
use super::messages::*;
use super::{SUPERVISOR, helper};
use crate::error::Cannot;
use crate::{Error, ErrorKind, Result};

pub struct Supervisor {
    channel: Channel,
    /// Present until the VM has ended.
    process: Option<Child>,
    folder: PathBuf,
}

impl Supervisor {
    /// Returns once the guest can run commands.
    pub fn launch(program: &Path, launch: Launch) -> Result<(Self, BootTimes)> {
        let (mut command, channel) = helper(program, SUPERVISOR).cannot("start the supervisor")?;
        // In a group of its own it is spared the terminal's Ctrl-C, which is meant for the command.
        // It holds none of our outputs, so whoever reads them need not wait for it.
        let spawned = command.process_group(0).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        drop(command);
        let process = spawned.cannot(format_args!("start the supervisor {}", program.display()))?;
        let mut supervisor = Self { channel, process: Some(process), folder: launch.folder.clone().into() };

        // A supervisor that cannot be sent to has died, and the answer's absence shows it.
        let _ = supervisor.channel.send(&VERSION).and_then(|()| supervisor.channel.send(&launch));
        drop(launch);
        match supervisor.channel.receive() {
            Ok(FromSupervisor::Ready(times)) => Ok((supervisor, times)),
            answer => Err(supervisor.conclude(answer).into_error()),
        }
    }

    /// If this fails, the other end of `socket` reads as closed.
    pub fn open_exec(&self, socket: UnixStream) {
        let _ = self.channel.send(&ToSupervisor::OpenExec(socket.into()));
    }

    /// Ends the VM. It is an error if it had already failed, since output may then be wrong.
    pub fn finish(&mut self) -> Result<()> {
        match self.end(&ToSupervisor::Finish) {
            Ending::Failed(error) => Err(error),
            Ending::Finished | Ending::TimedOut => Ok(()),
        }
    }

    /// Ends the VM, and says why a connection to it failed with `error`.
    pub fn explain(&mut self, error: &io::Error) -> Ending {
        self.end(&ToSupervisor::Explain(error.to_string()))
    }

    fn end(&mut self, request: &ToSupervisor) -> Ending {
        let _ = self.channel.send(request);
        self.conclude(self.channel.receive())
    }

    fn conclude(&mut self, answer: io::Result<FromSupervisor>) -> Ending {
        let Some(mut process) = self.process.take() else { return Ending::Finished };
        if let Ok(FromSupervisor::Ended(ending)) = answer {
            let _ = std::thread::Builder::new().spawn(move || process.wait());
            return ending;
        }
        let _ = process.kill();
        let status = process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        let mut said = String::new();
        let _ = process.stderr.take().map(|stderr| stderr.take(4096).read_to_string(&mut said));
        drop(LockedFolder::try_acquire(&self.folder));
        let message = format!("the supervisor died ({status}) {said}");
        let remedy = "Try again. A program that uses the library needs a microagent of the same version.";
        Ending::Failed(Error::new(ErrorKind::Transient, message.trim_end(), remedy))
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if self.process.is_some() {
            self.end(&ToSupervisor::Finish);
        }
    }
}
