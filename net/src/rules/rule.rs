//! One rule, as it is typed: `HOST`, `.SUFFIX` or `CIDR`, with an optional `:PORT`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Name, reserved};
use crate::Malformed;

/// A set of destinations.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub(super) hosts: Hosts,
    pub(super) port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Hosts {
    Exact(Name),
    /// The name, and every name under it.
    Suffix(Name),
    Addresses(IpNet),
}

impl Rule {
    pub(super) fn covers_name(&self, name: &Name) -> bool {
        match &self.hosts {
            Hosts::Exact(exact) => exact == name,
            Hosts::Suffix(domain) => name.is_within(domain.as_str()),
            Hosts::Addresses(_) => false,
        }
    }

    /// The rule's prefix length, if it covers `address`.
    pub(super) fn covers_address(&self, address: IpAddr) -> Option<u8> {
        let Hosts::Addresses(net) = &self.hosts else { return None };
        let inner = reserved::unwrapped(address);
        // Only the bits of the IPv4 address count, and not those of what wraps it.
        let wrapper_len = match address {
            IpAddr::V6(outer) if inner != address && outer.segments()[0] == 0x2002 => 16,
            _ if inner != address => 96,
            _ => 0,
        };
        let outer_len = net.contains(&address).then(|| net.prefix_len().saturating_sub(wrapper_len));
        outer_len.or(net.contains(&inner).then(|| net.prefix_len()))
    }

    pub(super) fn covers_port(&self, port: u16) -> bool {
        self.port.is_none_or(|only| only == port)
    }
}

/// Reads a port, from 1 to 65535.
pub fn parse_port(text: &str) -> Result<u16, Malformed> {
    let port = text.parse().ok().filter(|port| *port != 0 && !text.starts_with('+'));
    port.ok_or(Malformed("a port is a number from 1 to 65535"))
}

/// Takes `:PORT` from the end of `text` if it has one, and any brackets from around the rest.
pub fn split_port(text: &str) -> Result<(&str, Option<u16>), Malformed> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || host.contains('/') || !host.contains(':') => {
            (host, Some(parse_port(port)?))
        }
        _ => (text, None),
    };
    Ok((host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), port))
}

impl FromStr for Rule {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        if text.contains("://") {
            return Err(Malformed("it is a URL, and a rule takes only the host"));
        }
        let (host, port) = split_port(text.trim())?;
        let hosts = if host.contains('/') {
            let net: IpNet = host.parse().map_err(|_| Malformed("it is not a network such as 10.0.0.0/8"))?;
            // 10.1.2.3/8 may mean one address or sixteen million.
            let exact = Some(net).filter(|net| *net == net.trunc());
            Hosts::Addresses(exact.ok_or(Malformed("its address has bits set past its prefix"))?)
        } else if let Ok(address) = host.parse::<IpAddr>() {
            Hosts::Addresses(address.to_canonical().into())
        } else if let Some(domain) = host.strip_prefix("*.").or(host.strip_prefix('.')) {
            Hosts::Suffix(domain.parse()?)
        } else {
            Hosts::Exact(host.parse()?)
        };
        Ok(Self { hosts, port })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Exact(name) => write!(f, "{name}"),
            Hosts::Suffix(domain) => write!(f, ".{domain}"),
            Hosts::Addresses(net) if net.prefix_len() < net.max_prefix_len() => write!(f, "{net}"),
            Hosts::Addresses(IpNet::V6(net)) if self.port.is_some() => write!(f, "[{}]", net.addr()),
            Hosts::Addresses(net) => write!(f, "{}", net.addr()),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for Rule {
    type Error = Malformed;

    fn try_from(text: String) -> Result<Self, Malformed> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_rule_comes_to_one() {
        for (typed, clean) in [
            (" API.Example.com.:443 ", "api.example.com:443"),
            ("*.example.com", ".example.com"),
            ("10.0.0.0/8:22", "10.0.0.0/8:22"),
            ("10.1.2.3/32", "10.1.2.3"),
            ("::ffff:10.1.2.3", "10.1.2.3"),
            ("[FD00::1]:80", "[fd00::1]:80"),
            ("fd00::1:80", "fd00::1:80"),
            ("[fd00::/8]:80", "fd00::/8:80"),
        ] {
            assert_eq!(typed.parse::<Rule>().unwrap().to_string(), clean);
            assert_eq!(clean.parse::<Rule>(), typed.parse());
        }
    }

    #[test]
    fn a_rule_for_a_wrapper_is_no_narrower_than_what_it_says_of_the_address_inside() {
        for (rule, address, len) in [
            ("64:ff9b::/96", "64:ff9b::a9fe:a9fe", 0),
            ("64:ff9b::a00:0/104", "64:ff9b::a00:1", 8),
            ("2002::/16", "2002:a00:1::1", 0),
            ("10.0.0.0/8", "2002:a00:1::1", 8),
        ] {
            assert_eq!(rule.parse::<Rule>().unwrap().covers_address(address.parse().unwrap()), Some(len));
        }
    }

    #[test]
    fn what_could_be_misread_is_refused() {
        let bad =
            ["", ".", "*", "a..b", "a b", "a*.b", "a:0", "a:65536", "a:", "a/path", "https://a", "bücher.de"];
        let addresses =
            ["10.1.2.3/8", "10.0.0.0/33", "1.2.3", "1.2.3.256", "010.0.0.1", "2130706433", "0x7f.0x1"];
        for text in bad.iter().chain(&addresses) {
            assert!(text.parse::<Rule>().is_err(), "{text}");
        }
    }
}
