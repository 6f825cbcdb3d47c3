//! Gives container engines plain ext4 for their layers, since overlayfs cannot be its own upper layer.
//!
//! The folders are on the writable disk, beside the root's upper layer. They are saved and forked with that disk,
//! and like volumes they are left out of a committed image.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, statat};
use rustix::mount::{MoveMountFlags, move_mount};

use super::{ENGINES, Engine};
use crate::root;

/// The folder of the writable disk that holds every engine's storage.
const STORAGE_DIR: &str = "containers";

/// Whether this engine has been prepared for, in this boot or an earlier one.
pub fn was_provided(engine: &Engine) -> bool {
    let Some(disk) = root::writable_disk() else { return false };
    engine
        .storage
        .iter()
        .any(|(_, name)| statat(disk, format!("{STORAGE_DIR}/{name}"), AtFlags::empty()).is_ok())
}

/// `/run` is on the disk, and a process ID from the last boot would keep an engine from starting. This must come
/// before any volume is mounted.
pub fn remove_runtime_files() {
    for name in ENGINES.iter().filter(|engine| was_provided(engine)).flat_map(|engine| engine.runtime_files) {
        for path in ["/run", "/var/run"].map(|folder| Path::new(folder).join(name)) {
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
    }
}

/// At boot, mounts what an earlier boot has stored, so that copies reach it too.
pub fn mount_existing_storage() {
    ENGINES.iter().filter(|engine| was_provided(engine)).for_each(provide);
}

/// If this fails, the engine falls back to a slower driver, or says what is wrong.
pub fn provide(engine: &Engine) {
    static MOUNTING: Mutex<()> = Mutex::new(());
    let _mounting = MOUNTING.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(disk) = root::writable_disk().map(root::path_of) else { return };
    for (mountpoint, name) in engine.storage {
        let _ = mount(&disk.join(STORAGE_DIR).join(name), mountpoint);
    }
}

/// Leaves alone a folder that is on a volume or already mounted, or that has files which the mount would hide.
fn mount(source: &Path, mountpoint: &str) -> io::Result<()> {
    fs::create_dir_all(source)?;
    fs::create_dir_all(mountpoint)?;
    let is_on_root = fs::metadata(mountpoint)?.dev() == fs::metadata("/")?.dev();
    let is_unused = fs::read_dir(source)?.next().is_none();
    if !is_on_root || is_unused && fs::read_dir(mountpoint)?.next().is_some() {
        return Ok(());
    }

    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(move_mount(root::detached_copy(source)?, "", CWD, mountpoint, flags)?)
}
