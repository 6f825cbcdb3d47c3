//! New writable disks. Formatting one takes time in proportion to its size, so those of the preset
//! sizes are formatted once, under `blanks/`, and then copied.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use protocol::control::{UPPER_DIR, WORK_DIR};
use rustix::fs::{SeekFrom, seek};

use super::state_dir::StateDir;
use crate::Result;
use crate::config::Profile;
use crate::error::Cannot;

/// The mtime of a cached blank disk, as time since the epoch. Any other mtime means that it was written to.
const BLANK_MTIME: Duration = Duration::from_secs(1 << 30);

impl StateDir {
    pub fn format_disk(&self, path: &Path, size_mib: u32) -> Result<()> {
        let blank = self.path().join(format!("blanks/{size_mib}.ext4"));
        let is_unmodified = |file: &File| {
            file.metadata().and_then(|file| file.modified()).ok() == Some(UNIX_EPOCH + BLANK_MTIME)
        };
        // Where holes cannot be found, a copy would write every zero.
        let has_holes =
            |file: &File| seek(file, SeekFrom::Hole(0)).is_ok_and(|hole| hole < u64::from(size_mib) << 20);
        if let Ok(blank) = File::open(&blank)
            && is_unmodified(&blank)
            && has_holes(&blank)
        {
            return copy_sparse(&blank, path).cannot(format_args!("write {}", path.display()));
        }

        let disk = rootfs::format_overlay_disk(path, size_mib, UPPER_DIR, WORK_DIR)?;
        if has_holes(&disk) && Profile::all().iter().any(|profile| profile.resources().disk_mib == size_mib) {
            let temp_path = path.with_extension("blank");
            if cache_blank(&disk, &temp_path, &blank).is_err() {
                let _ = fs::remove_file(&temp_path);
            }
        }
        Ok(())
    }
}

/// Copies a newly formatted `disk` to `temp_path`, and renames that to `blank` once it is synced.
fn cache_blank(disk: &File, temp_path: &Path, blank: &Path) -> io::Result<()> {
    copy_sparse(disk, temp_path)?;
    let file = File::open(temp_path)?;
    file.set_modified(UNIX_EPOCH + BLANK_MTIME)?;
    file.sync_all()?;
    drop(file);

    if let Some(parent) = blank.parent() {
        fs::create_dir_all(parent)?;
    }
    fs::rename(temp_path, blank)
}

/// Copies `source` to a new file, preserving holes. Where the filesystem can, the kernel shares the data instead.
pub fn copy_sparse(source: &File, path: &Path) -> io::Result<()> {
    let mut copy = File::create_new(path)?;
    copy.set_len(source.metadata()?.len())?;

    let mut offset = 0;
    loop {
        let start = match seek(source, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            found => found?,
        };
        offset = seek(source, SeekFrom::Hole(start))?;
        seek(source, SeekFrom::Start(start))?;
        seek(&copy, SeekFrom::Start(start))?;
        io::copy(&mut source.take(offset - start), &mut copy)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_the_same_disk_and_a_damaged_blank_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::open(folder.path().into()).unwrap();
        let start = |path: &Path| {
            let mut bytes = Vec::new();
            File::open(path).unwrap().take(64 << 20).read_to_end(&mut bytes).map(|_| bytes).unwrap()
        };
        let format = |name: &str| {
            state
                .format_disk(&folder.path().join(name), 512)
                .map(|()| start(&folder.path().join(name)))
                .unwrap()
        };
        let (first, blank) = (format("first"), folder.path().join("blanks/512.ext4"));
        assert!(format("copied") == first);
        io::Write::write_all(&mut File::options().write(true).open(&blank).unwrap(), &[1; 2048]).unwrap();
        assert!(format("again") == first && start(&blank) == first);
    }
}
