//! The ceiling: an operator's rules, which limit the rules of an untrusted caller.

use std::net::IpAddr;

use super::{Denial, Hosts, Reserved, Rule, Rules, Verdict, opens};

impl Denial {
    /// Replaces the remedy, for a caller who cannot change the rule behind the denial.
    pub(super) fn by_operator(self) -> Self {
        Self { remedy: "Ask the server's operator to allow it.".into(), ..self }
    }
}

impl Verdict {
    /// The stricter of this verdict and the ceiling's.
    pub(super) fn under(self, ceiling: Self) -> Self {
        match (self, ceiling) {
            (_, Self::Deny(denial)) => Self::Deny(denial.by_operator()),
            (Self::Allow { rule, by_name }, Self::Allow { by_name: theirs, .. }) => {
                Self::Allow { rule, by_name: by_name || theirs }
            }
            (Self::Wait { if_silent }, Self::Wait { if_silent: theirs }) => {
                Self::Wait { if_silent: if_silent && theirs }
            }
            (Self::Allow { .. }, stricter) | (stricter, _) => stricter,
        }
    }
}

impl Rules {
    /// Whether these rules, as a ceiling, would block a reserved address or local name that `rule` explicitly
    /// allows. A name that looks public is checked only when it is used, since its address is not known
    /// before.
    pub fn would_overrule(&self, rule: &Rule, is_own: impl FnOnce(IpAddr) -> bool) -> bool {
        let mut ours = self.allow.iter().filter(|ours| ours.port.is_none() || ours.port == rule.port);
        match &rule.hosts {
            Hosts::Suffix(_) => false,
            Hosts::Exact(name) => {
                name.is_local()
                    && !ours.any(|ours| ours.hosts == rule.hosts || matches!(ours.hosts, Hosts::Addresses(_)))
            }
            Hosts::Addresses(net) => {
                let reserved = Reserved::of(net.addr(), is_own);
                reserved.is_some()
                    && opens(rule, net.addr(), reserved)
                    && !ours.any(|ours| {
                        opens(ours, net.addr(), reserved) && ours.covers_address(net.broadcast()).is_some()
                    })
            }
        }
    }
}
