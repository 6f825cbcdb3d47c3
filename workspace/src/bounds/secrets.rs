//! The secrets that callers may use.

use std::fmt;

use net::rules::Name;

use super::denied;
use crate::spec::{parsed, source};
use crate::state::{Connectivity, Source};
use crate::{Error, Result};

pub struct Grant {
    /// What a caller may give instead of its source.
    pub name: Option<String>,
    pub source: Source,
    /// If there are any, it may go nowhere else.
    pub hosts: Vec<Name>,
    pub typed: String,
}

impl Grant {
    pub fn all(allowed: &[String], pins: &[String]) -> Result<Vec<Self>> {
        let mut grants = allowed.iter().map(|text| Self::new(text.trim())).collect::<Result<Vec<_>>>()?;
        for pin in pins {
            let (name, hosts) = pin.split_once('=').unwrap_or((pin, ""));
            let grant = grants
                .iter_mut()
                .find(|grant| grant.name.as_deref() == Some(name.trim()))
                .ok_or_else(|| {
                    Error::invalid(
                        "a --secret-host does not start with the NAME of any --allow-secret",
                        "Correct it.",
                    )
                })?;
            for host in hosts.split(',') {
                grant.hosts.push(parsed("--secret-host", host.trim(), "Give an exact name, with no port.")?);
            }
        }
        Ok(grants)
    }

    fn new(text: &str) -> Result<Self> {
        let (name, typed) = match text.split_once('=').filter(|(name, _)| !name.contains(':')) {
            Some((name, typed)) => (Some(name.trim()), typed.into()),
            None if text.contains(':') => (None, text.into()),
            None => (Some(text), format!("env:{text}")),
        };
        let source = source(&typed, "".as_ref()).map_err(|error| error.about("an --allow-secret"))?;
        Ok(Self { name: name.map(Into::into), source, hosts: Vec::new(), typed })
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name.as_ref().unwrap_or(&self.typed))?;
        let hosts: Vec<_> = self.hosts.iter().map(Name::as_str).collect();
        if hosts.is_empty() { Ok(()) } else { write!(f, " (for {})", hosts.join(" and ")) }
    }
}

pub fn check(grants: &[Grant], connectivity: &Connectivity) -> Result<()> {
    for secret in &connectivity.secrets {
        let (name, matching) = (&secret.name, grants.iter().filter(|grant| grant.source == secret.source));
        if matching.clone().next().is_none() {
            return Err(denied(format_args!("the source of the secret {name}"), "--allow-secret"));
        }
        // With an authority of their own, a caller could pose as one of its hosts.
        let is_kept_to = |grant: &Grant| {
            !secret.hosts.is_empty()
                && secret.hosts.iter().all(|host| grant.hosts.contains(host))
                && connectivity.authorities.is_empty()
        };
        if !matching.clone().any(|grant| grant.hosts.is_empty() || is_kept_to(grant)) {
            let what =
                format!("the secret {name} to be delivered, sent to another host, or used with --ca-cert");
            return Err(denied(what, "another --secret-host"));
        }
    }
    Ok(())
}
