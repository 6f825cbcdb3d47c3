//! New writable disks. Formatting one takes time in proportion to its size, so those of the preset
//! sizes are formatted once, under `blanks/`, and then copied.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use protocol::control::{UPPER_DIR, WORK_DIR};
use rustix::fs::{SeekFrom, seek};

use super::sparse::copy_sparse;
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
