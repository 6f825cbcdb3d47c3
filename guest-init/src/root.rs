//! The workspace's root: an overlay of its writable disk on its image.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use protocol::control::{UPPER_DIR, WORK_DIR};
use protocol::exec::DiskKind;
use rustix::fs::CWD;
use rustix::mount::{MountFlags, OpenTreeFlags, mount_move, open_tree};

use crate::mounts::{self, mount_at};
use crate::{containers, disks, log, space, volumes};

const IMAGE: &str = "/image";
const WRITABLE: &str = "/writable";
const STAGING: &str = "/volumes";
const ROOT: &str = "/workspace";

/// Handles to what is out of reach once the new root is entered.
struct Hidden {
    image: File,
    writable: File,
    staging: File,
}

static HIDDEN: OnceLock<Hidden> = OnceLock::new();

/// Mounts the two devices, and makes their union the root of every process.
pub fn enter(image: &str, writable: &str, grow_to: Option<u64>) -> Result<()> {
    log::step("mounting the image and the writable disk");
    mount_at("ext4", image, IMAGE, MountFlags::RDONLY, c"")?;
    mount_at("ext4", writable, WRITABLE, MountFlags::empty(), disks::MANAGED_OPTIONS)?;
    fs::create_dir(STAGING)?;
    let hidden =
        Hidden { image: File::open(IMAGE)?, writable: File::open(WRITABLE)?, staging: File::open(STAGING)? };
    if let Some(len) = grow_to {
        log::step(format_args!("growing the writable disk to {len} bytes"));
        disks::grow_filesystem(&hidden.writable, len).context("cannot grow the disk")?;
    }
    let _ = HIDDEN.set(hidden);

    // The root of an overlay takes its owner and mode from the upper layer.
    let upper = format!("{WRITABLE}/{UPPER_DIR}");
    let image_root = fs::metadata(IMAGE)?;
    chown(&upper, Some(image_root.uid()), Some(image_root.gid()))?;
    fs::set_permissions(&upper, image_root.permissions())?;

    // Without redirect_dir and index, renaming an image's folder fails and copy-up breaks its hard links.
    let layers =
        format!("lowerdir={IMAGE},upperdir={upper},workdir={WRITABLE}/{WORK_DIR},redirect_dir=on,index=on");
    log::step("mounting the root");
    mount_at("overlay", "overlay", ROOT, MountFlags::empty(), &CString::new(layers)?)?;

    for point in mounts::TOP_LEVEL {
        let target = format!("{ROOT}{point}");
        make_mount_point(Path::new(&target)).with_context(|| format!("cannot make {point} in the image"))?;
        mount_move(point, &target)?;
    }

    // `pivot_root` does not work on an initramfs, so the new root is mounted over it.
    std::env::set_current_dir(ROOT)?;
    mount_move(".", "/")?;
    chroot(".")?;

    if fs::symlink_metadata("/tmp").is_err() {
        fs::create_dir("/tmp")?;
        fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    }
    // Some programs still read the mounts from here. An image that has its own keeps that.
    let _ = fs::create_dir("/etc");
    let _ = symlink("/proc/mounts", "/etc/mtab");

    space::track("/", DiskKind::Managed);
    containers::remove_runtime_files();
    Ok(())
}

pub fn is_entered() -> bool {
    HIDDEN.get().is_some()
}

/// A folder outside the root, in which volumes are mounted first.
pub fn staging_folder() -> Option<PathBuf> {
    HIDDEN.get().map(|hidden| path_of(&hidden.staging))
}

/// A detached clone of the mount at `path`, without its submounts.
pub fn detached_copy(path: impl AsRef<Path>) -> std::io::Result<OwnedFd> {
    Ok(open_tree(CWD, path.as_ref(), OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
}

/// A path to the folder that `fd` has open, which may be outside the root.
pub fn path_of(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}/.", fd.as_raw_fd()).into()
}

/// The image as it was before the workspace changed it.
pub fn original_image() -> Option<PathBuf> {
    HIDDEN.get().map(|hidden| path_of(&hidden.image))
}

/// The root folder of the writable disk.
pub fn writable_disk() -> Option<&'static File> {
    HIDDEN.get().map(|hidden| &hidden.writable)
}

/// The root folder of each disk that is written to.
fn written_disks() -> impl Iterator<Item = &'static File> {
    writable_disk().into_iter().chain(volumes::written_disks())
}

/// Writes everything out and stops all further writes, which leaves each disk as unmounting would.
pub fn freeze_disks() -> Result<()> {
    written_disks().map(disks::freeze_filesystem).fold(Ok(()), Result::and).context("cannot write out a disk")
}

pub fn sync_disks() -> std::io::Result<()> {
    Ok(written_disks().try_for_each(rustix::fs::syncfs)?)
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
