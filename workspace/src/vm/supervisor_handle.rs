//! The handle on a supervisor that its starter has.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use base::Progress;
use parking_lot::Mutex;
use protocol::Features;

use super::channel::Channel;
use super::messages::*;
use super::supervisor::{CONSOLE_HEADING, warm};
use super::{SUPERVISOR, helper};
use crate::error::Cannot;
use crate::guest::Guest;
use crate::state::{State, WorkspaceDir};
use crate::{Error, ErrorKind, Result};

/// Dropping this ends an attached VM.
pub struct Supervisor {
    channel: Channel,
    life: Mutex<Life>,
    folder: PathBuf,
    lifetime: Lifetime,
    was_restored: bool,
    features: Features,
}

enum Life {
    Running(Child),
    Ended(Result<()>),
}

impl Supervisor {
    /// Returns once the guest can run commands. If a warm start fails, the guest is booted cold.
    pub fn launch(program: &Path, mut launch: Launch, progress: &dyn Progress) -> Result<(Self, BootTimes)> {
        let mut supervisor = Self::spawn(program, &launch)?;
        let (mut answer, mut notices) = supervisor.brief(&launch);

        let mut failed_warm_start = None;
        if let Ok(FromSupervisor::WarmStartFailed(entry, error)) = answer {
            log::debug!("the warm start failed, so a cold one follows: {error}");
            supervisor.wait_for_exit();
            launch.origin = Origin::Cold;
            supervisor = Self::spawn(program, &launch)?;
            (answer, notices) = supervisor.brief(&launch);
            failed_warm_start = Some((PathBuf::from(entry), error));
        }
        // Its descriptors hold the locks on the workspace, which now belong to the supervisor alone.
        drop(launch);

        let Ok(FromSupervisor::Ready(times, features)) = answer else {
            return Err(unexpected(supervisor.conclude(|| answer)));
        };
        // Had the cold boot failed too, the snapshot would not have been the cause.
        if let Some((entry, error)) = failed_warm_start {
            warm::discard(&entry);
            let error = error.to_string();
            let cause = error.split(CONSOLE_HEADING).next().unwrap_or_default();
            notices.push(format!(
                "the warm start failed ({cause}), so the guest was booted cold and the snapshot will be \
                 replaced; if this keeps happening, set MICROAGENT_COLD=1"
            ));
        }
        notices.iter().for_each(|notice| progress.notice(notice));
        log::debug!("the guest is ready: {times:?}");
        supervisor.features = features;
        supervisor.was_restored = times.kernel.is_zero();
        Ok((supervisor, times))
    }

    fn spawn(program: &Path, launch: &Launch) -> Result<Self> {
        let (mut command, channel) = helper(program, SUPERVISOR).cannot("start the supervisor")?;
        launch.network_setup.withheld.iter().for_each(|variable| _ = command.env_remove(variable));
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
        let (folder, lifetime) = (launch.folder.0.clone().into(), launch.lifetime);
        log::debug!("started {} as the supervisor, process {}", program.display(), process.id());
        let life = Mutex::new(Life::Running(process));
        Ok(Self { channel, life, folder, lifetime, was_restored: false, features: Features::default() })
    }

    /// Sends `launch`, and returns the answer with the notices that came before it.
    fn brief(&self, launch: &Launch) -> (io::Result<FromSupervisor>, Vec<String>) {
        let mut notices = Vec::new();
        // A supervisor that has died cannot be sent to, and the answer's absence shows it.
        if let Err(error) = self.channel.send(&VERSION).and_then(|()| self.channel.send(launch))
            && !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
        {
            return (Err(error), notices);
        }
        loop {
            match self.channel.receive() {
                Ok(FromSupervisor::Notice(notice)) => notices.push(notice),
                answer => return (answer, notices),
            }
        }
    }

    /// For a supervisor that has sent its last message.
    fn wait_for_exit(&mut self) {
        if let Life::Running(mut process) = std::mem::replace(self.life.get_mut(), Life::Ended(Ok(()))) {
            let _ = process.wait();
        }
    }

    /// Whether the guest came from saved memory, as in a warm start, and did not boot.
    pub fn was_restored(&self) -> bool {
        self.was_restored
    }

    /// Ends the VM. It is an error if it had already failed, since output may then be wrong.
    pub fn finish(&self, stop_request: StopRequest) -> Result<()> {
        self.end(&ToSupervisor::Finish(stop_request.into()))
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
        match self.lifetime {
            Lifetime::Throwaway => drop(base::LockedFolder::try_acquire(&self.folder)),
            _ => drop(WorkspaceDir::at(&self.folder).observe()),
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

    fn features(&self) -> Result<Features> {
        Ok(self.features)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if self.lifetime != Lifetime::Detached {
            let _ = self.finish(StopRequest::at_once(State::Stopped, "its caller let go of it"));
        } else if let Life::Running(process) = std::mem::replace(self.life.get_mut(), Life::Ended(Ok(()))) {
            reap_later(process);
        }
    }
}
