//! The workspace's root: an overlay of its writable disk on its image.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use protocol::control::{Configuration, UPPER_DIR, WORK_DIR};
use protocol::exec::DiskKind;
use rustix::fs::CWD;
use rustix::mount::{MountFlags, OpenTreeFlags, mount_move, open_tree};

use crate::disks::{self, Disks};
use crate::mounts::{self, mount_at};
use crate::volumes::{self, StagedVolume};
use crate::{containers, log, space};

const IMAGE: &str = "/image";
const WRITABLE: &str = "/writable";
const ROOT: &str = "/workspace";

/// Handles to the mounts that are out of reach once the new root is entered.
struct Hidden {
    image: File,
    /// The root folder of each disk that is written to.
    written: Vec<File>,
    /// The top of each copied folder, by its disk's serial number.
    folders: Vec<(String, File)>,
}

static HIDDEN: OnceLock<Hidden> = OnceLock::new();

/// Mounts the disks, and makes their union the root of every process.
pub fn enter(configuration: &Configuration, disks: &Disks) -> Result<()> {
    let disk = |serial| disks.path(serial);
    log::step("mounting the image and the writable disk");
    mount_at("ext4", disk(&configuration.image_disk)?, IMAGE, MountFlags::RDONLY, c"")?;
    mount_at(
        "ext4",
        disk(&configuration.writable_disk)?,
        WRITABLE,
        MountFlags::empty(),
        disks::MANAGED_OPTIONS,
    )?;
    let mut hidden =
        Hidden { image: File::open(IMAGE)?, written: vec![File::open(WRITABLE)?], folders: Vec::new() };
    if let Some(len) = configuration.grow_to {
        log::step(format_args!("growing the writable disk to {len} bytes"));
        disks::grow_filesystem(&hidden.written[0], len).context("cannot grow the disk")?;
    }

    let mut volumes = Vec::new();
    for volume in &configuration.volumes {
        log::step(format_args!("mounting {} for {}", volume.disk, volume.mountpoint));
        let staged = StagedVolume::mount(volume, disk(&volume.disk)?, configuration.grow_to.is_some())?;
        if !volume.read_only {
            hidden.written.push(staged.open_disk()?);
        }
        if volume.is_copied_folder {
            hidden.folders.push((volume.disk.clone(), staged.open_folder()?));
        }
        volumes.push(staged);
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
    volumes::mount_all(volumes, configuration)?;
    containers::mount_existing_storage();
    Ok(())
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
    HIDDEN.get().map(|hidden| &hidden.written[0])
}

/// The top of the copied folder on the disk with this serial number.
pub fn copied_folder(disk: &str) -> Option<&'static File> {
    HIDDEN.get()?.folders.iter().find(|(serial, _)| serial == disk).map(|(_, top)| top)
}

/// Writes everything out and stops all further writes, which leaves each disk as unmounting would.
pub fn freeze_disks() -> Result<()> {
    let disks = HIDDEN.get().into_iter().flat_map(|hidden| &hidden.written);
    disks.map(disks::freeze_filesystem).fold(Ok(()), Result::and).context("cannot write out a disk")
}

pub fn sync_disks() -> std::io::Result<()> {
    Ok(HIDDEN.get().into_iter().flat_map(|hidden| &hidden.written).try_for_each(rustix::fs::syncfs)?)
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
