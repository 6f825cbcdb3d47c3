//! The workspace's root: its writable disk laid over its image.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, chroot};
use std::path::Path;

use anyhow::{Context, Result};
use protocol::control::{UPPER_DIR, WORK_DIR};
use rustix::mount::{MountFlags, mount_move};

use crate::mounts::{self, mount_at};

const IMAGE: &str = "/image";
const WRITABLE: &str = "/writable";
const ROOT: &str = "/workspace";

/// Mounts the disks with these serial numbers, and makes their union the root of every process.
pub fn enter(image_serial: &str, writable_serial: &str) -> Result<()> {
    let disks = disks_by_serial()?;
    let disk = |serial| disks.get(serial).with_context(|| format!("no disk has the serial number {serial}"));
    mount_at("ext4", disk(image_serial)?, IMAGE, MountFlags::RDONLY, c"")?;
    // The disk is sparse, so its unused inode tables read as zeros already.
    mount_at(
        "ext4",
        disk(writable_serial)?,
        WRITABLE,
        MountFlags::empty(),
        c"noinit_itable,no_prefetch_block_bitmaps",
    )?;

    // The root of an overlay takes its owner and mode from the upper layer.
    let upper = format!("{WRITABLE}/{UPPER_DIR}");
    let image_root = fs::metadata(IMAGE)?;
    chown(&upper, Some(image_root.uid()), Some(image_root.gid()))?;
    fs::set_permissions(&upper, image_root.permissions())?;

    // Without redirect_dir and index, renaming an image's folder fails and its hard links come apart.
    let layers =
        format!("lowerdir={IMAGE},upperdir={upper},workdir={WRITABLE}/{WORK_DIR},redirect_dir=on,index=on");
    mount_at("overlay", "overlay", ROOT, MountFlags::empty(), &CString::new(layers)?)?;

    for point in mounts::TOP_LEVEL {
        let target = format!("{ROOT}{point}");
        make_mount_point(Path::new(&target)).with_context(|| format!("cannot make {point} in the image"))?;
        mount_move(point, &target)?;
    }
    // An initramfs cannot be pivoted away from, only covered.
    std::env::set_current_dir(ROOT)?;
    mount_move(".", "/")?;
    chroot(".")?;

    if fs::symlink_metadata("/tmp").is_err() {
        fs::create_dir("/tmp")?;
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    Ok(())
}

/// Device names depend on the order of probing, which differs between back ends.
fn disks_by_serial() -> Result<BTreeMap<String, String>> {
    let mut disks = BTreeMap::new();
    for entry in fs::read_dir("/sys/block")? {
        let entry = entry?;
        if let Ok(serial) = fs::read_to_string(entry.path().join("serial")) {
            disks.insert(serial, format!("/dev/{}", entry.file_name().display()));
        }
    }
    Ok(disks)
}

/// Replaces whatever else the image has at `path`, so that a mount never follows its symlink.
fn make_mount_point(path: &Path) -> std::io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => return Ok(()),
        Ok(_) => fs::remove_file(path)?,
        Err(_) => {}
    }
    fs::create_dir(path)
}
