//! The secrets that callers may use.

use std::fmt;

use net::rules::Name;

use super::denied;
use crate::config::{Connectivity, SecretSource, parse_secret_source, parsed};
use crate::{Error, Result};

pub struct Grant {
    /// What a caller may give instead of its source.
    pub name: Option<String>,
    pub source: SecretSource,
    /// The only hosts that the secret may be sent to, if there are any.
    pub hosts: Vec<Name>,
    /// Whether callers may have its value. A grant has either this or `hosts`.
    can_deliver: bool,
    pub typed: String,
}

impl Grant {
    pub fn all(allowed: &[String], pins: &[String], deliveries: &[String]) -> Result<Vec<Self>> {
        let mut grants = allowed.iter().map(|text| Self::new(text.trim())).collect::<Result<Vec<_>>>()?;

        for pin in pins {
            let (name, hosts) = pin.split_once('=').unwrap_or((pin, ""));
            let Some(grant) = grants.iter_mut().find(|grant| grant.name.as_deref() == Some(name.trim()))
            else {
                let message = "a --secret-host does not start with the NAME of any --allow-secret";
                return Err(Error::invalid(message, "Correct it."));
            };
            for host in hosts.split(',') {
                grant.hosts.push(parsed("--secret-host", host.trim(), "Give an exact name, with no port.")?);
            }
        }

        for name in deliveries.iter().map(|name| name.trim()) {
            let is_named = |grant: &&mut Self| grant.name.as_ref().unwrap_or(&grant.typed) == name;
            let Some(grant) = grants.iter_mut().find(is_named) else {
                let message = "a --secret-deliver is not the NAME of any --allow-secret";
                return Err(Error::invalid(message, "Correct it."));
            };
            grant.can_deliver = true;
        }

        grants.iter().try_for_each(Self::check_has_one_use)?;
        Ok(grants)
    }

    fn check_has_one_use(&self) -> Result<()> {
        let fault = match (self.hosts.is_empty(), self.can_deliver) {
            (true, false) => "has neither --secret-host nor --secret-deliver",
            (false, true) => "has both --secret-host and --secret-deliver",
            _ => return Ok(()),
        };

        // `--allow-secret $KEY` puts the value where the name belongs, and names are seldom in lower case.
        let name = self.name.as_deref().filter(|name| !name.contains(char::is_lowercase));
        let subject = name.map_or("an --allow-secret".into(), |name| format!("--allow-secret {name}"));
        let name = name.unwrap_or("NAME");
        let remedy = format!(
            "Give --secret-host {name}=HOST to keep it from callers, or --secret-deliver {name} to let them read it."
        );
        Err(Error::invalid(format!("{subject} {fault}"), remedy))
    }

    fn new(text: &str) -> Result<Self> {
        let (name, typed) = match text.split_once('=').filter(|(name, _)| !name.contains(':')) {
            Some((name, typed)) => (Some(name.trim()), typed.into()),
            None if text.contains(':') => (None, text.into()),
            None => (Some(text), format!("env:{text}")),
        };
        let source =
            parse_secret_source(&typed, "".as_ref()).map_err(|error| error.about("an --allow-secret"))?;
        Ok(Self { name: name.map(Into::into), source, hosts: Vec::new(), can_deliver: false, typed })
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
        let name = &secret.name;
        let matching = grants.iter().filter(|grant| grant.source == secret.source);
        if matching.clone().next().is_none() {
            return Err(denied(format_args!("the source of the secret {name}"), "--allow-secret"));
        }

        // With a certificate authority of their own, a caller could pose as one of the secret's hosts.
        let is_pinned_by = |grant: &Grant| {
            secret.placeholder.is_some()
                && !secret.hosts.is_empty()
                && secret.hosts.iter().all(|host| grant.hosts.contains(host))
                && connectivity.authorities.is_empty()
                && connectivity.rules.authorities.is_empty()
        };
        if !matching.clone().any(|grant| grant.can_deliver || is_pinned_by(grant)) {
            let what =
                format!("the secret {name} to be delivered, sent to another host, or used with --ca-cert");
            return Err(denied(what, "another --secret-host, or --secret-deliver"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::StoredSecret;

    #[test]
    fn a_pinned_secret_is_refused_with_an_authority_from_either_source() {
        let grants = Grant::all(&["KEY".into()], &["KEY=a.example".into()], &[]).unwrap();
        let (source, hosts) = (grants[0].source.clone(), grants[0].hosts.clone());
        let secret =
            StoredSecret { name: "KEY".into(), source, hosts, placeholder: Some("placeholder".into()) };
        let plain = Connectivity { secrets: vec![secret], ..Connectivity::default() };
        check(&grants, &plain).unwrap();

        let (mut created_with, mut added) = (plain.clone(), plain);
        created_with.authorities = "PEM".into();
        added.rules.authorities = "PEM".into();
        for connectivity in [created_with, added] {
            assert!(check(&grants, &connectivity).unwrap_err().to_string().contains("--ca-cert"));
        }
    }
}
