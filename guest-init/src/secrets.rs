//! Secrets that are delivered to the guest. They stay in its memory, which has no swap.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use protocol::control::SECRETS_DIR;
use rustix::mount::{MountFlags, UnmountFlags, unmount};

use crate::mounts::mount_at;
use crate::user::User;

/// Replaces the files in `SECRETS_DIR` with `secrets`. Only `user` and root can read them.
pub fn deliver(secrets: &[(String, Vec<u8>)], user: Option<&User>) -> Result<()> {
    static IS_MOUNTED: AtomicBool = AtomicBool::new(false);
    if IS_MOUNTED.swap(!secrets.is_empty(), Ordering::Relaxed) {
        let _ = unmount(SECRETS_DIR, UnmountFlags::DETACH);
    }
    if secrets.is_empty() {
        return Ok(());
    }

    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount_at("tmpfs", "secrets", SECRETS_DIR, flags, c"mode=755")?;
    for (name, value) in secrets {
        let mut file =
            File::options().write(true).create_new(true).mode(0o400).open(format!("{SECRETS_DIR}/{name}"))?;
        fchown(&file, user.map(|user| user.uid), user.map(|user| user.gid))?;
        file.write_all(value)?;
    }
    Ok(())
}
