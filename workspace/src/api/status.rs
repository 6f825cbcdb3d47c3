//! A workspace's status, and waiting for it to end.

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

/// A suspended workspace has no process to wait for.
pub const SUSPENDED_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// All that is known of a workspace. It serialises as `microagent status --json` prints it.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Status {
    ok: bool,
    /// The workspace's name.
    pub name: String,
    /// The workspace's state.
    pub state: State,
    /// The back end that runs it, or last did.
    pub backend: Backend,
    /// What isolates the guest from the host.
    pub isolation: Isolation,
    /// The sandbox layers around the host processes that serve the guest, while it is live.
    #[schemars(with = "Vec<String>")]
    pub confinement: Vec<Confinement>,
    /// The limits on commands inside the guest.
    pub security: Safeguards,
    /// The last change of state.
    pub event: Event,
    /// What the workspace is ready for.
    pub readiness: Readiness,
    /// Whether the kernel, init and root filesystem still have their recorded hashes.
    pub verification: Verification,
    /// How the workspace's own command ended at its last start, if it has ended.
    pub result: Option<WorkloadResult>,
    /// The workspace's volumes and outputs.
    pub artifacts: Artifacts,
    /// The network settings.
    pub network: Network,
    /// The vsock channel to a mediator service on the host, if there is one.
    pub mediation: Option<Mediation>,
    /// The secrets that the workspace may use.
    pub secrets: Vec<SecretInfo>,
    /// When [`supervise`](Workspace::supervise) restarts the workspace.
    pub restart_policy: Restart,
    /// The supervisor's process ID, while the workspace is live.
    pub pid: Option<u32>,
    /// The preset size that the workspace was created with.
    pub profile: Profile,
    /// The memory, CPUs and disk of the current or last boot.
    pub resources: Resources,
    /// The workspace's labels.
    pub labels: BTreeMap<String, String>,
}

/// What a workspace is ready for.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Readiness {
    /// The guest has booted and mounted its root.
    pub guest_ready: Ready,
    /// The guest accepts shell connections. Whether its image has the shell is not checked.
    pub shell_ready: Ready,
    /// The guest accepts commands.
    pub exec_ready: Ready,
    /// The workspace's own command has ended, and left a result.
    pub result_ready: Ready,
    /// The workspace is running, and its mediator has just accepted a connection.
    pub mediation_ready: Ready,
}

/// One kind of readiness.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Ready {
    /// Whether it is ready.
    pub ready: bool,
    /// When this was checked, in RFC 3339 form.
    pub observed_at: String,
    /// Why or why not, for people.
    pub detail: String,
    /// The error that prevents readiness, if any.
    pub error: Option<String>,
}

impl Readiness {
    /// `stopped` is the ID of one of the workspace's host processes, if a signal has stopped it.
    fn of(event: &Event, has_result: bool, mediator: Option<&Listener>, stopped: Option<u32>) -> Self {
        let observed_at = timestamp(SystemTime::now());
        let ready = |ready, detail: &str| Ready {
            ready,
            observed_at: observed_at.clone(),
            detail: detail.into(),
            error: None,
        };

        let error = (event.state == State::Failed).then(|| event.detail.clone());
        let running = match stopped.filter(|_| event.state == State::Running) {
            Some(pid) => Ready {
                error: Some(format!(
                    "its process {pid} on the host is stopped; `kill -CONT {pid}` continues it"
                )),
                ..ready(false, "a signal has stopped it")
            },
            None => {
                Ready { error, ..ready(event.state == State::Running, &format!("it is {}", event.state)) }
            }
        };

        let mediation_ready = match mediator {
            Some(mediator) if running.ready => match mediator.answers() {
                Ok(()) => ready(true, "its mediator answers"),
                Err(error) => {
                    Ready { error: Some(error.to_string()), ..ready(false, "its mediator is unreachable") }
                }
            },
            Some(_) => running.clone(),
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
    /// The status of a temporary run after `stop_request` has ended it, when it has no folder left to read.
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
    /// was killed. With no command it is 0. A workspace that failed never gives 0.
    pub fn exit_code(&self) -> u8 {
        match (self.state, self.result.as_ref().map(|result| result.exit_code)) {
            (State::Failed, code) => code.flatten().unwrap_or(1).max(1),
            (_, code) => code.map_or(0, |code| code.unwrap_or(137)),
        }
    }
}

impl Workspace {
    /// The workspace's current status. A supervisor that has died is noticed here, and recorded as a failure.
    pub fn status(&self) -> Result<Status> {
        let folder = self.folder()?;
        let (record, pid) = folder.observe()?;
        let mut definition = folder.definition()?;
        definition.connectivity.forwards =
            folder.ports(&definition)?.iter().map(|port| port.forward).collect();
        let result = folder.result()?;
        let backend = record.event.identity.backend;
        let connectivity = &definition.connectivity;
        let event = folder.quarantine().visible_event(&record);

        // The IDs mean nothing here if the supervisor is in another PID namespace, which gives it the ID 0.
        let supervisor = pid.filter(|pid| *pid != 0);
        let mut processes = supervisor.iter().flat_map(|pid| [pid].into_iter().chain(&record.helpers));
        let stopped = processes.find(|pid| base::os::process::is_stopped(**pid)).copied();

        Ok(Status {
            ok: true,
            name: self.name.clone(),
            state: event.state,
            backend,
            isolation: backend.isolation(),
            confinement: pid.map_or(Vec::new(), |_| record.confinement.clone()),
            readiness: Readiness::of(&event, result.is_some(), connectivity.mediator.as_ref(), stopped),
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

    /// Blocks until the workspace is neither live nor suspended. Returns `None` if `timeout` passes first.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Status>> {
        let control = self.control_client("wait for")?;
        let started = Instant::now();
        loop {
            match control.folder.state()? {
                state @ State::Prepared => return Err(state.refuses("wait for", &self.name)),
                State::Suspended if timeout.is_some_and(|timeout| started.elapsed() >= timeout) => {
                    return Ok(None);
                }
                State::Suspended => std::thread::sleep(SUSPENDED_POLL_INTERVAL),
                state if state.is_live() => {}
                _ => return self.status().map(Some),
            }
            if !control
                .wait_for_end(None, timeout.map(|timeout| timeout.saturating_sub(started.elapsed())))?
            {
                return Ok(None);
            }
        }
    }

    /// How the workspace's own command ended at its last start. It is an error if there is no result yet.
    pub fn result(&self) -> Result<WorkloadResult> {
        let folder = self.folder()?;
        let name = &self.name;
        let state = folder.state()?;
        let (kind, remedy) = match (folder.result()?, folder.definition()?.workload) {
            (Some(result), _) => return Ok(result),
            (None, None) => (
                ErrorKind::NotFound,
                "Only a workspace created with --exec, --service or --image-command has one.".into(),
            ),
            (None, _) if state.is_live() || state == State::Suspended => {
                (ErrorKind::Conflict, format!("Wait for it with `microagent wait {name}`."))
            }
            (None, _) => (ErrorKind::NotFound, format!("Start it with `microagent start {name}`.")),
        };
        Err(Error::new(kind, format!("{name} has no result; it is {state}"), remedy))
    }
}
