//! Egress rules, as a caller gives them.

use std::path::PathBuf;

use clap::Args;
use net::rules::{Rule, Rules};
use schemars::JsonSchema;
use serde::Deserialize;

use super::json_forms::split_commas;
use super::network_options::{MAX_AUTHORITIES_KIB, authorities, parsed};
use super::overlay;
use crate::{Error, Result};

const MAX_RULES: usize = 1000;

/// Where a guest may connect. By default that is the public internet, and nothing else.
///
/// A rule is `HOST`, `.SUFFIX` or `CIDR`, with an optional `:PORT`.
#[derive(Debug, Clone, Default, PartialEq, Args, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default)]
pub struct Egress {
    /// Also allow HOST, .SUFFIX or CIDR, with an optional :PORT
    #[arg(long = "egress-allow", value_name = "RULE")]
    #[serde(rename = "egress_allow")]
    pub(crate) allow: Vec<String>,

    /// Deny HOST, .SUFFIX or CIDR, even if another rule allows it
    #[arg(long = "egress-deny", value_name = "RULE")]
    #[serde(rename = "egress_deny")]
    pub(crate) deny: Vec<String>,

    /// Deny every destination that no rule allows, including public addresses
    #[arg(long = "egress-lock-allowlist")]
    #[serde(rename = "egress_lock_allowlist")]
    pub(crate) locked: bool,

    /// Allow HOST, .SUFFIX or CIDR, and deny every destination that no rule allows
    #[arg(long = "egress-only", value_name = "RULE")]
    #[serde(rename = "egress_only")]
    pub(crate) only: Vec<String>,
}

overlay!(Egress { allow, deny, locked, only });

impl Egress {
    /// Adds an allow rule. An address or an exact name can be a private one.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.allow.push(rule.into());
        self
    }

    /// Adds a deny rule, which overrides any allow rule.
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.deny.push(rule.into());
        self
    }

    /// Denies every destination that no rule allows, including public addresses.
    pub fn lock_allowlist(self, locked: bool) -> Self {
        Self { locked, ..self }
    }

    /// Adds these rules and the CA certificates in `ca_certs` to `rules`. A locked allowlist stays locked.
    pub(crate) fn added_to(&self, mut rules: Rules, ca_certs: &[PathBuf]) -> Result<Rules> {
        let more = self.checked()?;
        // Whoever may add a rule is trusted, so a ceiling must not overrule it.
        let ceiling = rules.ceiling.as_mut().map(|ceiling| (&mut ceiling.allow, more.allow.clone()));
        for (all, more) in
            [(&mut rules.allow, more.allow), (&mut rules.deny, more.deny)].into_iter().chain(ceiling)
        {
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
        let lists = [&self.allow, &self.deny, &self.only];
        check_rule_count(lists.into_iter().flat_map(|texts| split_commas(texts)).count())?;

        let parse = |flag, texts: &[String]| {
            split_commas(texts).map(|text| egress_rule(flag, text)).collect::<Result<Vec<_>>>()
        };
        Ok(Rules {
            allow: [parse("--egress-allow", &self.allow)?, parse("--egress-only", &self.only)?].concat(),
            deny: parse("--egress-deny", &self.deny)?,
            locked: self.locked || !self.only.is_empty(),
            ..Rules::default()
        })
    }
}

fn check_rule_count(count: usize) -> Result<()> {
    if count > MAX_RULES {
        return Err(Error::invalid(
            format!("there are over {MAX_RULES} egress rules"),
            "Use suffixes and networks.",
        ));
    }
    Ok(())
}

pub fn egress_rule(field: &str, text: &str) -> Result<Rule> {
    parsed(
        field,
        text,
        "Give a rule such as api.example.com, .example.com, 10.0.0.0/8 or db.example.com:5432.",
    )
}
