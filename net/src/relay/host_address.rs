//! Detects the host's own addresses. The answer is never cached, since a VPN can add one.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

/// Whether `address` belongs to this host. The test is to bind a socket, which works only for a local address
/// and sends nothing. It also finds addresses that are local through a route, which no interface lists.
pub fn is_own(address: IpAddr) -> bool {
    let is_foreign = |address: IpAddr| {
        UdpSocket::bind((address, 0)).is_err_and(|error| {
            error.kind() == ErrorKind::AddrNotAvailable
                || rustix::io::Errno::from_io_error(&error) == Some(rustix::io::Errno::AFNOSUPPORT)
        })
    };
    let unassigned: IpAddr = match address {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 0, 8).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1).into(),
    };
    // A host can be configured to let sockets bind to any address. Then only the interface list can tell.
    let is_listed = || if_addrs::get_if_addrs().map_or(true, |all| all.iter().any(|one| one.ip() == address));
    !is_foreign(address) && (is_foreign(unassigned) || is_listed())
}
