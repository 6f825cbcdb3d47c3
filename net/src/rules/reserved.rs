//! The addresses that are not the public internet, and so are denied unless a rule opens them.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// A range of such addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reserved {
    /// What they are, as in "WHAT addresses are denied".
    pub what: &'static str,
    /// An address rule opens them only if its prefix is this long, so that `0.0.0.0/0` does not.
    pub prefix_len: u8,
    /// Whether a rule for an exact name that resolves here opens them.
    pub opens_by_name: bool,
}

/// Set aside for benchmarks (RFC 2544). A VPN in fake-IP mode answers every lookup from it.
pub const FAKE_IP_RANGE: &str = "198.18.0.0/15";
const FAKE_IP: &str = "a VPN's fake-IP";

/// Each row has a description, whether a name rule can open the ranges, and the ranges. The first match wins.
const TABLE: [(&str, bool, &[&str]); 9] = [
    (
        "cloud metadata",
        false,
        &[
            "169.254.169.254/32",
            "169.254.170.2/32",
            "169.254.170.23/32",
            "100.100.100.200/32",
            "168.63.129.16/32",
            "192.0.0.192/32",
            "fd00:ec2::/64",
            "fd20:ce::254/128",
        ],
    ),
    ("loopback", true, &["127.0.0.0/8", "::1/128"]),
    ("private", true, &["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "fec0::/10"]),
    (FAKE_IP, true, &[FAKE_IP_RANGE]),
    ("carrier-grade NAT", true, &["100.64.0.0/10"]),
    ("link-local", false, &["169.254.0.0/16", "fe80::/10"]),
    ("multicast", false, &["224.0.0.0/4", "ff00::/8"]),
    // These embed an IPv4 address at a position that cannot be known from here.
    ("translated", false, &["64:ff9b:1::/48", "2001::/32"]),
    ("reserved", false, &["0.0.0.0/8", "192.0.0.0/24", "240.0.0.0/4", "::/3", "4000::/2", "8000::/1"]),
];

static RANGES: LazyLock<Vec<(IpNet, Reserved)>> = LazyLock::new(|| {
    let row = |(what, opens_by_name, nets): (&'static str, bool, &'static [&'static str])| {
        let nets = nets.iter().map(|net| net.parse::<IpNet>().expect("the table holds networks"));
        nets.map(move |net| (net, Reserved { what, prefix_len: net.prefix_len(), opens_by_name }))
    };
    TABLE.into_iter().flat_map(row).collect()
});

impl Reserved {
    /// Whether it is [`FAKE_IP_RANGE`].
    pub(super) fn is_fake_ip(&self) -> bool {
        self.what == FAKE_IP
    }

    /// The range that holds `address`, if any. One of the host's own is a range by itself.
    pub fn of(address: IpAddr, is_own: impl FnOnce(IpAddr) -> bool) -> Option<Self> {
        let address = unwrapped(address);
        let listed = RANGES.iter().find(|(net, _)| net.contains(&address)).map(|(_, range)| *range);
        let could_be_own = listed.is_none_or(|range| range.opens_by_name) && !address.is_loopback();
        let own = Self {
            what: "the host's own",
            prefix_len: IpNet::from(address).prefix_len(),
            opens_by_name: true,
        };
        if could_be_own && is_own(address) { Some(own) } else { listed }
    }
}

/// The IPv4 address that an IPv4-mapped, NAT64 or 6to4 address leads to, or else `address`.
pub fn unwrapped(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    match v6.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into(),
        _ => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn what(address: &str) -> &'static str {
        let own = ["203.0.113.7", "10.0.0.7", "2001:db8::7"].map(|own| own.parse::<IpAddr>().unwrap());
        Reserved::of(address.parse().unwrap(), |address| own.contains(&address))
            .map_or("public", |range| range.what)
    }

    #[test]
    fn every_range_is_denied_to_its_edges_and_in_every_form() {
        for (expected, addresses) in [
            (
                "cloud metadata",
                "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254",
            ),
            ("loopback", "127.0.0.1 127.255.255.255 ::1"),
            ("private", "10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.0 192.168.255.255"),
            (FAKE_IP, "198.18.0.0 198.19.255.255"),
            ("private", "fc00:: fdff::1 fec0::1"),
            ("carrier-grade NAT", "100.64.0.0 100.127.255.255"),
            ("link-local", "169.254.0.0 169.254.255.255 fe80::1 febf::1"),
            ("multicast", "224.0.0.1 239.255.255.255 ff02::1"),
            ("translated", "64:ff9b:1::808:808 2001:0:1::1"),
            (
                "reserved",
                "0.0.0.0 0.255.0.1 192.0.0.2 240.0.0.1 255.255.255.255 :: ::127.0.0.1 ::ffff:0:a00:1 100::1",
            ),
            ("the host's own", "203.0.113.7 10.0.0.7 2001:db8::7"),
            ("public", "1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0"),
            (
                "public",
                "169.253.255.255 172.15.255.255 172.32.0.0 192.169.0.0 223.255.255.255 2606:4700::1111",
            ),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(what(address), expected, "{address}");
                let Ok(v4) = address.parse::<Ipv4Addr>() else { continue };
                let hex = format!("{:x}:{:x}", v4.to_bits() >> 16, v4.to_bits() & 0xffff);
                for form in [format!("::ffff:{v4}"), format!("64:ff9b::{v4}"), format!("2002:{hex}::1")] {
                    assert_eq!(what(&form), expected, "{form}");
                }
            }
        }
    }
}
