//! Opens the files of a disk for a machine.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use devices::block::Access;

use super::messages::Disk;
use crate::error::Cannot;
use crate::guest::WRITABLE_SERIAL;
use crate::state::{DiskStack, ROOT_DISK, lock_within};
use crate::{Error, ErrorKind, Result};

/// A machine holds its disks until it has fully exited, which can be a little after its supervisor has.
const OWN_DISK_TIMEOUT: Duration = Duration::from_secs(60);
const SHARED_DISK_TIMEOUT: Duration = Duration::from_secs(2);

impl Disk {
    /// Opens a disk image on the host, which other workspaces may want too.
    pub fn of_file(serial: String, path: &Path, read_only: bool) -> Result<Self> {
        let access = if read_only { Access::ReadOnly } else { Access::Durable };
        Ok(Self {
            serial,
            location: path.display().to_string(),
            file: open_locked(path, read_only, SHARED_DISK_TIMEOUT)?.into(),
            layers: Vec::new(),
            access,
        })
    }

    /// Opens one of a workspace's own disks, in `folder`. Every layer but the top one is opened read-only.
    pub fn of_stack(stack: &DiskStack, folder: &Path) -> Result<Self> {
        let open = |name: &str| match folder.join(name) {
            path if name == stack.top() => open_locked(&path, stack.read_only, OWN_DISK_TIMEOUT),
            path => File::open(&path).cannot(format_args!("open the disk {}", path.display())),
        };
        let layers = stack.layers.iter().map(|layer| Ok((open(&layer.name)?.into(), layer.len)));
        let serial =
            if stack.base == ROOT_DISK { WRITABLE_SERIAL } else { stack.base.trim_end_matches(".ext4") };
        Ok(Self {
            serial: serial.into(),
            location: folder.display().to_string(),
            file: open(&stack.base)?.into(),
            layers: layers.collect::<Result<_>>()?,
            access: if stack.read_only { Access::ReadOnly } else { Access::Durable },
        })
    }
}

/// Opens and locks a disk. The lock goes to the machine with the descriptor, so a disk's writer is its only user.
fn open_locked(path: &Path, read_only: bool, timeout: Duration) -> Result<File> {
    let open = || {
        let file = File::options().read(true).write(!read_only).open(path)?;
        lock_within(&file, read_only, timeout).map(|locked| locked.then_some(file))
    };
    let Some(file) = open().cannot(format_args!("open the disk {}", path.display()))? else {
        let remedy = "Halt the workspace that has it, or mount it read-only in both.";
        return Err(Error::new(
            ErrorKind::Conflict,
            format!("the disk {} is in use", path.display()),
            remedy,
        ));
    };
    Ok(file)
}

/// Waits until no machine can be writing to the disk at `path`, and opens it for reading.
pub fn open_idle_disk(path: &Path) -> Result<File> {
    open_locked(path, true, OWN_DISK_TIMEOUT)
}
