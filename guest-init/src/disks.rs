//! The guest's disks, by their serial numbers. Device names depend on the order of probing, which
//! differs between back ends.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::ioctl::{Setter, Updater, ioctl, opcode};

const TIMEOUT: Duration = Duration::from_secs(10);

/// The block size of every filesystem that the host makes.
const BLOCK: u64 = 4096;

/// Mount options for the filesystems that the host makes. They are sparse, so unused inode tables already read
/// as zeros, and freed blocks can be returned to the host.
pub const MANAGED_OPTIONS: &CStr = c"noinit_itable,no_prefetch_block_bitmaps,discard";

/// Mount options for a disk that the user supplied. There is no `discard`, since its file must keep its space.
pub const ATTACHED_OPTIONS: &CStr = c"noinit_itable,no_prefetch_block_bitmaps";

#[derive(Default)]
pub struct Disks(BTreeMap<String, String>);

impl Disks {
    pub fn find() -> io::Result<Self> {
        let named = |entry: fs::DirEntry| {
            let serial = fs::read_to_string(entry.path().join("serial")).ok()?;
            Some((serial, format!("/dev/{}", entry.file_name().display())))
        };
        Ok(Self(fs::read_dir("/sys/block")?.flatten().filter_map(named).collect()))
    }

    /// The device path of the disk with this serial number.
    ///
    /// After a warm start a disk has size 0 until the kernel handles its configuration interrupt. That interrupt
    /// comes before the host's first message, so this seldom has to wait.
    pub fn path(&self, serial: &str) -> Result<&str> {
        let path = self.0.get(serial).with_context(|| format!("no disk has the serial number {serial}"))?;
        let started = Instant::now();
        while File::open(path)?.seek(SeekFrom::End(0))? == 0 && started.elapsed() < TIMEOUT {
            std::thread::yield_now();
        }
        Ok(path)
    }
}

/// Grows the ext4 that holds `folder` to fill `device`, if that is longer.
pub fn fill_device(folder: &File, device: &str) -> io::Result<()> {
    /// Where the superblock has `s_blocks_count_lo`. No filesystem that the host makes needs the upper half.
    const BLOCK_COUNT_OFFSET: u64 = 1024 + 4;

    let mut device = File::open(device)?;
    let mut count = [0; 4];
    device.read_exact_at(&mut count, BLOCK_COUNT_OFFSET)?;
    let len = device.seek(SeekFrom::End(0))?;
    if len / BLOCK > u32::from_le_bytes(count).into() { grow_filesystem(folder, len) } else { Ok(()) }
}

/// Grows the ext4 that holds `folder` to `len` bytes.
#[expect(unsafe_code, reason = "ext4 is resized by ioctl")]
pub fn grow_filesystem(folder: &File, len: u64) -> io::Result<()> {
    const EXT4_IOC_RESIZE_FS: u32 = opcode::write::<u64>(b'f', 16);
    // SAFETY: this request reads one `u64`.
    Ok(unsafe { ioctl(folder, Setter::<EXT4_IOC_RESIZE_FS, u64>::new(len / BLOCK)) }?)
}

/// Writes out the filesystem that holds `folder`, and blocks every later write to it.
#[expect(unsafe_code, reason = "filesystems are frozen by ioctl")]
pub fn freeze_filesystem(folder: &File) -> io::Result<()> {
    const FIFREEZE: u32 = opcode::read_write::<libc::c_int>(b'X', 119);
    // SAFETY: this request is declared to take one `int`, and ignores it.
    match unsafe { ioctl(folder, Updater::<FIFREEZE, libc::c_int>::new(&mut 0)) } {
        Ok(()) | Err(rustix::io::Errno::BUSY) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
