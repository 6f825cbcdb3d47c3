//! The identity of a request's caller. It is recorded as given, and is not used for authorization.

use base::text::random_id;
use clap::Args;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::backend::Backend;
use super::macros::setters;
use super::overlay;
use crate::{Error, Result};

const MAX_LEN: usize = 1024;

/// Who is asking, and why. It goes on each [`Event`](crate::Event) that the request causes. A role,
/// purpose or correlation ID that is not given is the one that the workspace was created with.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Caller {
    /// Your ID for this request, to record in its events
    #[arg(long, alias = "request-id", help_heading = "Identity")]
    pub(crate) id: Option<String>,

    /// Your role
    #[arg(long, help_heading = "Identity")]
    pub(crate) role: Option<String>,

    /// What the request is for
    #[arg(long, value_name = "TEXT", help_heading = "Identity")]
    pub(crate) purpose: Option<String>,

    /// An ID that links this request to related ones; it appears in errors too
    #[arg(long, value_name = "ID", help_heading = "Identity")]
    pub(crate) correlation_id: Option<String>,

    /// A reason to record in this request's events
    #[arg(long, value_name = "TEXT", help_heading = "Identity")]
    pub(crate) reason: Option<String>,
}

overlay!(Caller { id, role, purpose, correlation_id, reason });

/// Who requested an [`Event`](crate::Event). It holds what the [`Caller`](crate::Caller) gave, unverified.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Identity {
    /// The caller's ID for the request, or else one made up for it.
    #[serde(rename = "requestID")]
    pub request_id: String,
    /// The workspace's name.
    #[serde(rename = "runtimeID")]
    pub runtime_id: String,
    /// The caller's role, or else `workload`.
    pub role: String,
    /// The back end that ran the workspace, or would have.
    pub backend: Backend,
    /// What the request was for.
    pub purpose: Option<String>,
    /// An ID that links the request to related ones.
    #[serde(rename = "correlationID")]
    pub correlation_id: Option<String>,
}

impl Caller {
    setters! {
        /// The caller's ID for the request.
        id => id: impl Into<String>;
        /// The caller's role.
        role => role: impl Into<String>;
        /// What the request is for.
        purpose => purpose: impl Into<String>;
        /// An ID that links the request to related ones.
        correlation_id => correlation_id: impl Into<String>;
        /// A reason to add to the details of the request's events.
        reason => reason: impl Into<String>;
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { id, role, purpose, correlation_id, reason } = self;
        let fields = [
            ("id", id),
            ("role", role),
            ("purpose", purpose),
            ("correlation-id", correlation_id),
            ("reason", reason),
        ];
        for (flag, text) in fields {
            if text.as_ref().is_some_and(|text| text.len() > MAX_LEN) {
                return Err(Error::invalid(format!("--{flag} is over {MAX_LEN} bytes"), "Shorten it."));
            }
        }
        Ok(())
    }

    /// The identity of one request, about the workspace `name` that `creator` made.
    pub(crate) fn identify(&self, name: &str, creator: &Self, backend: Backend) -> Result<Identity> {
        self.check()?;
        Ok(Identity {
            request_id: self.id.clone().unwrap_or_else(random_id),
            runtime_id: name.into(),
            role: self.role.as_deref().or(creator.role.as_deref()).unwrap_or("workload").into(),
            backend,
            purpose: self.purpose.clone().or(creator.purpose.clone()),
            correlation_id: self.correlation_id.clone().or(creator.correlation_id.clone()),
        })
    }

    /// Fills in a missing role, purpose or correlation ID from `parent`.
    pub(crate) fn inheriting_from(self, parent: &Self) -> Self {
        let Self { role, purpose, correlation_id, .. } = parent.clone();
        Self {
            role: self.role.or(role),
            purpose: self.purpose.or(purpose),
            correlation_id: self.correlation_id.or(correlation_id),
            ..self
        }
    }

    /// What happened, and the reason if one was given.
    pub(crate) fn detail(&self, what: &str) -> String {
        self.reason.as_ref().map_or(what.into(), |reason| format!("{what}: {reason}"))
    }
}
