//! The host's memory size, boot ID and clock.

use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io};

use rustix::io::{Errno, read, retry_on_intr};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// The memory that this process and its children may use: the host's, or their cgroup's limit if that is lower.
pub fn memory_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    let installed = info.totalram * u64::from(info.mem_unit);
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_memory_limit(Path::new("/sys/fs/cgroup"), &memberships);
    limit.map_or(installed, |limit| limit.min(installed))
}

/// The lowest limit of our cgroup and its ancestors, in either version of cgroups. A container may have its
/// own cgroup at `mount` while `memberships` has the host's path for it, and the ancestors cover that too.
fn cgroup_memory_limit(mount: &Path, memberships: &str) -> Option<u64> {
    let lowest_limit = |membership: &str| {
        let (controllers, path) = membership.split_once(':')?.1.split_once(':')?;
        let (hierarchy, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join(controllers), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit_of = |group: &Path| {
            // Version 2 writes no limit as "max".
            fs::read_to_string(hierarchy.join(group).join(file)).ok()?.trim().parse::<u64>().ok()
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(limit_of).min()
    };
    memberships.lines().filter_map(lowest_limit).min()
}

/// Whether Linux trusts the time stamp counter: it stops listing a clock that it finds unstable. Only the
/// first call reads a file.
pub fn has_stable_tsc() -> bool {
    const CLOCKS: &str = "/sys/devices/system/clocksource/clocksource0/available_clocksource";
    static IS_STABLE: OnceLock<bool> = OnceLock::new();
    *IS_STABLE.get_or_init(|| {
        fs::read_to_string(CLOCKS).is_ok_and(|clocks| clocks.split_whitespace().any(|clock| clock == "tsc"))
    })
}

/// An ID that changes each time the host boots.
pub fn boot_id() -> io::Result<Vec<u8>> {
    fs::read("/proc/sys/kernel/random/boot_id")
}

/// Calls `jumped` each time that the wall clock is set or the host wakes from sleep. It returns only on failure.
pub fn watch_clock(mut jumped: impl FnMut()) -> io::Result<()> {
    let never =
        Itimerspec { it_interval: Timespec::default(), it_value: Timespec { tv_sec: 1 << 33, tv_nsec: 0 } };
    let timer = time::timerfd_create(TimerfdClockId::Realtime, TimerfdFlags::CLOEXEC)?;
    time::timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET, &never)?;
    while retry_on_intr(|| read(&timer, &mut [0; 8])) == Err(Errno::CANCELED) {
        jumped();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_a_process_counts_in_either_version_of_cgroups() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("slice/memory.max", "2000\n"),
            ("slice/unit/memory.max", "max\n"),
            ("slice/unit/job/memory.max", "3000\n"),
            ("memory/memory.limit_in_bytes", "1000\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, limit)).unwrap();
        }
        let limit = |memberships| cgroup_memory_limit(mount.path(), memberships);
        assert_eq!(limit("0::/slice/unit/job\n"), Some(2000));
        assert_eq!(limit("5:cpu:/slice\n4:memory:/docker/abc\n0::/\n"), Some(1000));
        assert_eq!(limit("5:cpu:/slice\n0::/other\n"), None);
    }
}
