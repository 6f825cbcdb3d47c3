//! The guest's network interfaces. Their settings come from the host, so nothing waits for DHCP.

use std::fs;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use libc::{__c_anonymous_ifr_ifru as Setting, c_ulong, sockaddr};
use protocol::control::Network;
use socket2::{Domain, Socket, Type};

use crate::system::check;
use crate::text_file;

const DEVICE: &str = "eth0";
const UP: Setting = Setting { ifru_flags: (libc::IFF_UP | libc::IFF_MULTICAST) as _ };

pub fn bring_up_loopback() -> io::Result<()> {
    set(&Socket::new(Domain::IPV4, Type::DGRAM, None)?, "lo", libc::SIOCSIFFLAGS, UP)
}

pub fn join(network: &Network) -> io::Result<()> {
    // The gateway has no IPv6, and looking for a router would wake an idle guest.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{DEVICE}/disable_ipv6"), "1");
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    set(&socket, DEVICE, libc::SIOCSIFMTU, Setting { ifru_mtu: network.mtu.into() })?;
    set(&socket, DEVICE, libc::SIOCSIFADDR, Setting { ifru_addr: address(network.address) })?;
    set(&socket, DEVICE, libc::SIOCSIFNETMASK, Setting { ifru_netmask: address(network.netmask) })?;
    set(&socket, DEVICE, libc::SIOCSIFFLAGS, UP)?;
    add_default_route(&socket, network.gateway)
}

pub fn use_name_server(network: &Network) {
    text_file::replace("/etc/resolv.conf", &format!("nameserver {}\n", network.gateway));
}

fn address(address: Ipv4Addr) -> sockaddr {
    // In `sockaddr_in`, two bytes of port come between the family and the address.
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as _));
    sockaddr { sa_family: libc::AF_INET as _, sa_data }
}

#[expect(unsafe_code, reason = "interfaces are set by ioctl")]
fn set(socket: &Socket, device: &str, request: c_ulong, setting: Setting) -> io::Result<()> {
    let mut change = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: setting };
    change.ifr_name.iter_mut().zip(device.bytes()).for_each(|(slot, byte)| *slot = byte as _);
    // SAFETY: each of these requests reads one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &change) })
}

#[expect(unsafe_code, reason = "routes are added by ioctl")]
fn add_default_route(socket: &Socket, gateway: Ipv4Addr) -> io::Result<()> {
    // SAFETY: it holds only numbers and a pointer that may be null.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    [route.rt_dst, route.rt_genmask, route.rt_gateway] =
        [Ipv4Addr::UNSPECIFIED, Ipv4Addr::UNSPECIFIED, gateway].map(address);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: this request reads one `rtentry`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT as _, &route) })
}
