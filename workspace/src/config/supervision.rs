//! Restart policies and health checks, which `supervise` applies.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::json_forms::{TextOrList, TextOrParts, Time};
use super::macros::{from_string, from_text_or_parts};
use crate::{Error, Result};

/// When a workspace that has ended by itself is started again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Restart {
    /// It is left as it ended.
    #[default]
    Never,
    /// If it failed, or is unhealthy.
    OnFailure,
    /// However it ended.
    Always,
}

from_string!(Restart);

impl FromStr for Restart {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_lowercase().as_str() {
            "never" | "no" => Ok(Self::Never),
            "on-failure" => Ok(Self::OnFailure),
            "always" => Ok(Self::Always),
            _ => {
                Err(Error::invalid("the restart rules are never, on-failure and always", "Name one of them."))
            }
        }
    }
}

impl fmt::Display for Restart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A health check for a running workspace. By default it is made every 30 s, may take 5 s, and must
/// fail 3 times in a row to count.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Health {
    pub(crate) probe: Probe,
    pub(crate) interval: Duration,
    pub(crate) timeout: Duration,
    pub(crate) retries: u32,
    pub(crate) start_period: Duration,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    Line(String),
    Words(Vec<String>),
    HttpGet { port: u16, path: String },
}

impl Health {
    /// Passes if this command exits with 0.
    pub fn exec(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Probe::Words(argv.into_iter().map(Into::into).collect()))
    }

    /// Passes if the guest's own loopback answers with a status from 200 to 399.
    pub fn http_get(port: u16, path: impl Into<String>) -> Self {
        Self::new(Probe::HttpGet { port, path: path.into() })
    }

    pub(crate) fn new(probe: Probe) -> Self {
        Self {
            probe,
            interval: Duration::from_secs(30),
            timeout: Duration::from_secs(5),
            retries: 3,
            start_period: Duration::ZERO,
        }
    }

    /// Waits this long before each check.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// Fails a check that takes this long.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Counts the workspace as unhealthy after this many failures in a row.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// Ignores failures for this long after a start, until a check has passed.
    pub fn start_period(self, start_period: Duration) -> Self {
        Self { start_period, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let fault = match &self.probe {
            Probe::Words(words) if words.is_empty() => "health.exec is empty",
            Probe::HttpGet { port: 0, .. } => "health.port is 0",
            Probe::HttpGet { path, .. }
                if !path.starts_with('/') || !path.bytes().all(|byte| byte.is_ascii_graphic()) =>
            {
                "health.httpGet is not a path such as /healthz"
            }
            _ if self.interval.is_zero() || self.timeout.is_zero() || self.retries == 0 => {
                "health.intervalSeconds, timeoutSeconds and retries must be above 0"
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(fault, "Give one such as {httpGet: /healthz, port: 8080, intervalSeconds: 10}."))
    }
}

/// A health check as a flag, a field or a key gives it.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "TextOrParts<HealthParts>")]
#[schemars(with = "TextOrParts<HealthParts>")]
pub struct HealthOption(pub Health);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct HealthParts {
    exec: Option<TextOrList>,
    http_get: Option<String>,
    port: Option<u16>,
    interval_seconds: Option<Time>,
    timeout_seconds: Option<Time>,
    retries: Option<u32>,
    start_period_seconds: Option<Time>,
}

from_text_or_parts!(HealthOption);

impl From<Health> for HealthOption {
    fn from(health: Health) -> Self {
        Self(health)
    }
}

impl TryFrom<TextOrParts<HealthParts>> for HealthOption {
    type Error = Error;

    fn try_from(given: TextOrParts<HealthParts>) -> Result<Self> {
        let parts = match given.parsed()? {
            TextOrParts::Text(line) => return Ok(Self(Health::new(Probe::Line(line)))),
            TextOrParts::Parts(parts) => parts,
        };
        let remedy = "Give one such as {exec: test -e /ready} or {httpGet: /healthz, port: 8080}.";
        let probe = match (parts.exec, parts.http_get, parts.port) {
            (Some(TextOrList::Text(line)), None, _) => Probe::Line(line),
            (Some(TextOrList::List(words)), None, _) => Probe::Words(words),
            (None, Some(path), Some(port)) => Probe::HttpGet { port, path },
            (None, Some(_), None) => {
                return Err(Error::invalid("it has no `port` for its `httpGet`", remedy));
            }
            _ => return Err(Error::invalid("it needs either `exec` or `httpGet`", remedy)),
        };

        let defaults = Health::new(probe);
        Ok(Self(Health {
            interval: parts.interval_seconds.map_or(defaults.interval, |time| time.0),
            timeout: parts.timeout_seconds.map_or(defaults.timeout, |time| time.0),
            retries: parts.retries.unwrap_or(defaults.retries),
            start_period: parts.start_period_seconds.map_or(defaults.start_period, |time| time.0),
            probe: defaults.probe,
        }))
    }
}
