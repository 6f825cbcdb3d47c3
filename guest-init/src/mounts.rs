//! The filesystems that the kernel provides.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::symlink;
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

/// The top-level kernel mounts. Every other kernel filesystem is mounted under one of these.
pub const TOP_LEVEL: [&str; 3] = ["/dev", "/proc", "/sys"];

pub const SHARED_MEMORY: &str = "/dev/shm";

pub const CGROUPS: &str = "/sys/fs/cgroup";

pub fn mount_kernel_filesystems() -> Result<()> {
    let devices = MountFlags::NOSUID;
    let files = devices | MountFlags::NODEV;
    let interface = files | MountFlags::NOEXEC;
    mount_new("devtmpfs", "/dev", devices, c"mode=755")?;
    mount_new("devpts", "/dev/pts", devices, c"gid=5,mode=620,ptmxmode=666")?;
    mount_new("tmpfs", SHARED_MEMORY, files, c"mode=1777")?;
    mount_new("mqueue", "/dev/mqueue", interface, c"")?;
    mount_new("proc", "/proc", interface, c"")?;
    mount_new("sysfs", "/sys", interface, c"")?;
    // Without favordynmods, each move of a process into a cgroup waits out an RCU grace period.
    mount_new("cgroup2", CGROUPS, interface, c"favordynmods")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

/// Replaces the mount of the cgroups with one that shows only this process's cgroup namespace.
pub fn remount_cgroups() -> Result<()> {
    unmount(CGROUPS, UnmountFlags::DETACH)?;
    mount_new("cgroup2", CGROUPS, MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, c"")
}

fn mount_new(kind: &str, target: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    mount_at(kind, kind, target, flags, options)
}

/// Mounts `source` on `target`, which is created if need be.
pub fn mount_at(kind: &str, source: &str, target: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(mount(source, target, kind, flags, options)?))
        .with_context(|| format!("cannot mount {source} on {target}"))
}

/// Changes the mount at `path` under `from`. It takes no lock and does not allocate.
#[expect(unsafe_code, reason = "no safe wrapper has mount_setattr")]
pub fn set_attributes(
    from: BorrowedFd<'_>,
    path: &CStr,
    flags: i32,
    attributes: libc::mount_attr,
) -> io::Result<()> {
    let (pointer, len) = (&raw const attributes, size_of_val(&attributes));
    // SAFETY: `path` is a C string, and the pointer and length describe `attributes`.
    let result = unsafe {
        libc::syscall(libc::SYS_mount_setattr, from.as_raw_fd(), path.as_ptr(), flags, pointer, len)
    };
    crate::system::check(result as i32)
}
