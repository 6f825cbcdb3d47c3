//! The handle on a supervisor process, held by the caller that started it.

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
pub struct SupervisorHandle {
    channel: Channel,
    state: Mutex<ProcessState>,
    folder: PathBuf,
    lifetime: Lifetime,
    was_restored: bool,
    features: Features,
}

enum ProcessState {
    Running(Child),
    Ended(Result<Remains>),
}

/// What a VM that has ended leaves behind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remains {
    Workspace,
    Nothing,
}

impl SupervisorHandle {
    /// Returns once the guest can run commands. If a warm start fails, the guest is booted cold.
    pub fn launch(program: &Path, mut launch: Launch, progress: &dyn Progress) -> Result<(Self, BootTimes)> {
        let mut supervisor = Self::spawn(program, &launch)?;
        let (mut answer, mut notices) = supervisor.send_launch(&launch);

        let mut failed_warm_start = None;
        if let Ok(FromSupervisor::WarmStartFailed(entry, error)) = answer {
            log::debug!("the warm start failed, so a cold one follows: {error}");
            supervisor.wait_for_exit();
            launch.origin = Origin::Cold;
            if let Some(record) = &mut launch.boot_record {
                record.detail = "its warm start failed, so it is booted cold".into();
            }
            supervisor = Self::spawn(program, &launch)?;
            (answer, notices) = supervisor.send_launch(&launch);
            failed_warm_start = Some((PathBuf::from(entry), error));
        }
        // Its descriptors hold the locks on the workspace, which now belong to the supervisor alone.
        drop(launch);

        let Ok(FromSupervisor::Ready(times, features)) = answer else {
            return Err(error_for_early_exit(supervisor.await_outcome(|| answer)));
        };

        // Had the cold boot failed too, the snapshot would not have been the cause.
        if let Some((entry, error)) = failed_warm_start {
            warm::discard_shape(&entry);
            let error = error.to_string();
            let cause = error.split(CONSOLE_HEADING).next().unwrap_or_default();
            notices.push(format!(
                "the warm start failed ({cause}), so the guest was booted cold and the snapshot will be \
                 replaced; if this keeps happening, set MICROAGENT_COLD=1"
            ));
        }

        for notice in &notices {
            progress.notice(notice);
        }
        log::debug!("the guest is ready: {times:?}");
        supervisor.features = features;
        supervisor.was_restored = times.kernel.is_zero();
        Ok((supervisor, times))
    }

    fn spawn(program: &Path, launch: &Launch) -> Result<Self> {
        let (mut command, channel) = helper(program, SUPERVISOR).cannot("start the supervisor")?;
        for variable in &launch.network_setup.withheld {
            command.env_remove(variable);
        }
        // It holds none of our outputs, so whoever reads them need not wait for it.
        let spawned = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        drop(command);

        let process = spawned.map_err(|error| {
            let error = Error::io(format_args!("cannot start the supervisor {}", program.display()), &error);
            if error.is_retryable() {
                return error;
            }
            Error::new(error.kind(), error, "Put microagent on PATH, or name it in MICROAGENT_SUPERVISOR.")
        })?;

        log::debug!("started {} as the supervisor, process {}", program.display(), process.id());
        let state = Mutex::new(ProcessState::Running(process));
        Ok(Self {
            channel,
            state,
            folder: launch.folder.0.clone().into(),
            lifetime: launch.lifetime,
            was_restored: false,
            features: Features::default(),
        })
    }

    /// Sends `launch`, and returns the answer with the notices that came before it.
    fn send_launch(&self, launch: &Launch) -> (io::Result<FromSupervisor>, Vec<String>) {
        let mut notices = Vec::new();
        // If the supervisor has died, the send fails, and the receive below reports that.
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

    /// Reaps a supervisor that has sent its last message.
    fn wait_for_exit(&mut self) {
        if let ProcessState::Running(mut process) =
            std::mem::replace(self.state.get_mut(), ProcessState::Ended(Ok(Remains::Workspace)))
        {
            let _ = process.wait();
        }
    }

    /// Whether the guest came from saved memory, as in a warm start, and did not boot.
    pub fn was_restored(&self) -> bool {
        self.was_restored
    }

    /// Ends the VM. It is an error if it had already failed, since output may then be wrong.
    pub fn finish(&self, stop_request: StopRequest) -> Result<Remains> {
        self.end(&ToSupervisor::Finish(stop_request.into()))
    }

    /// Ends the VM and removes its workspace, without waiting for the host to reclaim its memory. `trash` is a free
    /// name under `runs/`. A quarantined workspace is left, as is one that cannot be moved there.
    pub fn discard(&self, stop_request: StopRequest, trash: PathBuf) -> Result<Remains> {
        self.end(&ToSupervisor::Discard(stop_request.into(), trash.into()))
    }

    fn end(&self, request: &ToSupervisor) -> Result<Remains> {
        self.await_outcome(|| {
            let _ = self.channel.send(request);
            self.channel.receive()
        })
    }

    /// Takes the supervisor's last message from `answer`. Later calls return the same outcome.
    fn await_outcome(&self, answer: impl FnOnce() -> io::Result<FromSupervisor>) -> Result<Remains> {
        let mut state = self.state.lock();
        let outcome = match std::mem::replace(&mut *state, ProcessState::Ended(Ok(Remains::Workspace))) {
            ProcessState::Ended(outcome) => outcome,
            ProcessState::Running(process) => match answer() {
                Ok(FromSupervisor::Ended(outcome)) => {
                    reap_later(process);
                    outcome.map(|()| Remains::Workspace)
                }
                Ok(FromSupervisor::Removed) => {
                    reap_later(process);
                    Ok(Remains::Nothing)
                }
                answer => Err(self.clean_up_after_crash(process, answer.err())),
            },
        };
        *state = ProcessState::Ended(outcome.clone());
        outcome
    }

    /// Kills and reaps a supervisor that sent no outcome, cleans up its workspace, and returns the error to report.
    fn clean_up_after_crash(&self, mut process: Child, error: Option<io::Error>) -> Error {
        let _ = process.kill();
        let status = process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());

        let mut output = String::new();
        if let Some(stderr) = process.stderr.take()
            && rustix::io::ioctl_fionbio(&stderr, true).is_ok()
        {
            let _ = stderr.take(4096).read_to_string(&mut output);
        }

        match self.lifetime {
            // Acquiring an abandoned folder and dropping it removes it.
            Lifetime::Throwaway => drop(base::ScratchFolder::try_acquire(&self.folder)),
            _ => drop(WorkspaceDir::at(&self.folder).observe()),
        }

        if let Some(error) = error {
            let error = Error::io("cannot send the launch request to the supervisor", &error);
            if error.is_retryable() {
                return error;
            }
        }
        let message = format!("the supervisor died ({status}) {output}");
        let remedy = "Try again. A supervisor that you name must be a microagent of the same version.";
        Error::new(ErrorKind::Transient, message.trim_end(), remedy)
    }
}

fn reap_later(mut process: Child) {
    let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || process.wait());
}

fn error_for_early_exit(outcome: Result<Remains>) -> Error {
    outcome
        .err()
        .unwrap_or_else(|| Error::new(ErrorKind::Transient, "the guest ended too soon", "Try again."))
}

impl Guest for SupervisorHandle {
    fn open(&self, port: u32) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair().cannot("connect to the guest")?;
        let _ = self.channel.send(&ToSupervisor::Open(port, theirs.into()));
        Ok(ours)
    }

    /// Ends the VM, and returns the supervisor's reason for the broken connection.
    fn explain(&self, error: &io::Error) -> Error {
        error_for_early_exit(self.end(&ToSupervisor::Explain(error.to_string())))
    }

    fn features(&self) -> Result<Features> {
        Ok(self.features)
    }
}

impl Drop for SupervisorHandle {
    fn drop(&mut self) {
        if self.lifetime != Lifetime::Detached {
            let _ = self.finish(StopRequest::at_once(State::Stopped, "its caller dropped its handle"));
        } else if let ProcessState::Running(process) =
            std::mem::replace(self.state.get_mut(), ProcessState::Ended(Ok(Remains::Workspace)))
        {
            reap_later(process);
        }
    }
}
