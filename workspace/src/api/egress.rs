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
    /// What its egress rules have decided, oldest first. The newest 4 to 8 MiB are kept. With `follow`,
    /// the iterator waits for more until the workspace has ended.
    pub fn decisions(&self, follow: bool) -> Result<impl Iterator<Item = Result<Decision>> + Send + use<>> {
        self.read_log(WorkspaceDir::decisions, follow).map(json_lines)
    }

    /// Replaces all its egress rules, for good. If it is live, connections that the new ones forbid have
    /// been cut when this returns.
    pub fn set_egress(&self, egress: &Egress) -> Result<Status> {
        self.context.policy.check_trusted("replacing egress rules")?;
        let rules = egress.checked()?;
        self.change_rules("replaced", |old| Ok(Rules { authorities: old.authorities, ..rules }))
    }

    /// Adds to its egress rules, and trusts the certificate authorities in these PEM files too, for good. Its
    /// supervisor trusts them at once, and its guest from its next start.
    pub fn add_egress(&self, egress: &Egress, ca_certs: &[PathBuf]) -> Result<Status> {
        self.context.policy.check_trusted("adding egress rules")?;
        self.change_rules("added to", |old| egress.added_to(old, ca_certs))
    }

    fn change_rules(&self, how: &str, change: impl FnOnce(Rules) -> Result<Rules>) -> Result<Status> {
        let remote = self.remote("set the rules of")?;
        let (definition, (record, _)) = (remote.folder.definition()?, remote.folder.observe()?);
        if definition.connectivity.mode == NetworkMode::Isolated {
            let message = format!("{} is isolated, and has no network to set rules for", self.name);
            return Err(Error::new(ErrorKind::Conflict, message, "Create a workspace with --network user."));
        }
        let identity = self.identify(&definition, record.event.identity.backend)?;

        // Without this, an addition could bring back the rules that another caller has just replaced.
        let changing = File::create(remote.folder.path().join(RULES_LOCK));
        let changing =
            changing.and_then(|file| file.lock().map(|()| file)).cannot("lock the egress rules")?;
        let rules = change(remote.folder.rules(&definition.connectivity.rules)?)?;
        remote.folder.write_rules(&rules)?;
        drop(changing);

        remote.reload_rules()?;
        let lock = if rules.locked { "locked" } else { "not locked" };
        let what = format!(
            "its egress rules were {how}: {} allow, {} deny, {lock}",
            rules.allow.len(),
            rules.deny.len()
        );
        let status = self.status()?;
        remote
            .folder
            .log_event(&Event::new(&identity, status.state, &self.caller.detail(&what)))
            .map(|()| status)
    }
}
