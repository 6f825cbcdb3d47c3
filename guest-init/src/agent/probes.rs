//! Resource usage, listening sockets and HTTP health checks.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use protocol::agent::Usage;
use protocol::tunnel::{Listening, MAX_LISTENING};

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

pub fn listening() -> io::Result<Vec<Listening>> {
    let mut sockets = Vec::new();
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        // A kernel without IPv6 has no such tables.
        let text = std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
        sockets.extend(text.lines().filter_map(|line| parse_socket(line, table.starts_with("udp"))));
    }
    sockets.sort_unstable();
    sockets.dedup();
    sockets.truncate(MAX_LISTENING);
    Ok(sockets)
}

/// Reads a line of a table in `/proc/net`, unless its socket is connected. An address is there as words of the
/// processor's own byte order.
fn parse_socket(line: &str, is_udp: bool) -> Option<Listening> {
    const TCP_LISTEN: &str = "0A";
    const TCP_CLOSE: &str = "07";
    let [_, local, _, state, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let (words, port) =
        local.split_once(':').filter(|_| state == if is_udp { TCP_CLOSE } else { TCP_LISTEN })?;

    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => <[u8; 16]>::try_from(bytes).ok()?.into(),
    };
    Some(Listening { is_udp, address: SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?) })
}

pub fn http_status(port: u16, path: &str) -> io::Result<u16> {
    let mut server = super::tunnel::connect_to_loopback(port)?;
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
