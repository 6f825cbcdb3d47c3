//! Egress rules, as a caller gives them.

use std::path::PathBuf;

use net::rules::{Rule, Rules};

use super::network::{MAX_AUTHORITIES_KIB, authorities, parsed};
use crate::{Error, Result};

const MAX_RULES: usize = 1000;

/// Where a guest may connect. By default that is the public internet, and nothing else.
///
/// A rule is `HOST`, `.SUFFIX` or `CIDR`, with an optional `:PORT`.
#[derive(Debug, Clone, Default, PartialEq)]
#[cfg_attr(feature = "clap", derive(clap::Args), command(about = None, long_about = None))]
pub struct Egress {
    /// Also allow HOST, .SUFFIX or CIDR, with an optional :PORT
    #[cfg_attr(feature = "clap", arg(long = "egress-allow", value_name = "RULE", value_delimiter = ','))]
    allow: Vec<String>,

    /// Deny the same, whatever allows it
    #[cfg_attr(feature = "clap", arg(long = "egress-deny", value_name = "RULE", value_delimiter = ','))]
    deny: Vec<String>,

    /// Deny whatever is not allowed, public addresses too
    #[cfg_attr(feature = "clap", arg(long = "egress-lock-allowlist"))]
    locked: bool,

    /// Allow this, and lock the allow list
    #[cfg_attr(feature = "clap", arg(long = "egress-only", value_name = "RULE", value_delimiter = ','))]
    only: Vec<String>,
}

impl Egress {
    /// Also allows this. An address or an exact name can be a private one.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.allow.push(rule.into());
        self
    }

    /// Denies this, whatever allows it.
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.deny.push(rule.into());
        self
    }

    /// Denies whatever is not allowed, public addresses too.
    pub fn lock_allowlist(self, locked: bool) -> Self {
        Self { locked, ..self }
    }

    /// These rules and those.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            allow: [self.allow, other.allow].concat(),
            deny: [self.deny, other.deny].concat(),
            locked: self.locked || other.locked,
            only: [self.only, other.only].concat(),
        }
    }

    /// `rules` with these, and with the certificate authorities in these PEM files. A lock stays.
    pub(crate) fn added_to(&self, mut rules: Rules, ca_certs: &[PathBuf]) -> Result<Rules> {
        let more = self.checked()?;
        for (all, more) in [(&mut rules.allow, more.allow), (&mut rules.deny, more.deny)] {
            for rule in more {
                if !all.contains(&rule) {
                    all.push(rule);
                }
            }
        }
        rules.locked |= more.locked;
        check_rule_count(rules.allow.len() + rules.deny.len())?;

        for path in ca_certs {
            let certificates = authorities(path)?;
            if !rules.authorities.contains(&certificates) {
                rules.authorities += &certificates;
            }
        }
        if rules.authorities.len() as u64 > MAX_AUTHORITIES_KIB << 10 {
            return Err(Error::invalid(
                format!("the limit is {MAX_AUTHORITIES_KIB} KiB of --ca-cert"),
                "Give fewer.",
            ));
        }
        Ok(rules)
    }

    pub(crate) fn checked(&self) -> Result<Rules> {
        check_rule_count(self.allow.len() + self.deny.len() + self.only.len())?;
        let all = |flag, texts: &[String]| {
            texts.iter().map(|text| egress_rule(flag, text)).collect::<Result<Vec<_>>>()
        };
        Ok(Rules {
            allow: [all("--egress-allow", &self.allow)?, all("--egress-only", &self.only)?].concat(),
            deny: all("--egress-deny", &self.deny)?,
            locked: self.locked || !self.only.is_empty(),
            ..Rules::default()
        })
    }
}

fn check_rule_count(count: usize) -> Result<()> {
    match count > MAX_RULES {
        true => Err(Error::invalid(
            format!("there are over {MAX_RULES} egress rules"),
            "Use suffixes and networks.",
        )),
        false => Ok(()),
    }
}

pub fn egress_rule(field: &str, text: &str) -> Result<Rule> {
    parsed(
        field,
        text,
        "Give a rule such as api.example.com, .example.com, 10.0.0.0/8 or db.example.com:5432.",
    )
}
