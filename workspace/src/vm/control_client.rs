//! The client for a live workspace's control socket, through which any caller reaches its supervisor.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use serde::de::DeserializeOwned;

use super::channel::Channel;
use super::messages::{Request, StopRequest, VERSION};
use crate::error::Cannot;
use crate::guest::Guest;
use crate::state::{Event, Record, State, WorkspaceDir};
use crate::{Error, ErrorKind, Result};

/// A connection breaks as soon as a VM dies. This is how long its supervisor gets to record why.
const CRASH_REPORT_TIMEOUT: Duration = Duration::from_secs(3);

const RELOAD_TIMEOUT: Duration = Duration::from_secs(30);

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_millis(10);

pub struct ControlClient {
    pub folder: WorkspaceDir,
    /// What the caller is trying to do, as in "cannot VERB NAME".
    pub verb: &'static str,
    _in_use: Option<File>,
}

impl ControlClient {
    pub fn new(folder: WorkspaceDir, verb: &'static str) -> Self {
        Self { folder, verb, _in_use: None }
    }

    /// A client that keeps the workspace from being idle.
    pub fn in_use(folder: WorkspaceDir, verb: &'static str) -> Self {
        Self { _in_use: folder.locks().mark_in_use(), folder, verb }
    }

    /// Fails if the workspace has a supervisor from an earlier release, which knows only that release's requests.
    pub fn require_own_release(&self) -> Result<()> {
        let (record, _) = self.folder.observe()?;
        if record.state().is_live() && record.supervisor_version < VERSION.0 {
            Err(self.other_release())
        } else {
            Ok(())
        }
    }

    fn other_release(&self) -> Error {
        let message = format!(
            "cannot {} {}, because another release of microagent started it",
            self.verb,
            self.folder.name()
        );
        Error::new(ErrorKind::Conflict, message, "Halt it and start it again.")
    }

    fn request(&self, request: &Request) -> io::Result<UnixStream> {
        let channel = Channel::new(self.folder.socket().connect()?);
        channel.send(request)?;
        channel.socket().try_clone()
    }

    /// Sends `request` and returns the reply. The outer error means that the supervisor did not answer.
    pub fn ask<T: DeserializeOwned>(
        &self,
        request: &Request,
        timeout: Option<Duration>,
    ) -> io::Result<Result<T>> {
        let socket = self.request(request)?;
        base::os::sockets::set_read_timeout(&socket, timeout)?;
        Channel::new(socket).receive()
    }

    /// Sends a request that only a running supervisor can serve, and returns the reply. It has no timeout, but
    /// fails if a quarantine has stopped the work.
    pub fn command<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let answered = self.request(request).and_then(|socket| {
            let poll_socket =
                || poll(&mut [PollFd::new(&socket, PollFlags::IN)], POLL_INTERVAL.try_into().ok().as_ref());
            while rustix::io::retry_on_intr(poll_socket)? == 0 {
                if let Err(refusal) = self.folder.quarantine().check_allows(self.verb) {
                    return Ok(Err(refusal));
                }
            }
            Channel::new(socket).receive()
        });
        answered.unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => self.explain_no_listener(),
            _ => Err(self.explain(&error)),
        })
    }

    /// Waits for the supervisor to end, after giving it `stop_request` if there is one. Returns false if
    /// `timeout` ran out first.
    pub fn wait_for_end(
        &self,
        stop_request: Option<&StopRequest>,
        timeout: Option<Duration>,
    ) -> Result<bool> {
        let request =
            stop_request.map_or(Request::Watch, |stop_request| Request::End(stop_request.clone().into()));
        let live_boot = || match self.folder.observe() {
            Err(error) if error.is_retryable() => Err(error),
            observed => Ok(observed.ok().and_then(|(record, pid)| pid.map(|_| record.boot))),
        };

        let started = Instant::now();
        let Some(boot) = live_boot()? else { return Ok(true) };
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
            // A closed connection is only a hint, since the supervisor may have been out of descriptors.
            let _ = self.request(&request).and_then(|mut socket| {
                base::os::sockets::set_read_timeout(&socket, left.map(|left| left.max(RETRY_DELAY)))?;
                socket.read_exact(&mut [0])
            });
            if live_boot()? != Some(boot) {
                return Ok(true);
            }
            if timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                return Ok(false);
            }
            std::thread::sleep(RETRY_DELAY);
        }
    }

    /// Returns once no VM runs under rules older than the stored ones.
    pub fn reload_rules(&self) -> Result<()> {
        self.ask(&Request::ReloadRules, Some(RELOAD_TIMEOUT)).unwrap_or_else(|error| {
            // A supervisor reads the rules after it has begun to listen.
            if error.kind() == io::ErrorKind::NotFound || !self.folder.state()?.is_live() {
                return Ok(());
            }
            let message = format!(
                "the rules are stored, but the supervisor of {} has not taken them: {error}",
                self.folder.name()
            );
            Err(Error::new(
                ErrorKind::Transient,
                message,
                "Try again, or kill it. The old rules may still be in force.",
            ))
        })
    }

    /// The error of a request that no supervisor took. One that is ending stops listening before it records its end.
    fn explain_no_listener<T>(&self) -> Result<T> {
        self.check_state()?;
        self.wait_for_end(None, Some(CRASH_REPORT_TIMEOUT))?;
        self.check_state()?;
        let name = self.folder.name();
        Err(Error::new(
            ErrorKind::Transient,
            format!("cannot {} {name}, because its supervisor is not listening", self.verb),
            format!("Try again. If that fails, end it with `microagent kill {name}`, and start it again."),
        ))
    }

    /// Fails if the workspace's state, a quarantine or its protocol version rules out the caller's verb.
    fn check_state(&self) -> Result<()> {
        let (record, _) = self.folder.observe()?;
        let name = self.folder.name();
        self.folder.quarantine().check_allows(self.verb)?;

        match record.state() {
            State::Running if record.protocol == protocol::VERSION => Ok(()),
            State::Running => Err(self.other_release()),
            state => {
                let refusal = state.refuses(self.verb, name);
                let remedy = self.remedy_for_own_command(&record);
                let message = if state == State::Failed || remedy.is_some() {
                    format!("{refusal}: {}", record.event.detail)
                } else {
                    refusal.to_string()
                };
                Err(Error::new(refusal.kind(), message, remedy.as_deref().unwrap_or(refusal.remediation())))
            }
        }
    }

    /// How to get into a workspace that ended with its own command, and so may do that again at the next start.
    fn remedy_for_own_command(&self, record: &Record) -> Option<String> {
        let has_ended = matches!(record.state(), State::Stopping | State::Stopped | State::Failed);
        let has_command = || self.folder.definition().is_ok_and(|definition| definition.workload.is_some());
        let has_result = || self.folder.result().is_ok_and(|result| result.is_some());
        let name = self.folder.name();
        if !has_ended || record.ended_on_request || !has_command() || !has_result() {
            return None;
        }
        Some(format!(
            "It ends when its own command does, whose output is in `microagent logs {name}`. To get in \
             without that command, use `microagent start {name} --no-command`."
        ))
    }
}

impl Guest for ControlClient {
    /// The supervisor passes this very socket to the machine, so there is no answer to wait for.
    fn open(&self, port: u32) -> Result<UnixStream> {
        let opened = self.request(&Request::Open { port, protocol: protocol::VERSION });
        opened.or_else(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused | io::ErrorKind::BrokenPipe => {
                self.explain_no_listener()
            }
            _ => self.check_state().and(Err(error).cannot("reach the supervisor")),
        })
    }

    /// The request may have reached the guest, so this must not read as a refusal unless it was one.
    fn explain(&self, error: &io::Error) -> Error {
        let observe = || self.folder.observe().map(|(record, _)| record);
        let settled = observe().and_then(|record| match record.state() {
            State::Running if record.protocol == protocol::VERSION => {
                self.wait_for_end(None, Some(CRASH_REPORT_TIMEOUT)).and_then(|_| observe())
            }
            state if state.is_live() => self.check_state().map(|()| record),
            _ => Ok(record),
        });

        let name = self.folder.name();
        let remedy = settled.as_ref().ok().and_then(|record| self.remedy_for_own_command(record));
        match settled.map(|record| record.event) {
            Ok(Event { state: State::Running, .. }) => Error::new(
                ErrorKind::Transient,
                format!("the connection to {name} broke: {error}"),
                "Try again. It may be out of memory, or have over 1,000 commands running.",
            ),
            Ok(Event { state: State::Suspended, .. }) => Error::new(
                ErrorKind::Conflict,
                format!("{name} was suspended while it was in use"),
                "Try again, which wakes it. What you asked for may have been done, in whole or in part.",
            ),
            Ok(Event { state, detail, .. }) => Error::new(
                ErrorKind::Conflict,
                format!("{name} ended while it was in use, and is {state}: {detail}"),
                format!(
                    "{} What you asked for may have been done, in whole or in part.",
                    remedy.as_deref().unwrap_or("Start it again.")
                ),
            ),
            Err(error) => error,
        }
    }

    fn features(&self) -> Result<protocol::Features> {
        Ok(self.folder.record()?.init_features)
    }
}
