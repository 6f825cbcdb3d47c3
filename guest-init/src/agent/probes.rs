//! Resource usage and HTTP health checks.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;

use protocol::agent::Usage;

/// The host has a shorter timeout of its own. This one only frees the thread.
const HTTP_TIMEOUT: Duration = Duration::from_secs(300);

pub fn usage() -> io::Result<Usage> {
    let memory = std::fs::read_to_string("/proc/meminfo")?;
    let disk = rustix::fs::statvfs("/")?;
    let bytes = |key: &str| {
        let kib = memory
            .lines()
            .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok());
        kib.map(|kib| kib << 10).ok_or(io::ErrorKind::InvalidData)
    };
    Ok(Usage {
        memory_total: bytes("MemTotal:")?,
        memory_available: bytes("MemAvailable:")?,
        disk_total: disk.f_blocks * disk.f_frsize,
        disk_available: disk.f_bavail * disk.f_frsize,
        tasks: crate::cgroup::tasks()?,
        uptime: Duration::from_secs(rustix::system::sysinfo().uptime.unsigned_abs()),
    })
}

pub fn http_status(port: u16, path: &str) -> io::Result<u16> {
    let loopback: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    let mut server = TcpStream::connect(&loopback[..])?;
    server.set_read_timeout(Some(HTTP_TIMEOUT))?;
    server.write_all(
        format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;

    let mut start = [0; "HTTP/1.1 200".len()];
    server.read_exact(&mut start)?;
    let status =
        str::from_utf8(&start).ok().and_then(|start| start.strip_prefix("HTTP/")?.get(4..)?.parse().ok());
    status.ok_or_else(|| io::Error::other("it does not speak HTTP"))
}
