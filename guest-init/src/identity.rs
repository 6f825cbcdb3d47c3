//! The guest's host name, in the kernel and in the files that programs read it from.

use std::fs;
use std::net::IpAddr;

use anyhow::{Context, Result};

use crate::text_file::{self, replace};

pub fn adopt(hostname: &str, extra_hosts: &[(String, IpAddr)]) -> Result<()> {
    rustix::system::sethostname(hostname.as_bytes()).context("cannot set the host name")?;
    // An image may have anything at /etc, and its commands should still run.
    let _ = fs::create_dir("/etc");
    replace("/etc/hostname", &format!("{hostname}\n"));
    let hosts = with_extra_hosts(extra_hosts, &text_file::read("/etc/hosts").unwrap_or_default());
    replace("/etc/hosts", &hosts_with(hostname, hosts));
    Ok(())
}

/// The caller's names come first, so that they win over the image's.
fn with_extra_hosts(extra_hosts: &[(String, IpAddr)], hosts: &str) -> String {
    let lines = extra_hosts.iter().map(|(name, address)| format!("{address}\t{name}"));
    let missing = lines.filter(|line| text_file::records(hosts).all(|present| present != line));
    missing.map(|line| line + "\n").collect::<String>() + hosts.trim_start_matches('\u{feff}')
}

/// Adds the names that programs expect to resolve, and keeps the image's own.
fn hosts_with(hostname: &str, mut hosts: String) -> String {
    let listed = |name| {
        text_file::records(&hosts).any(|line| line.split_whitespace().skip(1).any(|word| word == name))
    };
    let (has_localhost, has_hostname) = (listed("localhost"), listed(hostname));
    if !hosts.is_empty() && !hosts.ends_with('\n') {
        hosts.push('\n');
    }
    if !has_localhost {
        hosts.push_str("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n");
    }
    if !has_hostname {
        hosts.push_str(&format!("127.0.1.1\t{hostname}\n"));
    }
    hosts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_images_hosts_are_kept_and_nothing_is_added_twice() {
        let hosts = hosts_with("box", "127.0.0.1 localhost\n10.0.0.1 db".into());
        assert_eq!(hosts, "127.0.0.1 localhost\n10.0.0.1 db\n127.0.1.1\tbox\n");
        assert_eq!(hosts_with("box", hosts.clone()), hosts);
    }

    #[test]
    fn extra_hosts_come_before_the_images_and_are_added_once() {
        let extra_hosts = [("db".into(), [10, 0, 0, 2].into())];
        let hosts = with_extra_hosts(&extra_hosts, "\u{feff}10.0.0.1 db\r\n");
        assert_eq!(hosts, "10.0.0.2\tdb\n10.0.0.1 db\r\n");
        assert_eq!(with_extra_hosts(&extra_hosts, &hosts), hosts);
    }
}
