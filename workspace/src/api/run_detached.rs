//! A run that is left to itself, as `docker run -d` leaves one.

use super::host::Host;
use super::workspace::Workspace;
use crate::config::{Exec, Overlay};
use crate::spec::{Plan, PlanKind, Spec, Start};
use crate::state::WorkloadStreams;
use crate::{Error, Result};

impl Host {
    /// Creates and starts a workspace whose own command is `exec`, or else the image's, and returns at once. Its
    /// output goes to the workspace's [log](Workspace::logs), and a timeout is the workspace's time to live. The
    /// workspace stays after its end, unless the spec says not to [keep](Spec::keep) it.
    pub fn run_detached(&self, spec: &Spec, exec: &Exec) -> Result<Workspace> {
        if spec.sync || spec.artifacts_dir.is_some() {
            let message =
                "--sync and --artifacts-dir act when a run ends, and nothing waits for one that is detached";
            return Err(Error::invalid(
                message,
                "Use `microagent sync` or `microagent artifacts get` afterwards.",
            ));
        }
        if spec.from_snapshot.is_some() && !exec.argv.is_empty() {
            let message =
                "a detached run from a snapshot goes on with that workspace's command, and takes no other";
            return Err(Error::invalid(
                message,
                "Leave the command out, and give it to `microagent exec -d`.",
            ));
        }

        let mut spec = spec.clone();
        spec.ttl = exec.timeout.or(spec.ttl);
        spec.user = exec.user.clone().or(spec.user);
        spec.workdir = exec.cwd.clone().or(spec.workdir);
        spec.environment = exec.environment.clone().over(spec.environment);
        let mut plan = Plan::new(self.context.plan_context(), &spec, &exec.argv, PlanKind::Workspace)?;
        let streams = WorkloadStreams { stdin: exec.stdin, terminal: exec.terminal.is_some() };
        plan.detached = Some((exec.argv.clone(), streams));
        self.context.build_for(&mut plan, None)?;
        self.context.create(&plan)?;

        let workspace = self.workspace(&plan.name)?.caller(spec.caller);
        workspace.launch(&Start::default()).inspect_err(|_| _ = workspace.remove(false, true))?;
        Ok(workspace)
    }
}
