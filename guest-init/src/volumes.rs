//! What is mounted inside the workspace's root: volumes and in-memory filesystems.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use protocol::control::{Configuration, Tmpfs, Volume};
use protocol::exec::DiskKind;
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MoveMountFlags, mount_remount, move_mount};

use crate::disks::Disks;
use crate::mounts::{self, mount_at};
use crate::user::User;
use crate::{disks, log, ownership, root, space};

/// Handles to the volumes, which stay valid whatever a command mounts over them.
#[derive(Default)]
struct Handles {
    /// The root folder of each disk that is written to.
    written: Vec<File>,
    /// The top of each copied folder, by its disk's serial number.
    folders: Vec<(String, File)>,
}

static HANDLES: OnceLock<Handles> = OnceLock::new();

pub fn written_disks() -> impl Iterator<Item = &'static File> {
    HANDLES.get().into_iter().flat_map(|handles| &handles.written)
}

/// The top of the copied folder on the disk with this serial number.
pub fn copied_folder(disk: &str) -> Option<&'static File> {
    HANDLES.get()?.folders.iter().find(|(serial, _)| serial == disk).map(|(_, top)| top)
}

/// A volume whose whole disk is mounted outside the root. A clone of a part of that mount is then attached inside.
struct StagedVolume<'a> {
    volume: &'a Volume,
    disk_root: PathBuf,
    tree: OwnedFd,
    is_file: bool,
}

impl<'a> StagedVolume<'a> {
    /// Failing to grow the filesystem is an error only with `must_grow`, so that otherwise its files stay reachable.
    fn mount(volume: &'a Volume, device: &str, must_grow: bool) -> Result<Self> {
        let staging = root::staging_folder().context("the root is not mounted")?;
        let disk_root = format!("{}/{}", staging.display(), volume.disk);
        let mountpoint = &volume.mountpoint;
        let (flags, options) = match (volume.read_only, volume.is_managed()) {
            (true, _) => (MountFlags::RDONLY, c""),
            (false, true) => (MountFlags::empty(), disks::MANAGED_OPTIONS),
            (false, false) => (MountFlags::empty(), disks::ATTACHED_OPTIONS),
        };
        let source = format!("{disk_root}/{}", volume.folder);
        let tree = mount_at("ext4", device, &disk_root, flags, options)
            .and_then(|()| Ok(root::detached_copy(&source)?))
            .with_context(|| format!("the disk for {mountpoint} is not a valid ext4 filesystem"))?;

        if volume.is_managed() && !volume.read_only {
            let grown = disks::fill_device(&File::open(&disk_root)?, device);
            match grown.with_context(|| format!("cannot grow the disk for {mountpoint}")) {
                Err(error) if !must_grow => eprintln!("{error:#}"),
                grown => grown?,
            }
        }
        Ok(Self { volume, disk_root: disk_root.into(), tree, is_file: Path::new(&source).is_file() })
    }

    /// The root folder of its disk.
    fn open_disk(&self) -> io::Result<File> {
        File::open(&self.disk_root)
    }

    /// The folder that the volume mounts. For a single-file volume, the folder that holds the file.
    fn open_folder(&self) -> io::Result<File> {
        let mut folder = self.disk_root.join(&self.volume.folder);
        if self.is_file {
            folder.pop();
        }
        File::open(folder)
    }

    fn attach(self, user: &str) -> Result<()> {
        let Volume { mountpoint, is_copied_folder, read_only, .. } = self.volume;
        // If the user is not in the image, each command says so.
        if *is_copied_folder && let Ok(user) = User::look_up(user) {
            ownership::idmap_to_user(&self.tree, &user)
                .with_context(|| format!("cannot give {mountpoint} to its user"))?;
        }

        let made = if self.is_file {
            create_file_mount_point(mountpoint.as_ref())
        } else {
            fs::create_dir_all(mountpoint)
        };
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        made.and_then(|()| Ok(move_mount(&self.tree, "", CWD, mountpoint, flags)?))
            .with_context(|| format!("cannot mount a disk on {mountpoint}"))?;

        if !read_only {
            let kind = if self.volume.is_managed() { DiskKind::Managed } else { DiskKind::Attached };
            space::track(mountpoint, kind);
        }
        Ok(())
    }
}

/// Makes an empty file to mount on, unless the image has something there.
fn create_file_mount_point(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    if !path.exists() {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::create(path)?;
    }
    Ok(())
}

/// This opens every device before anything is attached, since a volume may hide `/dev` or `/proc`.
fn stage_all<'a>(configuration: &'a Configuration, disks: &Disks) -> Result<Vec<StagedVolume<'a>>> {
    let (mut volumes, mut handles) = (Vec::new(), Handles::default());
    for volume in &configuration.volumes {
        log::step(format_args!("mounting {} for {}", volume.disk, volume.mountpoint));
        let staged = StagedVolume::mount(volume, disks.path(&volume.disk)?, configuration.grow_to.is_some())?;
        if !volume.read_only {
            handles.written.push(staged.open_disk()?);
        }
        if volume.is_copied_folder {
            handles.folders.push((volume.disk.clone(), staged.open_folder()?));
        }
        volumes.push(staged);
    }
    let _ = HANDLES.set(handles);
    Ok(volumes)
}

/// Mounts everything in the order of its path, so that nothing hides what is mounted inside it.
pub fn mount_all(configuration: &Configuration, disks: &Disks) -> Result<()> {
    let volumes = stage_all(configuration, disks)?;
    let mut in_memory: Vec<_> = configuration.extras.tmpfs.iter().collect();
    in_memory.sort_by_key(|tmpfs| Path::new(&tmpfs.mountpoint));
    let mut in_memory = in_memory.into_iter().peekable();
    for staged in volumes {
        let mountpoint = Path::new(&staged.volume.mountpoint);
        while let Some(tmpfs) = in_memory.next_if(|tmpfs| Path::new(&tmpfs.mountpoint) < mountpoint) {
            mount_tmpfs(tmpfs)?;
        }
        staged.attach(&configuration.user)?;
    }
    in_memory.try_for_each(mount_tmpfs)?;

    if let Some(size) = configuration.extras.shm_size {
        mount_remount(mounts::SHARED_MEMORY, MountFlags::NOSUID | MountFlags::NODEV, format!("size={size}"))
            .context("cannot set the size of /dev/shm")?;
    }
    space::track(mounts::SHARED_MEMORY, DiskKind::SharedMemory);
    Ok(())
}

fn mount_tmpfs(tmpfs: &Tmpfs) -> Result<()> {
    let mut flags = MountFlags::empty();
    flags.set(MountFlags::RDONLY, tmpfs.read_only);
    flags.set(MountFlags::NOEXEC, !tmpfs.allows_exec);
    flags.set(MountFlags::NOSUID, !tmpfs.allows_suid);
    flags.set(MountFlags::NODEV, !tmpfs.allows_devices);
    mount_at("tmpfs", "tmpfs", &tmpfs.mountpoint, flags, &CString::new(&*tmpfs.options)?)?;
    if !tmpfs.read_only {
        space::track(&tmpfs.mountpoint, DiskKind::Tmpfs);
    }
    Ok(())
}
