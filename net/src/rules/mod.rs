//! Where a guest may connect. Everything here is a pure function, and opens no socket.
//!
//! Public addresses are allowed, unless the rules are locked. [`Reserved`] ones are denied. Allow
//! rules only widen that, and deny rules win.

mod ceiling;
mod name;
mod reserved;
mod rule;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub use self::name::Name;
use self::reserved::FAKE_IP_RANGE;
pub use self::reserved::Reserved;
use self::rule::Hosts;
pub use self::rule::{Rule, parse_port, split_port};

/// One server on these ports may serve thousands of names, so its address does not identify the site.
pub(crate) const WEB_PORTS: [u16; 2] = [80, 443];

const LOCKED: &str = "the allow list is locked";

/// A workspace's egress rules. This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    /// What is allowed besides the public internet.
    pub allow: Vec<Rule>,
    /// What is denied, whatever else allows it.
    pub deny: Vec<Rule>,
    /// Whether even public addresses need an allow rule.
    pub locked: bool,
    /// The operator's rules, which limit these. If there are any, a reserved address must be allowed by both.
    pub ceiling: Option<Box<Rules>>,
    /// Certificate authorities that were added after the workspace was created, as PEM.
    #[serde(default)]
    pub authorities: String,
}

/// Where a connection or a datagram is going.
#[derive(Debug, Clone)]
pub struct Destination {
    /// Absent if only the host's proxy can resolve its name.
    pub address: Option<IpAddr>,
    /// Its port.
    pub port: u16,
    /// The range that its address is in.
    pub reserved: Option<Reserved>,
    /// The names for which our resolver gave that address, the latest first.
    pub names: Vec<Name>,
    /// Whether the proxy would resolve its address, and is not trusted to reach only public addresses.
    pub is_unchecked: bool,
}

impl Destination {
    fn is_public(&self) -> bool {
        self.reserved.is_none() && !self.is_unchecked
    }
}

/// Which server a connection says that it wants.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Claim {
    /// It has sent nothing yet.
    Pending,
    /// It is not TLS or HTTP, or it names no server.
    Nameless,
    /// Its TLS server name, or its HTTP Host.
    Name(Name),
}

/// The result of checking a destination against the rules.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    /// The connection is allowed.
    Allow {
        /// The rule that allows it.
        rule: String,
        /// Whether that is only because of the name that it claims.
        by_name: bool,
    },
    /// It depends on the claim, which is still [pending](Claim::Pending).
    Wait {
        /// Whether nameless connections are allowed, so that the server may be the first to speak.
        if_silent: bool,
    },
    /// The connection is denied.
    Deny(Denial),
}

/// Why something is refused.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Denial {
    /// The reason.
    pub rule: String,
    /// What would allow it.
    pub remedy: String,
}

impl Denial {
    fn by(rule: &Rule) -> Self {
        Self { rule: format!("--egress-deny {rule}"), remedy: format!("Remove --egress-deny {rule}.") }
    }

    /// For a name that only the host's proxy could resolve.
    fn unchecked(wanted: &str) -> Self {
        Self {
            rule: "the host cannot resolve it, so its address cannot be checked".into(),
            remedy: format!(
                "Add --egress-allow {wanted} to let the proxy resolve it. If the proxy keeps its clients off private \
                 networks, {}=1 does that for every name.",
                outbound::TRUST_PROXY
            ),
        }
    }

    fn needs_allow_rule(wanted: &str, rule: impl Into<String>) -> Self {
        Self { rule: rule.into(), remedy: format!("Add --egress-allow {wanted}.") }
    }
}

impl Rules {
    /// Whether a lookup of `name` may leave this host, and by which rule.
    pub fn judge_lookup(&self, name: &Name) -> Result<String, Denial> {
        if let Some(rule) = self.deny.iter().find(|rule| rule.port.is_none() && rule.covers_name(name)) {
            return Err(Denial::by(rule));
        }
        match self.allow.iter().find(|rule| rule.covers_name(name)) {
            Some(rule) => Ok(format!("--egress-allow {rule}")),
            None if self.locked => Err(Denial::needs_allow_rule(name.as_str(), LOCKED)),
            None => Ok("names are resolved by default".into()),
        }
    }

    /// Whether a connection with this claim may go to `to`. A datagram is [`Claim::Nameless`].
    pub fn judge(&self, to: &Destination, claim: &Claim) -> Verdict {
        match self.ceiling.as_ref().filter(|_| !to.is_public()) {
            Some(ceiling) => self.judge_without_ceiling(to, claim).under(ceiling.judge(to, claim)),
            None => self.judge_without_ceiling(to, claim),
        }
    }

    fn judge_without_ceiling(&self, to: &Destination, claim: &Claim) -> Verdict {
        if let Some(rule) = self.matching_deny_rule(to, claim) {
            return Verdict::Deny(Denial::by(rule));
        }

        let is_web = WEB_PORTS.contains(&to.port);
        let allow = self.allow.iter().filter(|rule| rule.covers_port(to.port));
        let by_address =
            allow.clone().find(|rule| to.address.is_some_and(|address| opens(rule, address, to.reserved)));
        let by_default = (!self.locked && to.is_public()).then(|| "public addresses are allowed".into());
        if let Some(rule) = by_address.map(|rule| format!("--egress-allow {rule}")).or(by_default) {
            let could_be_denied =
                self.denies_names() && (is_web || self.matching_deny_rule(to, &Claim::Nameless).is_some());
            return match claim {
                Claim::Pending if could_be_denied => Verdict::Wait { if_silent: false },
                _ => Verdict::Allow { rule, by_name: false },
            };
        }

        let by_name =
            allow.filter(|rule| to.names.iter().any(|name| self.opens_name(rule, name, to.reserved)));
        // A rule with a port other than a web port allows any protocol there.
        let for_any_protocol = by_name.clone().find(|rule| rule.port.is_some() && !is_web);
        let allowing = match claim {
            Claim::Pending if by_name.clone().next().is_some() => {
                return Verdict::Wait { if_silent: for_any_protocol.is_some() };
            }
            Claim::Name(name) => {
                by_name.clone().find(|rule| to.names.contains(name) && rule.covers_name(name))
            }
            _ => for_any_protocol,
        };
        match allowing {
            Some(rule) => Verdict::Allow { rule: format!("--egress-allow {rule}"), by_name: true },
            None => Verdict::Deny(explain_denial(to, claim, by_name.clone().next().is_some(), self.locked)),
        }
    }

    /// Whether any deny rule names a host or a domain, and not only addresses.
    pub fn denies_names(&self) -> bool {
        self.deny.iter().any(|rule| !matches!(rule.hosts, Hosts::Addresses(_)))
    }

    /// Whether an allow rule has exactly this name, here and in the ceiling.
    pub fn name_exactly(&self, name: &Name) -> bool {
        self.allow.iter().any(|rule| matches!(&rule.hosts, Hosts::Exact(exact) if exact == name))
            && self.ceiling.iter().all(|ceiling| ceiling.name_exactly(name))
    }

    /// Whether a name that the host cannot resolve may be left to its proxy, on some port.
    pub fn judge_unresolved(&self, name: &Name) -> Result<(), Denial> {
        if let Some(ceiling) = &self.ceiling {
            ceiling.judge_unresolved(name).map_err(Denial::by_operator)?;
        }
        let is_named = self.allow.iter().any(|rule| rule.covers_name(name));
        if is_named { Ok(()) } else { Err(Denial::unchecked(name.as_str())) }
    }

    /// Whether some allow rule opens `address`, which `name` resolves to, on some port.
    pub fn opens_on_any_port(&self, name: &Name, address: IpAddr, reserved: Reserved) -> bool {
        self.allow
            .iter()
            .any(|rule| opens(rule, address, Some(reserved)) || self.opens_name(rule, name, Some(reserved)))
            && self.ceiling.iter().all(|ceiling| ceiling.opens_on_any_port(name, address, reserved))
    }

    /// Whether `rule` allows `name` at an address in the range `reserved`. A locked list also names public
    /// hosts, whose owners could point them at this host or its networks. So in a locked list, a public name
    /// opens a reserved address only if its rule gives a port.
    fn opens_name(&self, rule: &Rule, name: &Name, reserved: Option<Reserved>) -> bool {
        let opens_range = |range: Reserved| {
            let is_meant = !self.locked || rule.port.is_some() || name.is_local() || range.is_fake_ip();
            range.opens_by_name && matches!(rule.hosts, Hosts::Exact(_)) && is_meant
        };
        rule.covers_name(name) && reserved.is_none_or(opens_range)
    }

    fn matching_deny_rule(&self, to: &Destination, claim: &Claim) -> Option<&Rule> {
        let deny = || self.deny.iter().filter(|rule| rule.covers_port(to.port));
        let of = |name: &Name| deny().find(|rule| rule.covers_name(name));
        let by_address =
            deny().find(|rule| to.address.and_then(|address| rule.covers_address(address)).is_some());
        by_address.or_else(|| match claim {
            Claim::Pending => {
                to.names.first().and_then(of).filter(|_| to.names.iter().all(|name| of(name).is_some()))
            }
            Claim::Name(name) if to.names.contains(name) => of(name),
            Claim::Name(name) => of(name).or_else(|| to.names.iter().find_map(of)),
            Claim::Nameless => to.names.iter().find_map(of),
        })
    }
}

fn opens(rule: &Rule, address: IpAddr, reserved: Option<Reserved>) -> bool {
    rule.covers_address(address)
        .is_some_and(|prefix_len| reserved.is_none_or(|range| prefix_len >= range.prefix_len))
}

/// Why no rule allowed a connection. `has_name_rule` says that one would have, given another claim.
fn explain_denial(to: &Destination, claim: &Claim, has_name_rule: bool, is_locked: bool) -> Denial {
    let name = match claim {
        Claim::Name(name) => to.names.iter().find(|given| *given == name),
        Claim::Nameless if WEB_PORTS.contains(&to.port) => None,
        _ => to.names.first(),
    };
    let name = name.filter(|_| to.reserved.is_none_or(|range| range.opens_by_name));
    let wanted = match (name, to.address) {
        (None, Some(address)) => SocketAddr::new(address, to.port).to_string(),
        (name, _) => format!("{}:{}", name.or(to.names.first()).map_or("", Name::as_str), to.port),
    };

    let rule = match (claim, to.reserved) {
        (Claim::Name(name), _) if has_name_rule && !to.names.contains(name) => {
            format!("it asks for {name}, which did not resolve to this address")
        }
        (Claim::Nameless, _) if has_name_rule => {
            "it shows no name as its TLS server name or HTTP Host".into()
        }
        (_, Some(range)) if range.is_fake_ip() && !to.names.is_empty() => {
            let rule =
                format!("the host's resolver answers from {FAKE_IP_RANGE}, as a VPN in fake-IP mode does");
            // The whole range leads to every name, which would undo a lock.
            return Denial::needs_allow_rule(if is_locked { &wanted } else { FAKE_IP_RANGE }, rule);
        }
        (_, None) if to.is_unchecked => return Denial::unchecked(&wanted),
        (_, Some(range)) => format!("{} addresses are denied", range.what),
        (_, None) => LOCKED.into(),
    };
    Denial::needs_allow_rule(&wanted, rule)
}
