//! The true state of a workspace.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use base::text::timestamp;
use schemars::JsonSchema;
use serde::Serialize;
use vmm::confinement::Layer as Confinement;

use super::artifacts::Artifacts;
use super::network::{Mediation, Network, SecretInfo};
use super::workspace::Workspace;
use crate::config::{Backend, Isolation, Listener, Profile, Resources, Restart, Safeguards};
use crate::launch::Verification;
use crate::state::{Event, State, WorkloadResult};
use crate::vm::StopRequest;
use crate::{Error, ErrorKind, Result};

/// All that is known of a workspace. It serialises as `microagent status --json` prints it.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Status {
    ok: bool,
    /// Its name.
    pub name: String,
    /// Its state.
    pub state: State,
    /// The back end that runs it, or last did.
    pub backend: Backend,
    /// What keeps its guest in.
    pub isolation: Isolation,
    /// What keeps in the processes that face its guest, while it is live.
    #[schemars(with = "Vec<String>")]
    pub confinement: Vec<Confinement>,
    /// What its commands may do inside its guest.
    pub security: Safeguards,
    /// Its last change of state.
    pub event: Event,
    /// What it is ready for.
    pub readiness: Readiness,
    /// Whether it still boots what was recorded.
    pub verification: Verification,
    /// How the command of its last start ended, if it has.
    pub result: Option<WorkloadResult>,
    /// Its volumes and outputs.
    pub artifacts: Artifacts,
    /// Its network.
    pub network: Network,
    /// Its channel to a mediator, if it has one.
    pub mediation: Option<Mediation>,
    /// The secrets that it may use.
    pub secrets: Vec<SecretInfo>,
    /// When [`supervise`](Workspace::supervise) starts it again.
    pub restart_policy: Restart,
    /// Its supervisor's process ID, while it is live.
    pub pid: Option<u32>,
    /// The preset that it was created with.
    pub profile: Profile,
    /// Its size at this boot, or the last.
    pub resources: Resources,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
}

/// What a workspace is ready for.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Readiness {
    /// Its guest has booted and mounted its root.
    pub guest_ready: Ready,
    /// It takes connections for a shell. Whether its image has that shell is not checked.
    pub shell_ready: Ready,
    /// It takes commands.
    pub exec_ready: Ready,
    /// Its own command has ended, and left a result.
    pub result_ready: Ready,
    /// It is running, and its mediator has just taken a connection.
    pub mediation_ready: Ready,
}

/// One kind of readiness.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Ready {
    /// Whether it is ready.
    pub ready: bool,
    /// When that was seen, in RFC 3339 form.
    pub observed_at: String,
    /// Why or why not, for people.
    pub detail: String,
    /// The failure, if one is in the way.
    pub error: Option<String>,
}

impl Readiness {
    /// `suspended` is one of its processes on the host that a signal has stopped.
    fn of(event: &Event, has_result: bool, mediator: Option<&Listener>, suspended: Option<u32>) -> Self {
        let observed_at = timestamp(SystemTime::now());
        let ready = |ready, detail: &str| Ready {
            ready,
            observed_at: observed_at.clone(),
            detail: detail.into(),
            error: None,
        };
        let error = (event.state == State::Failed).then(|| event.detail.clone());
        let running = match suspended.filter(|_| event.state == State::Running) {
            Some(pid) => Ready {
                error: Some(format!(
                    "its process {pid} on the host is stopped; `kill -CONT {pid}` continues it"
                )),
                ..ready(false, "it is suspended")
            },
            None => {
                Ready { error, ..ready(event.state == State::Running, &format!("it is {}", event.state)) }
            }
        };
        let mediation_ready = match mediator.map(|mediator| running.ready.then(|| mediator.answers())) {
            Some(Some(Ok(()))) => ready(true, "its mediator answers"),
            Some(Some(Err(error))) => {
                Ready { error: Some(error.to_string()), ..ready(false, "its mediator is lost") }
            }
            Some(None) => running.clone(),
            None => ready(false, "it has no mediator"),
        };
        Self {
            guest_ready: running.clone(),
            shell_ready: running.clone(),
            exec_ready: running,
            result_ready: ready(
                has_result,
                if has_result { "its command has ended" } else { "no command of its own has ended" },
            ),
            mediation_ready,
        }
    }
}

impl Status {
    /// The status of a run, which has no folder left to read, after it has obeyed `stop_request`.
    pub(crate) fn after(self, stop_request: &StopRequest) -> Self {
        let event = Event::new(
            stop_request.identity.as_ref().unwrap_or(&self.event.identity),
            stop_request.state,
            &stop_request.detail,
        );
        Self {
            state: event.state,
            readiness: Readiness::of(&event, false, None, None),
            pid: None,
            confinement: Vec::new(),
            event,
            ..self
        }
    }

    /// What `microagent wait` exits with: the status of the workspace's own command, or 137 if that
    /// was cut off. With no command it is 0. A workspace that failed never gives 0.
    pub fn exit_code(&self) -> u8 {
        match (self.state, self.result.as_ref().map(|result| result.exit_code)) {
            (State::Failed, code) => code.flatten().unwrap_or(1).max(1),
            (_, code) => code.map_or(0, |code| code.unwrap_or(137)),
        }
    }
}

impl Workspace {
    /// Its state now. A supervisor that has died is noticed here, and recorded as a failure.
    pub fn status(&self) -> Result<Status> {
        let folder = self.folder()?;
        let ((record, pid), definition, result) = (folder.observe()?, folder.definition()?, folder.result()?);
        let (backend, connectivity) = (record.event.identity.backend, &definition.connectivity);
        let event = folder.quarantine().visible_event(&record);
        // The IDs mean nothing here if the supervisor is in another PID namespace, which gives it the ID 0.
        let supervisor = pid.filter(|pid| *pid != 0);
        let mut processes = supervisor.iter().flat_map(|pid| [pid].into_iter().chain(&record.helpers));
        let suspended = processes.find(|pid| base::os::process::is_stopped(**pid)).copied();
        Ok(Status {
            ok: true,
            name: self.name.clone(),
            state: event.state,
            backend,
            isolation: backend.isolation(),
            confinement: pid.map_or(Vec::new(), |_| record.confinement.clone()),
            readiness: Readiness::of(&event, result.is_some(), connectivity.mediator.as_ref(), suspended),
            verification: self.context.verify(&folder, &definition, &record)?,
            result,
            artifacts: Artifacts::of(&definition.volumes, &definition.artifacts),
            network: connectivity.describe(&folder.rules(&connectivity.rules)?),
            mediation: connectivity.describe_mediation(),
            secrets: connectivity.describe_secrets(),
            restart_policy: definition.restart,
            pid,
            profile: definition.profile,
            resources: record.resources,
            labels: definition.labels,
            security: definition.safeguards,
            event,
        })
    }

    /// Blocks until it is no longer live. Returns `None` if `timeout` passes first.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Status>> {
        let (remote, started) = (self.remote("wait for")?, Instant::now());
        loop {
            match remote.folder.state()? {
                state @ State::Prepared => return Err(state.refuses("wait for", &self.name)),
                state if state.is_live() => {}
                _ => return self.status().map(Some),
            }
            if !remote.await_end(None, timeout.map(|timeout| timeout.saturating_sub(started.elapsed())))? {
                return Ok(None);
            }
        }
    }

    /// How the command of its last start ended. It is an error if there is none yet.
    pub fn result(&self) -> Result<WorkloadResult> {
        let (folder, name) = (self.folder()?, &self.name);
        let state = folder.state()?;
        let (kind, remedy) = match (folder.result()?, folder.definition()?.workload) {
            (Some(result), _) => return Ok(result),
            (None, None) => (
                ErrorKind::NotFound,
                "Only a workspace created with --exec, --service or --image-command has one.".into(),
            ),
            (None, _) if state.is_live() => {
                (ErrorKind::Conflict, format!("Wait for it with `microagent wait {name}`."))
            }
            (None, _) => (ErrorKind::NotFound, format!("Start it with `microagent start {name}`.")),
        };
        Err(Error::new(kind, format!("{name} has no result; it is {state}"), remedy))
    }
}
