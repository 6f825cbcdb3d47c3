//! Keeping a workspace running, by its restart rule and its health check.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::Args;
use protocol::agent::AgentRequest;

use super::status::Status;
use super::workspace::Workspace;
use crate::config::{Caller, Exec, Health, Probe, Restart, setters};
use crate::guest::Agent;
use crate::spec::Start;
use crate::state::State;
use crate::vm::{ControlClient, StopRequest};
use crate::{Error, ErrorKind, Result};

/// The wait before a restart doubles from the first of these to the second.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));

/// A boot that lasts this long starts the waits afresh.
const STABLE: Duration = Duration::from_secs(60);

/// How often an interruption is looked for.
const TICK: Duration = Duration::from_millis(200);

/// Settings for [`Workspace::supervise`].
#[derive(Debug, Clone, Default, Args)]
#[command(about = None, long_about = None)]
pub struct Supervision {
    /// Give up after this many restarts [default: never]
    #[arg(long, value_name = "COUNT")]
    max_restarts: Option<u32>,

    /// never, on-failure or always [default: the workspace's]
    #[arg(long, value_name = "WHEN")]
    restart: Option<Restart>,

    #[arg(skip)]
    interrupt: Option<Arc<AtomicBool>>,
}

impl Supervision {
    setters! {
        /// Gives up after this many restarts.
        max_restarts => max_restarts: u32;
        /// Applies this rule instead of the workspace's.
        restart => restart: Restart;
        /// Halts the workspace, and returns, once this flag is set.
        interrupt => interrupt: Arc<AtomicBool>;
    }

    fn is_interrupted(&self) -> bool {
        self.interrupt.as_ref().is_some_and(|flag| flag.load(Ordering::SeqCst))
    }
}

impl Workspace {
    /// Starts it if it is not live, and blocks until it has ended for good: a caller halted, stopped or
    /// killed it, or its restart rule leaves it ended. Each restart is told as a notice.
    pub fn supervise(&self, supervision: &Supervision) -> Result<Status> {
        self.context.policy.check_trusted("supervising")?;
        let remote = self.remote("supervise")?;
        let definition = remote.folder.definition()?;
        let (rule, mut backoff) = (supervision.restart.unwrap_or(definition.restart), BACKOFF.0);
        for restarts in 0.. {
            let may_restart =
                rule != Restart::Never && supervision.max_restarts.is_none_or(|most| restarts < most);
            let began = Instant::now();
            let started =
                remote.folder.locks().own("start").and_then(|owner| match remote.folder.record()? {
                    // Only the owner can be sure that nobody has just asked for it to stay ended.
                    record if restarts > 0 && record.ended_on_request => Ok(()),
                    _ => self.context.start(&remote.folder, owner, &self.caller, &Start::default()).map(drop),
                });
            match started {
                Err(error) if restarts > 0 && error.is_retryable() => {
                    self.context.progress.notice(&error.to_string())
                }
                Err(_) if remote.folder.state()?.is_live() => {}
                started => started?,
            }
            self.watch(&remote, definition.health.as_ref(), rule, supervision)?;

            backoff = if began.elapsed() > STABLE { BACKOFF.0 } else { backoff };
            let (resume, mut announced) = (Instant::now() + backoff, false);
            while Instant::now() < resume {
                let (record, _) = remote.folder.observe()?;
                let is_wanted = may_restart && (rule == Restart::Always || record.state() == State::Failed);
                if self.should_stop(supervision) || record.ended_on_request || !is_wanted {
                    return self.status();
                }
                if !std::mem::replace(&mut announced, true) {
                    let (name, wait, why) =
                        (&self.name, humantime::format_duration(backoff), record.event.detail);
                    self.context.progress.notice(&format!("restarting {name} in {wait}: {why}"));
                }
                std::thread::sleep(TICK.min(resume.saturating_duration_since(Instant::now())));
            }
            backoff = BACKOFF.1.min(backoff * 2);
        }
        self.status()
    }

    fn should_stop(&self, supervision: &Supervision) -> bool {
        supervision.is_interrupted() || self.context.check_not_cancelled().is_err()
    }

    /// Returns once the workspace is not live.
    fn watch(
        &self,
        remote: &ControlClient,
        health: Option<&Health>,
        rule: Restart,
        supervision: &Supervision,
    ) -> Result<()> {
        let began = Instant::now();
        let (mut checked, mut failures, mut has_passed) = (began, 0, false);
        while !remote.await_end(None, Some(TICK))? {
            if self.should_stop(supervision) {
                return self.halt().map(drop);
            }
            let Some(health) = health.filter(|health| checked.elapsed() >= health.interval) else { continue };
            let probed = self.probe(remote, health);
            checked = Instant::now();
            match probed {
                // It is starting, paused or ending, which is no sign of illness.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                _ if remote.folder.record()?.state() == State::Paused => {}
                Err(_) if !has_passed && began.elapsed() < health.start_period => {}
                Err(error) => {
                    failures += 1;
                    if failures == health.retries {
                        self.declare_unhealthy(remote, &format!("it is unhealthy: {error}"), rule)?;
                    }
                }
                Ok(()) => {
                    if !has_passed || failures >= health.retries {
                        self.note(remote, "it is healthy")?;
                    }
                    (failures, has_passed) = (0, true);
                }
            }
        }
        Ok(())
    }

    /// With no rule to start it again, ending it would only lose its work.
    fn declare_unhealthy(&self, remote: &ControlClient, detail: &str, rule: Restart) -> Result<()> {
        if rule == Restart::Never {
            return self.note(remote, detail);
        }
        let stop_request = self.stop_request(remote, State::Failed, detail, Some(StopRequest::GRACE))?;
        self.end(remote, &StopRequest { is_final: false, ..stop_request })
    }

    fn note(&self, remote: &ControlClient, detail: &str) -> Result<()> {
        let event = self.event(remote, remote.folder.state()?, detail)?;
        self.context.progress.notice(&format!("{}: {}", self.name, event.detail));
        remote.folder.log_event(&event)
    }

    fn probe(&self, remote: &ControlClient, health: &Health) -> Result<()> {
        let (exec, unrecorded) =
            (Exec::default().timeout(health.timeout), self.clone().caller(Caller::default()));
        let process = match &health.probe {
            Probe::Line(line) => unrecorded.spawn_line(line, &exec),
            Probe::Words(words) => unrecorded.spawn(&exec.args(words)),
            Probe::HttpGet { port, path } => {
                return match Agent(remote)
                    .ask(&AgentRequest::HttpGet { port: *port, path: path.clone() }, health.timeout)?
                {
                    200..400u16 => Ok(()),
                    status => Err(Error::invalid(format!("{path} answered with status {status}"), "")),
                };
            }
        };
        match process?.wait()?.status.code() {
            0 => Ok(()),
            code => Err(Error::invalid(format!("its check ended with status {code}"), "")),
        }
    }
}
