//! The handle on a supervisor that its starter has.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use parking_lot::Mutex;

use super::channel::Channel;
use super::messages::*;
use super::{Guest, SUPERVISOR, helper};
use crate::error::Cannot;
use crate::state::Folder;
use crate::{Error, ErrorKind, Result, State};

/// Dropping this ends an attached VM.
pub struct Supervisor {
    channel: Channel,
    life: Mutex<Life>,
    folder: PathBuf,
    tenure: Tenure,
}

enum Life {
    Running(Child),
    Ended(Result<()>),
}

impl Supervisor {
    /// Returns once the guest can run commands.
    pub fn launch(program: &Path, launch: Launch) -> Result<(Self, BootTimes)> {
        let (mut command, channel) = helper(program, SUPERVISOR).cannot("start the supervisor")?;
        launch.wiring.withheld.iter().for_each(|variable| _ = command.env_remove(variable));
        // It holds none of our outputs, so whoever reads them need not wait for it.
        let spawned = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        drop(command);
        let process = spawned.map_err(|error| {
            let error = Error::io(format_args!("cannot start the supervisor {}", program.display()), &error);
            match error.is_retryable() {
                true => error,
                false => Error::new(
                    error.kind(),
                    error,
                    "Put microagent on PATH, or name it in MICROAGENT_SUPERVISOR.",
                ),
            }
        })?;
        let (folder, tenure) = (launch.folder.0.clone().into(), launch.tenure);
        let supervisor = Self { channel, life: Mutex::new(Life::Running(process)), folder, tenure };

        // A supervisor that has died cannot be sent to, and the answer's absence shows it.
        let sent = supervisor.channel.send(&VERSION).and_then(|()| supervisor.channel.send(&launch));
        drop(launch);
        let answer = match sent {
            Err(error)
                if !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) =>
            {
                Err(error)
            }
            _ => supervisor.channel.receive(),
        };
        match answer {
            Ok(FromSupervisor::Ready(times)) => Ok((supervisor, times)),
            answer => Err(unexpected(supervisor.conclude(|| answer))),
        }
    }

    /// Ends the VM. It is an error if it had already failed, since output may then be wrong.
    pub fn finish(&self, verdict: Verdict) -> Result<()> {
        self.end(&ToSupervisor::Finish(verdict.into()))
    }

    fn end(&self, request: &ToSupervisor) -> Result<()> {
        self.conclude(|| {
            let _ = self.channel.send(request);
            self.channel.receive()
        })
    }

    fn conclude(&self, answer: impl FnOnce() -> io::Result<FromSupervisor>) -> Result<()> {
        let mut life = self.life.lock();
        let ending = match std::mem::replace(&mut *life, Life::Ended(Ok(()))) {
            Life::Ended(ending) => ending,
            Life::Running(process) => match answer() {
                Ok(FromSupervisor::Ended(ending)) => {
                    reap_later(process);
                    ending
                }
                answer => Err(self.bury(process, answer.err())),
            },
        };
        *life = Life::Ended(ending.clone());
        ending
    }

    fn bury(&self, mut process: Child, error: Option<io::Error>) -> Error {
        let _ = process.kill();
        let status = process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        let mut said = String::new();
        if let Some(stderr) =
            process.stderr.take().filter(|stderr| rustix::io::ioctl_fionbio(stderr, true).is_ok())
        {
            let _ = stderr.take(4096).read_to_string(&mut said);
        }
        match self.tenure {
            Tenure::Throwaway => drop(rootfs::LockedFolder::try_acquire(&self.folder)),
            _ => drop(Folder::at(&self.folder).observe()),
        }
        if let Some(error) =
            error.map(|error| Error::io("cannot brief the supervisor", &error)).filter(Error::is_retryable)
        {
            return error;
        }
        let message = format!("the supervisor died ({status}) {said}");
        let remedy = "Try again. A supervisor that you name must be a microagent of the same version.";
        Error::new(ErrorKind::Transient, message.trim_end(), remedy)
    }
}

fn reap_later(mut process: Child) {
    let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || process.wait());
}

fn unexpected(ending: Result<()>) -> Error {
    ending.err().unwrap_or_else(|| Error::new(ErrorKind::Transient, "the guest ended too soon", "Try again."))
}

impl Guest for Supervisor {
    fn open(&self, port: u32) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().cannot("connect to the guest")?;
        let _ = self.channel.send(&ToSupervisor::Open(port, theirs.into()));
        Ok(ours)
    }

    /// This ends the VM.
    fn explain(&self, error: &io::Error) -> Error {
        unexpected(self.end(&ToSupervisor::Explain(error.to_string())))
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if self.tenure != Tenure::Detached {
            let _ = self.finish(Verdict::at_once(State::Stopped, "its caller let go of it"));
        } else if let Life::Running(process) = std::mem::replace(self.life.get_mut(), Life::Ended(Ok(()))) {
            reap_later(process);
        }
    }
}
