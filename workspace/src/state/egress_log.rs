//! The log of what a workspace's egress rules have decided.

use std::fmt;
use std::time::SystemTime;

use base::text::timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::log::{Bookmark, LogReader, json_lines};
use super::workspace_dir::WorkspaceDir;
use crate::Result;

/// The most denials that a run reports.
const MAX_REPORTED: usize = 10;

/// What was decided about a lookup, a connection or a flow of datagrams.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Decision {
    /// When, in RFC 3339 form.
    pub at: String,
    /// Whether it was allowed or denied.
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

/// The outcome of a [`Decision`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
        let at = timestamp(SystemTime::now());
        let rule = base::text::printable(&rule).replace('\n', " ");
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
        if let Some(remedy) = &self.remediation {
            write!(f, ". {remedy}")?;
        }
        Ok(())
    }
}

/// The first [`MAX_REPORTED`] distinct denials in `log`.
pub fn first_denials(log: LogReader) -> Vec<Decision> {
    let mut seen = std::collections::HashSet::new();
    let is_new = |one: &Decision| one.action == Action::Deny && seen.insert(one.to_string());
    json_lines(log).map_while(Result::ok).filter(is_new).take(MAX_REPORTED).collect()
}

impl WorkspaceDir {
    pub fn denials(&self) -> Vec<Decision> {
        first_denials(self.decisions().reader(|| false))
    }
}

/// Collects the egress denials that are logged after its bookmark.
pub struct DenialWatch(pub Bookmark);

impl DenialWatch {
    pub fn finish(self) -> Vec<Decision> {
        first_denials(self.0.reader())
    }
}
