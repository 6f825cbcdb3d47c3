//! What a workspace's egress rules have decided, and changing them.

use std::fmt;
use std::fs::File;
use std::path::PathBuf;
use std::time::SystemTime;

use base::text::timestamp;
use net::rules::Rules;
use serde::{Deserialize, Serialize};

use super::history::json_lines;
use crate::error::Cannot;
use crate::state::{Folder, LogReader};
use crate::{Egress, Error, ErrorKind, Event, NetworkMode, Result, Status, Workspace};

const RULES_LOCK: &str = "egress.lock";

/// The most denials that a run reports.
const MAX_REPORTED: usize = 10;

/// What was decided about a lookup, a connection or a flow of datagrams.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Decision {
    /// When, in RFC 3339 form.
    pub at: String,
    /// Which way.
    pub action: Action,
    /// `dns`, `tcp` or `udp`.
    pub protocol: String,
    /// The destination's name if it has one, and otherwise its address.
    pub host: String,
    /// Its address, if that is known.
    pub address: Option<std::net::IpAddr>,
    /// Its port, which is 53 for a lookup.
    pub port: u16,
    /// The rule or the reason, for people.
    pub rule: String,
    /// What would allow it, if it was denied.
    pub remediation: Option<String>,
}

/// Which way a [`Decision`] went.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// It was let through.
    Allow,
    /// It was refused, or cut.
    Deny,
}

impl Decision {
    pub(crate) fn of(decision: &net::relay::Decision) -> Self {
        let net::relay::Decision { protocol, host, address, port, outcome } = decision.clone();
        let (action, rule, remediation) = match outcome {
            Ok(rule) => (Action::Allow, rule, None),
            Err(denial) => (Action::Deny, denial.rule, Some(denial.remedy)),
        };
        let (at, rule) = (timestamp(SystemTime::now()), base::text::printable(&rule).replace('\n', " "));
        Self { at, action, protocol: protocol.into(), host, address, port, rule, remediation }
    }
}

/// One line, which is safe to print.
impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { protocol, host, port, rule, .. } = self;
        f.write_str(if self.action == Action::Allow { "allowed " } else { "denied " })?;
        match protocol.as_str() {
            "dns" => write!(f, "a lookup of {host}: {rule}"),
            _ => write!(f, "{protocol} to {host} port {port}: {rule}"),
        }?;
        self.remediation.iter().try_for_each(|remedy| write!(f, ". {remedy}"))
    }
}

/// The first few denials in `log` that differ.
pub(crate) fn first_denials(log: LogReader) -> Vec<Decision> {
    let mut seen = std::collections::HashSet::new();
    let is_new = |one: &Decision| one.action == Action::Deny && seen.insert(one.to_string());
    json_lines(log).map_while(Result::ok).filter(is_new).take(MAX_REPORTED).collect()
}

impl Folder {
    pub fn denials(&self) -> Vec<Decision> {
        first_denials(self.decisions().reader(|| false))
    }
}

impl Workspace {
    /// What its egress rules have decided, oldest first. The newest 4 to 8 MiB are kept. With `follow`,
    /// the iterator waits for more until the workspace has ended.
    pub fn decisions(&self, follow: bool) -> Result<impl Iterator<Item = Result<Decision>> + Send + use<>> {
        self.read_log(Folder::decisions, follow).map(json_lines)
    }

    /// Replaces all its egress rules, for good. If it is live, connections that the new ones forbid have
    /// been cut when this returns.
    pub fn set_egress(&self, egress: &Egress) -> Result<Status> {
        self.host.check_trusted("replacing egress rules")?;
        let rules = egress.checked()?;
        self.change_rules("replaced", |old| Ok(Rules { authorities: old.authorities, ..rules }))
    }

    /// Adds to its egress rules, and trusts the certificate authorities in these PEM files too, for good. Its
    /// supervisor trusts them at once, and its guest from its next start.
    pub fn add_egress(&self, egress: &Egress, ca_certs: &[PathBuf]) -> Result<Status> {
        self.host.check_trusted("adding egress rules")?;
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
