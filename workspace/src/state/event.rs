//! What happened to a workspace, and at whose request.

use std::time::SystemTime;

use base::text::{printable, random_id, timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::transitions::State;
use crate::config::Identity;

/// A change of state, or something else worth recording.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Event {
    /// Who it was for.
    pub identity: Identity,
    /// The state after it.
    pub state: State,
    /// What happened, for people. It is safe to print.
    pub detail: String,
    /// When, in RFC 3339 form.
    pub observed_at: String,
    /// Its own ID.
    #[serde(rename = "eventID")]
    pub event_id: String,
}

impl Event {
    pub(crate) fn new(identity: &Identity, state: State, detail: &str) -> Self {
        let observed_at = timestamp(SystemTime::now());
        Self {
            identity: identity.clone(),
            state,
            detail: printable(detail),
            observed_at,
            event_id: random_id(),
        }
    }
}
