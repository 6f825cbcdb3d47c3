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

/// The delay before a restart starts here, and doubles up to [`MAX_BACKOFF`].
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// A boot that lasts this long resets the delay before a restart.
const STABLE_UPTIME: Duration = Duration::from_secs(60);

/// How often to check for an interruption.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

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
    /// Starts the workspace if it is not live, and blocks until it will not be restarted: a caller halted, stopped
    /// or killed it, or its restart rule leaves it ended. Each restart is reported as a notice.
    pub fn supervise(&self, supervision: &Supervision) -> Result<Status> {
        self.context.policy.check_trusted("supervising")?;
        let control = self.control_client("supervise")?;
        let definition = control.folder.definition()?;
        let rule = supervision.restart.unwrap_or(definition.restart);
        let mut backoff = MIN_BACKOFF;

        for restarts in 0.. {
            let may_restart =
                rule != Restart::Never && supervision.max_restarts.is_none_or(|max| restarts < max);
            let began = Instant::now();
            let started =
                control.folder.locks().own("start").and_then(|owner| match control.folder.record()? {
                    // Only while holding the owner lock can we be sure that nobody has just stopped it.
                    record
                        if restarts > 0 && record.ended_on_request || record.state() == State::Suspended =>
                    {
                        Ok(())
                    }
                    _ => {
                        self.context.start(&control.folder, owner, &self.caller, &Start::default()).map(drop)
                    }
                });
            match started {
                Err(error) if restarts > 0 && error.is_retryable() => {
                    self.context.progress.notice(&error.to_string())
                }
                Err(_) if control.folder.state()?.is_live() => {}
                started => started?,
            }
            self.wait_and_check_health(&control, definition.health.as_ref(), rule, supervision)?;

            if began.elapsed() > STABLE_UPTIME {
                backoff = MIN_BACKOFF;
            }
            let restart_at = Instant::now() + backoff;
            let mut announced = false;
            while Instant::now() < restart_at {
                let (record, _) = control.folder.observe()?;
                let should_restart =
                    may_restart && (rule == Restart::Always || record.state() == State::Failed);
                if self.should_stop(supervision) || record.ended_on_request || !should_restart {
                    return self.status();
                }
                if !announced {
                    announced = true;
                    let delay = humantime::format_duration(backoff);
                    let notice = format!("restarting {} in {delay}: {}", self.name, record.event.detail);
                    self.context.progress.notice(&notice);
                }
                std::thread::sleep(POLL_INTERVAL.min(restart_at.saturating_duration_since(Instant::now())));
            }
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
        self.status()
    }

    fn should_stop(&self, supervision: &Supervision) -> bool {
        supervision.is_interrupted() || self.context.check_not_cancelled().is_err()
    }

    /// Runs the health check at its interval, and returns once the workspace is neither live nor suspended.
    fn wait_and_check_health(
        &self,
        control: &ControlClient,
        health: Option<&Health>,
        rule: Restart,
        supervision: &Supervision,
    ) -> Result<()> {
        let began = Instant::now();
        let mut last_check = began;
        let mut failures = 0;
        let mut has_passed = false;

        loop {
            let has_ended = control.wait_for_end(None, Some(POLL_INTERVAL))?;
            let is_suspended = has_ended && control.folder.record()?.suspension.is_some();
            if has_ended && !is_suspended {
                return Ok(());
            }
            if self.should_stop(supervision) {
                return self.halt().map(drop);
            }
            if is_suspended {
                std::thread::sleep(POLL_INTERVAL);
                continue;
            }
            let Some(health) = health.filter(|health| last_check.elapsed() >= health.interval) else {
                continue;
            };
            let probed = self.probe(control, health);
            last_check = Instant::now();
            match probed {
                // The workspace is starting, paused or ending, which does not count as a failure.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                _ if control.folder.record()?.state() == State::Paused => {}
                Err(_) if !has_passed && began.elapsed() < health.start_period => {}
                Err(error) => {
                    failures += 1;
                    if failures == health.retries {
                        self.declare_unhealthy(control, &format!("it is unhealthy: {error}"), rule)?;
                    }
                }
                Ok(()) => {
                    if !has_passed || failures >= health.retries {
                        self.report_health(control, "it is healthy")?;
                    }
                    failures = 0;
                    has_passed = true;
                }
            }
        }
    }

    /// Ends the VM so that it is restarted. With no restart rule that would only lose work, so it is left running.
    fn declare_unhealthy(&self, control: &ControlClient, detail: &str, rule: Restart) -> Result<()> {
        if rule == Restart::Never {
            return self.report_health(control, detail);
        }
        let stop_request = self.stop_request(control, State::Failed, detail, Some(StopRequest::GRACE))?;
        self.end_vm(control, &StopRequest { is_final: false, ..stop_request })
    }

    fn report_health(&self, control: &ControlClient, detail: &str) -> Result<()> {
        let event = self.event(control, control.folder.state()?, detail)?;
        self.context.progress.notice(&format!("{}: {}", self.name, event.detail));
        control.folder.log_event(&event)
    }

    fn probe(&self, control: &ControlClient, health: &Health) -> Result<()> {
        let exec = Exec::default().timeout(health.timeout);
        // The default caller's commands are not logged as events.
        let unrecorded = self.clone().caller(Caller::default());
        let process = match &health.probe {
            Probe::Line(line) => unrecorded.spawn_line(line, &exec),
            Probe::Words(words) => unrecorded.spawn(&exec.args(words)),
            Probe::HttpGet { port, path } => {
                let request = AgentRequest::HttpGet { port: *port, path: path.clone() };
                return match Agent(control).ask(&request, health.timeout)? {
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
