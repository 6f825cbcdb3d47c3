//! Secrets that are delivered to the guest. They stay in its memory, which has no swap.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use protocol::control::SECRETS_DIR;
use rustix::fs::{Gid, Mode, OFlags, Uid, fchown, openat, renameat};
use rustix::mount::{MountFlags, UnmountFlags, unmount};

use crate::mounts::mount_at;
use crate::user::User;

/// No secret's name has a dot.
const DRAFT: &str = ".new";

/// The filesystem of the secrets. It is reached by a handle, so a value never goes to a disk that a command has put
/// in its place.
struct Store {
    folder: File,
    owner: Option<(Uid, Gid)>,
}

static STORE: Mutex<Option<Store>> = Mutex::new(None);

/// Replaces the files in `SECRETS_DIR` with `secrets`. Only `user` and root can read them.
pub fn deliver(secrets: &[(String, Vec<u8>)], user: Option<&User>) -> Result<()> {
    let mut store = STORE.lock().unwrap_or_else(PoisonError::into_inner);
    if store.take().is_some() {
        let _ = unmount(SECRETS_DIR, UnmountFlags::DETACH);
    }
    if secrets.is_empty() {
        return Ok(());
    }

    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount_at("tmpfs", "secrets", SECRETS_DIR, flags, c"mode=755")?;
    let owner = user.map(|user| (Uid::from_raw(user.uid), Gid::from_raw(user.gid)));
    Ok(store.insert(Store { folder: File::open(SECRETS_DIR)?, owner }).write(secrets)?)
}

/// Gives new values to secrets that were delivered.
pub fn replace(secrets: &[(String, Vec<u8>)]) -> io::Result<()> {
    STORE
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .as_ref()
        .ok_or(io::ErrorKind::NotFound)?
        .write(secrets)
}

impl Store {
    /// A reader gets the old value or the new one, whole.
    fn write(&self, secrets: &[(String, Vec<u8>)]) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        for (name, value) in secrets {
            let mut file = File::from(openat(&self.folder, DRAFT, flags, Mode::RUSR)?);
            let (uid, gid) = self.owner.unzip();
            fchown(&file, uid, gid)?;
            file.write_all(value)?;
            renameat(&self.folder, DRAFT, &self.folder, name)?;
        }
        Ok(())
    }
}
