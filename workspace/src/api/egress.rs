//! What a workspace's egress rules have decided, and changing them.

use std::fs::File;
use std::path::PathBuf;

use net::rules::Rules;

use super::status::Status;
use super::workspace::Workspace;
use crate::config::{Egress, NetworkMode};
use crate::error::Cannot;
use crate::state::{Decision, Event, WorkspaceDir, json_lines};
use crate::{Error, ErrorKind, Result};

const RULES_LOCK: &str = "egress.lock";

impl Workspace {
    /// The decisions of the egress rules, oldest first. The newest 4 to 8 MiB are kept. With `follow`,
    /// the iterator waits for more until the workspace has ended.
    pub fn decisions(&self, follow: bool) -> Result<impl Iterator<Item = Result<Decision>> + Send + use<>> {
        self.read_log(WorkspaceDir::decisions, follow).map(json_lines)
    }

    /// Permanently replaces all the workspace's egress rules. If it is live, connections that the new rules
    /// forbid have been closed when this returns.
    pub fn set_egress(&self, egress: &Egress) -> Result<Status> {
        self.context.policy.check_trusted("replacing egress rules")?;
        self.set_egress_within_limits(egress)
    }

    /// As [`set_egress`](Self::set_egress), for a server whose callers own their workspaces' rules. The operator's
    /// limits still hold.
    #[doc(hidden)]
    pub fn set_egress_within_limits(&self, egress: &Egress) -> Result<Status> {
        let mut rules = egress.checked()?;
        if let Some(limits) = self.context.policy.limits() {
            limits.network.check_rules(&rules)?;
            limits.network.cap(&mut rules);
        }
        self.change_rules("replaced", |old| Ok(Rules { authorities: old.authorities, ..rules }))
    }

    /// Permanently adds egress rules, and trusts the certificate authorities in these PEM files too. The
    /// supervisor trusts them at once, and the guest from its next start.
    pub fn add_egress(&self, egress: &Egress, ca_certs: &[PathBuf]) -> Result<Status> {
        self.context.policy.check_trusted("adding egress rules")?;
        self.change_rules("added to", |old| egress.added_to(old, ca_certs))
    }

    fn change_rules(&self, how: &str, change: impl FnOnce(Rules) -> Result<Rules>) -> Result<Status> {
        let control = self.control_client("set the rules of")?;
        let definition = control.folder.definition()?;
        let (record, _) = control.folder.observe()?;
        if definition.connectivity.mode == NetworkMode::Isolated {
            let message = format!("{} is isolated, and has no network to set rules for", self.name);
            return Err(Error::new(ErrorKind::Conflict, message, "Create a workspace with --network user."));
        }
        let identity = self.identify(&definition, record.event.identity.backend)?;

        // Without this lock, an addition could bring back the rules that another caller has just replaced.
        let lock_file =
            File::create(control.folder.path().join(RULES_LOCK)).cannot("lock the egress rules")?;
        lock_file.lock().cannot("lock the egress rules")?;
        let rules = change(control.folder.rules(&definition.connectivity.rules)?)?;
        control.folder.write_rules(&rules)?;
        drop(lock_file);

        control.reload_rules()?;
        let lock = if rules.locked { "locked" } else { "not locked" };
        let what = format!(
            "its egress rules were {how}: {} allow, {} deny, {lock}",
            rules.allow.len(),
            rules.deny.len()
        );
        let status = self.status()?;
        control.folder.log_event(&Event::new(&identity, status.state, &self.caller.detail(&what)))?;
        Ok(status)
    }
}
