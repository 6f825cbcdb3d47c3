//! E2B's network settings, as egress rules. A setting that has no equal is refused.

use std::net::IpAddr;

use ipnet::IpNet;
use microagent::Egress;
use microagent::frontend::Object;
use serde::{Deserialize, Serialize};

use super::error::{ApiError, Result, refuse_unknown};

/// This is a stored format, and also what the SDKs send and are sent.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expose_localhost_ports: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(flatten, skip_serializing)]
    unknown: Object,
}

fn as_network(rule: &str) -> Option<IpNet> {
    let network = rule.trim().parse::<IpNet>().ok();
    network.or(rule.trim().parse::<IpAddr>().ok().map(IpNet::from)).map(|network| network.trunc())
}

impl Network {
    /// Whether the guest's ports can be reached with no token.
    pub fn is_public(&self) -> bool {
        self.allow_public_traffic != Some(false)
    }

    /// Refuses the settings that only a new sandbox takes.
    pub fn check_has_only_rules(&self) -> Result<()> {
        if self.allow_public_traffic.is_some() || self.mask_request_host.is_some() {
            return Err(ApiError::unsupported(
                "changing `allowPublicTraffic` or `maskRequestHost`",
                "Give them to a new sandbox.",
            ));
        }
        Ok(())
    }

    /// Whether it says anything about where the guest may connect.
    pub fn has_rules(&self) -> bool {
        self.allow_out.is_some() || self.deny_out.is_some() || self.allow_internet_access.is_some()
    }

    /// These settings, with the outgoing rules of `other` in place of their own.
    pub fn with_rules_of(self, other: &Self) -> Self {
        let Self { allow_out, deny_out, allow_internet_access, .. } = other.clone();
        Self { allow_out, deny_out, allow_internet_access, ..self }
    }

    /// For E2B an allow rule wins over a deny rule, and here it is the reverse. The two agree if everything else is
    /// denied, or if no destination could match both.
    pub fn egress(&self) -> Result<Egress> {
        refuse_unknown(&self.unknown)?;
        // Here an empty list asks for something: that no DNS server be reached.
        if self.unknown.get("dnsServers").is_some_and(|servers| servers.is_array()) {
            return Err(ApiError::unsupported("`dnsServers`", "Leave it out."));
        }
        if self.expose_localhost_ports == Some(false) {
            return Err(ApiError::unsupported(
                "`exposeLocalhostPorts: false`",
                "Give `allowPublicTraffic: false`.",
            ));
        }

        let denied = self.deny_out.iter().flatten().map(|rule| {
            as_network(rule).ok_or_else(|| {
                ApiError::invalid(format_args!("denyOut takes addresses and networks, not {rule:.200}"))
            })
        });
        let denied = denied.collect::<Result<Vec<_>>>()?;
        let is_everything = |network: &IpNet| network.prefix_len() == 0 && network.addr().is_ipv4();
        let denies_all = self.allow_internet_access == Some(false) || denied.iter().any(is_everything);

        let mut egress = Egress::default().lock_allowlist(denies_all);
        for rule in self.allow_out.iter().flatten() {
            let allowed = as_network(rule);
            let overlaps = |denied: &&IpNet| {
                allowed.is_none_or(|allowed| allowed.contains(*denied) || denied.contains(&allowed))
            };
            if let Some(denied) = denied.iter().find(overlaps).filter(|_| !denies_all) {
                let what = format_args!("allowOut {rule:.200} as an exception to denyOut {denied}");
                return Err(ApiError::unsupported(what, "Deny 0.0.0.0/0, and allow what is needed."));
            }
            egress = egress.allow(allowed.map_or(rule.clone(), |network| network.to_string()));
        }
        Ok(denied
            .iter()
            .filter(|_| !denies_all)
            .fold(egress, |egress, network| egress.deny(network.to_string())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rules_keep_their_meaning_or_are_refused_by_name() {
        let (open, locked) = (Egress::default, || Egress::default().lock_allowlist(true));
        for (given, expected) in [
            (json!({ "rules": {} }), Ok(open())),
            (json!({ "allow_internet_access": false }), Ok(locked())),
            (
                json!({ "denyOut": ["0.0.0.0/0", "1.1.1.1"], "allowOut": ["*.a.test"] }),
                Ok(locked().allow("*.a.test")),
            ),
            (
                json!({ "denyOut": ["8.8.8.8/24"], "allowOut": ["1.1.1.1"] }),
                Ok(open().allow("1.1.1.1/32").deny("8.8.8.0/24")),
            ),
            (json!({ "denyOut": ["8.8.8.0/24"], "allowOut": ["8.8.8.8"] }), Err("as an exception")),
            (json!({ "denyOut": ["8.8.8.0/24"], "allowOut": ["a.test"] }), Err("as an exception")),
            (json!({ "denyOut": ["a.test"] }), Err("denyOut takes addresses")),
            (json!({ "rules": { "a.test": [] } }), Err("`rules`")),
            (json!({ "egressProxy": { "address": "a.test:1" } }), Err("`egressProxy`")),
            (json!({ "exposeLocalhostPorts": false }), Err("exposeLocalhostPorts")),
        ] {
            match (serde_json::from_value::<Network>(given.clone()).unwrap().egress(), expected) {
                (Ok(egress), Ok(expected)) => assert_eq!(egress, expected, "{given}"),
                (Err(error), Err(words)) => assert!(error.message.contains(words), "{error:?}"),
                (outcome, _) => panic!("{given} gave {outcome:?}"),
            }
        }
    }
}
