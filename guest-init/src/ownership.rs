//! Makes a copied folder appear to belong to the workload's user, with an ID-mapped mount.
//!
//! The host writes each file as root's, since only the guest knows the image's users. The mount then swaps
//! root with that user, which takes no time and changes nothing on the disk.

#![expect(unsafe_code, reason = "clone")]

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::process::{Pid, Signal, kill_process};

use crate::mounts::set_attributes;
use crate::user::User;

/// Swaps root and `user` on `tree`, which must be a detached mount.
pub fn idmap_to_user(tree: &OwnedFd, user: &User) -> io::Result<()> {
    if (user.uid, user.gid) == (0, 0) {
        return Ok(());
    }
    let namespace = create_user_namespace(user)?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_IDMAP,
        attr_clr: 0,
        propagation: 0,
        userns_fd: namespace.as_raw_fd() as u64,
    };
    set_attributes(tree.as_fd(), c"", libc::AT_EMPTY_PATH, attributes)
}

/// A user namespace can be made only with a process in it, and its maps written only from outside.
fn create_user_namespace(user: &User) -> io::Result<File> {
    extern "C" fn idle(_: *mut c_void) -> c_int {
        loop {
            rustix::event::pause();
        }
    }
    let stack = vec![0u128; 512].leak().as_mut_ptr_range().end;
    let flags = libc::CLONE_NEWUSER | libc::CLONE_VM | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: the child touches no memory but its stack, which is never freed.
    let pid = unsafe { libc::clone(idle, stack.cast(), flags, std::ptr::null_mut()) };
    let child = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;

    let maps = [("uid_map", user.uid), ("gid_map", user.gid)];
    let written = maps.iter().try_for_each(|(map, id)| fs::write(format!("/proc/{pid}/{map}"), id_map(*id)));
    let namespace = written.and_then(|()| File::open(format!("/proc/{pid}/ns/user")));
    kill_process(child, Signal::KILL)?;
    namespace
}

/// A map that exchanges 0 with `id`, and leaves the rest.
fn id_map(id: u32) -> String {
    let ranges =
        [(0, id, 1), (id, 0, id.min(1)), (1, 1, id.saturating_sub(1)), (id + 1, id + 1, u32::MAX - id - 1)];
    ranges
        .iter()
        .filter(|(.., count)| *count > 0)
        .map(|(from, to, count)| format!("{from} {to} {count}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_covers_every_id_once() {
        assert_eq!(id_map(0), "0 0 1\n1 1 4294967294\n");
        assert_eq!(id_map(1), "0 1 1\n1 0 1\n2 2 4294967293\n");
        assert_eq!(id_map(1000), "0 1000 1\n1000 0 1\n1 1 999\n1001 1001 4294966294\n");
        assert_eq!(id_map(u32::MAX - 1), "0 4294967294 1\n4294967294 0 1\n1 1 4294967293\n");
    }
}
