//! The limits and settings that programs find in a container or on a developer's machine.
//!
//! The kernel scales many of its own defaults by the size of memory, which makes them too low in a small guest.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, setrlimit};

const SYSCTLS: [(&str, &str); 9] = [
    // File watchers take a watch for each folder, and an instance for each process.
    ("fs/inotify/max_user_watches", "1048576"),
    ("fs/inotify/max_user_instances", "8192"),
    ("fs/epoll/max_user_watches", "1048576"),
    // These three match current systemd distributions.
    ("fs/file-max", "9223372036854775807"),
    ("kernel/pid_max", "4194304"),
    ("vm/max_map_count", "1048576"),
    // As under a container's memory limit, a program may map more than it will ever touch.
    ("vm/overcommit_memory", "1"),
    // As in Docker, any user may listen on any port, and ping.
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
];

/// The kernel creates these devices for root only, and udev normally opens them to every user.
const PUBLIC_DEVICES: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

pub fn apply() -> Result<()> {
    // A custom kernel may lack any of these.
    for (name, value) in SYSCTLS {
        let _ = fs::write(format!("/proc/sys/{name}"), value);
    }
    for device in PUBLIC_DEVICES {
        let _ = fs::set_permissions(device, Permissions::from_mode(0o666));
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })?;
    crate::network::bring_up_loopback().context("cannot bring up the loopback interface")
}
