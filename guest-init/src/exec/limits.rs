//! Drops a command's privileges before it starts.
//!
//! Root with no capabilities still owns the disks' device nodes and the kernel's settings, and could get all
//! its privileges back through either. So a command without `CAP_SYS_ADMIN` gets its own mount namespace, in
//! which it can use neither.

use std::ffi::CStr;
use std::os::unix::fs::FileTypeExt;
use std::sync::Once;
use std::{fs, io};

use libc::{AT_RECURSIVE, MOUNT_ATTR_NODEV, MOUNT_ATTR_RDONLY};
use protocol::exec::Limits;
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags as Propagation, mount_bind_recursive, mount_change};
use rustix::thread::{self, CapabilitySet, UnshareFlags};

use crate::mounts::set_attributes;

/// The devices that programs expect, and that give no control over the kernel or a disk.
const SAFE_DEVICES: [&str; 8] = ["null", "zero", "full", "random", "urandom", "tty", "ptmx", "vsock"];

const KERNEL_SETTINGS: [&CStr; 6] =
    [c"/sys", c"/proc/sys", c"/proc/sysrq-trigger", c"/proc/irq", c"/proc/bus", c"/proc/fs"];

fn lacks_sys_admin(limits: &Limits) -> bool {
    limits.capabilities.is_some_and(|kept| kept & CapabilitySet::SYS_ADMIN.bits() == 0)
}

/// The setup that runs in init, before the command's process exists. Every command of a workspace has the same
/// capabilities.
pub fn prepare(limits: &Limits) -> io::Result<()> {
    static SHARED: Once = Once::new();
    if lacks_sys_admin(limits) || limits.read_only_root {
        // What init mounts later, such as a fork's own secrets, must reach the commands that are running.
        SHARED.call_once(|| _ = mount_change("/", Propagation::SHARED | Propagation::REC));
    }
    if lacks_sys_admin(limits) {
        // In a user namespace a command could undo its mounts, and then move /proc aside for the next command.
        fs::write("/proc/sys/user/max_user_namespaces", "0")?;
        remove_dangerous_devices()?;
    } else if !limits.read_only_root {
        crate::containers::prepare_for_command();
    }
    Ok(())
}

fn remove_dangerous_devices() -> io::Result<()> {
    for entry in fs::read_dir("/dev")? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type()?);
        let is_safe = SAFE_DEVICES.iter().any(|name| entry.file_name() == *name);
        if (kind.is_block_device() || kind.is_char_device()) && !is_safe {
            // Another command may be starting too.
            fs::remove_file(&path).or_else(|error| if path.exists() { Err(error) } else { Ok(()) })?;
        }
    }
    Ok(())
}

/// Applies `limits` in the command's process, while it is still root. It takes no lock and does not allocate.
pub fn apply(limits: &Limits) -> io::Result<()> {
    let set_mount_flags = |path: &CStr, flags, attr_set, attr_clr| {
        set_attributes(
            CWD,
            path,
            flags,
            libc::mount_attr { attr_set, attr_clr, propagation: 0, userns_fd: 0 },
        )
    };
    if lacks_sys_admin(limits) || limits.read_only_root {
        #[expect(unsafe_code, reason = "unshare")]
        // SAFETY: only the table of descriptors is unsafe to unshare.
        unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount_change(c"/", Propagation::DOWNSTREAM | Propagation::REC)?;
    }

    if limits.read_only_root {
        mount_bind_recursive(c"/tmp", c"/tmp")?;
        set_mount_flags(c"/", 0, MOUNT_ATTR_RDONLY, 0)?;
    }
    if lacks_sys_admin(limits) {
        for path in KERNEL_SETTINGS {
            match mount_bind_recursive(path, path) {
                Err(Errno::NOENT) => {}
                bound => {
                    bound?;
                    set_mount_flags(path, AT_RECURSIVE, MOUNT_ATTR_RDONLY, 0)?;
                }
            }
        }
        // An image or a volume can hold a disk's node too.
        set_mount_flags(c"/", AT_RECURSIVE, MOUNT_ATTR_NODEV, 0)?;
        set_mount_flags(c"/dev/pts", 0, 0, MOUNT_ATTR_NODEV)?;
        set_mount_flags(c"/dev", 0, MOUNT_ATTR_RDONLY, MOUNT_ATTR_NODEV)?;
    }

    // On exec, root gets only the capabilities that are left in the bounding set.
    for bit in (0..64).filter(|bit| limits.capabilities.is_some_and(|kept| kept & 1 << bit == 0)) {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(Errno::INVAL) => break,
            dropped => dropped?,
        }
    }
    if limits.no_new_privileges {
        thread::set_no_new_privs(true)?;
    }
    Ok(())
}
