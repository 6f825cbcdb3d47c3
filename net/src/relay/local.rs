//! Whether an address is this host's. It is asked afresh each time, since a VPN can add one.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

/// A socket can be bound only to a local address. That covers those that are local by a route, which
/// no interface lists, and it sends nothing.
pub fn is_own(address: IpAddr) -> bool {
    let is_foreign = |address: IpAddr| {
        UdpSocket::bind((address, 0)).is_err_and(|error| {
            error.kind() == ErrorKind::AddrNotAvailable
                || rustix::io::Errno::from_io_error(&error) == Some(rustix::io::Errno::AFNOSUPPORT)
        })
    };
    let nobodys: IpAddr = match address {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 0, 8).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1).into(),
    };
    // A host can be set to let sockets bind anywhere.
    let is_listed = || if_addrs::get_if_addrs().map_or(true, |all| all.iter().any(|one| one.ip() == address));
    !is_foreign(address) && (is_foreign(nobodys) || is_listed())
}
