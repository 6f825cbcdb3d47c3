//! Workspaces that exist only to be measured.

use std::ops::Deref;
use std::time::Duration;

use base::text::random_id;

use super::trials::check_success;
use crate::Result;
use crate::api::host::Host;
use crate::api::workspace::Workspace;
use crate::config::Exec;
use crate::spec::Spec;

/// Workspaces that a killed benchmark leaves behind have this label, and halt after [`TTL`].
const LABEL: &str = "microagent.perf";
const TTL: Duration = Duration::from_secs(3600);

/// A workspace that is deleted on drop.
pub struct Temporary(Workspace);

impl Temporary {
    pub fn create(host: &Host, spec: &Spec) -> Result<Self> {
        host.create(&spec.clone().name(new_name()).label(LABEL, "").ttl(TTL)).map(Self)
    }

    /// One that does not exist yet.
    pub fn named(host: &Host) -> Result<Self> {
        host.workspace(&new_name()).map(Self)
    }
}

impl Deref for Temporary {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = self.0.delete(true);
    }
}

fn new_name() -> String {
    format!("perf-{:.12}", random_id())
}

pub fn run_true(workspace: &Workspace) -> Result<()> {
    check_success(&workspace.spawn(&Exec::new(["true"]))?.wait()?)
}
