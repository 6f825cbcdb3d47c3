//! `NO_PROXY`. It has no standard, so an entry matches if it would in Go or in curl.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone)]
pub struct NoProxy(Vec<Entry>);

#[derive(Clone)]
struct Entry {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone)]
enum Hosts {
    All,
    Addresses(IpNet),
    /// That name, and every name under it.
    Domain(String),
}

impl NoProxy {
    /// Other programs read the variable too, so an entry that means nothing here is skipped.
    pub fn parse(text: &str) -> Self {
        let entries = text.split(|c: char| c == ',' || c.is_whitespace());
        Self(entries.filter_map(Entry::parse).collect())
    }

    pub fn matches(&self, host: &str, port: u16) -> bool {
        let address = host.parse().ok().map(|address: IpAddr| address.to_canonical());
        let name = host.trim_end_matches('.').to_ascii_lowercase();
        let has_host = |entry: &Entry| match (&entry.hosts, address) {
            (Hosts::All, _) => true,
            (Hosts::Addresses(network), Some(address)) => network.contains(&address),
            (Hosts::Domain(domain), None) => {
                name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            }
            _ => false,
        };
        self.0.iter().any(|entry| entry.port.is_none_or(|only| only == port) && has_host(entry))
    }
}

impl Entry {
    fn parse(text: &str) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, Some(port.parse().ok()?))
            }
            _ => (text, None),
        };
        let host = host.trim_matches(['[', ']']);

        let hosts = if host == "*" {
            Hosts::All
        } else if let Ok(network) = host.parse() {
            Hosts::Addresses(network)
        } else if let Ok(address) = host.parse::<IpAddr>() {
            Hosts::Addresses(address.to_canonical().into())
        } else {
            let domain = host.strip_prefix("*.").unwrap_or(host).trim_matches('.');
            if domain.is_empty() {
                return None;
            }
            Hosts::Domain(domain.to_ascii_lowercase())
        };
        Some(Self { hosts, port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_matches_its_hosts_and_no_others() {
        for (text, host, port, is_matched) in [
            ("*.corp", "git.corp", 443, true),
            (".corp", "a.b.CORP.", 443, true),
            ("Corp.", "corp", 80, true),
            ("*.corp", "notcorp", 443, false),
            ("corp", "corp.example", 443, false),
            ("git.corp:8443", "git.corp", 8443, true),
            ("git.corp:8443", "git.corp", 443, false),
            ("*.corp:8443", "git.corp", 8443, true),
            ("10.0.0.1:80", "10.0.0.1", 80, true),
            ("10.0.0.1:80", "10.0.0.1", 81, false),
            ("10.1.2.3/8", "10.9.9.9", 80, true),
            ("10.0.0.0/8", "11.0.0.1", 80, false),
            ("0.1", "10.0.0.1", 80, false),
            ("fd00::1", "fd00::1", 80, true),
            ("[fd00::1]:80", "fd00::1", 80, true),
            ("[fd00::1]:80", "fd00::1", 81, false),
            ("fd00::/8", "fd12::1", 80, true),
            ("*", "10.0.0.1", 80, true),
            ("a, *", "b.com", 80, true),
            ("a b.com,\tc\r\n", "b.com", 80, true),
            (",.,:80,*.,b.com:x", "b.com", 80, false),
        ] {
            assert_eq!(NoProxy::parse(text).matches(host, port), is_matched, "{text:?} and {host}:{port}");
        }
    }
}
