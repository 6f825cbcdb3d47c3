//! The builder's disk for each context, which keeps BuildKit's cache between builds.
//!
//! ```text
//! build-cache/HEX/disk.ext4   the builder's writable disk; the folder's lock is held during a build
//! build-cache/HEX/last.json   what the last build was given, and what it made
//! ```
//!
//! Contexts share nothing, so they build side by side, and a stranger's Dockerfile cannot poison another's cache.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base::{Amount, Digest, ScratchFolder, versioned};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::Cannot;
use crate::launch::Context;
use crate::state::StateDir;
use crate::vm::open_idle_disk;

/// Past this in all, the caches that were used longest ago are removed.
const MAX_BYTES: u64 = 20 << 30;

const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(100);

const DISK: &str = "disk.ext4";
const LAST_BUILD: &str = "last.json";

pub struct Cache {
    folder: PathBuf,
    lock: File,
}

#[derive(Serialize, Deserialize)]
pub struct LastBuild {
    pub inputs: Digest,
    /// The images that it used, by name.
    pub bases: Vec<(String, Digest)>,
    pub image: Digest,
}

fn caches_dir(state: &StateDir) -> PathBuf {
    state.path().join("build-cache")
}

impl Cache {
    /// Waits for any other build of this context. `builder` is the hash of the image that the disk lies over.
    pub fn lock(context: &Context, folder: &Path, builder: Digest) -> Result<Self> {
        // A cache can hold what was made with secrets or addresses that narrower limits do not allow.
        let limits = context.policy.limits().map(ToString::to_string);
        let key = Digest::of(format!("{:?}", (folder, builder.hex(), limits)));
        let folder = caches_dir(&context.state).join(key.hex());

        let mut waiting = None;
        let scratch = loop {
            if let Some(scratch) = ScratchFolder::try_acquire(&folder).cannot("open the build cache")? {
                break scratch;
            }
            let label = "Waiting for another build of this context";
            waiting.get_or_insert_with(|| context.progress.begin(label, Amount::Unknown));
            context.check_not_cancelled()?;
            std::thread::sleep(LOCK_RETRY_INTERVAL);
        };
        let lock = scratch.into_lock_file();
        let _ = lock.set_modified(SystemTime::now());
        Ok(Self { folder, lock })
    }

    /// Puts the cached disk in the place of the `blank` one, or makes that the cached disk.
    pub fn attach(&self, blank: &Path) -> Result<()> {
        let cached = self.folder.join(DISK);
        let is_usable = cached.exists() && was_written_out(&open_idle_disk(&cached)?);
        let (kept, replaced) = if is_usable { (&*cached, blank) } else { (blank, &*cached) };
        let _ = fs::remove_file(replaced);
        fs::hard_link(kept, replaced).cannot("open the build cache")
    }

    pub fn bytes(&self) -> u64 {
        bytes_in(&self.folder)
    }

    pub fn last_build(&self) -> Option<LastBuild> {
        versioned::read(&self.folder.join(LAST_BUILD)).ok()?
    }

    /// Without the record, the next build is only slower.
    pub fn record(&self, build: &LastBuild) {
        let _ = versioned::write_lightly(&self.folder.join(LAST_BUILD), build);
    }

    /// Unlocks it, and brings all the caches within their limit.
    pub fn release(self) {
        drop(self.lock);
        if let Some(parent) = self.folder.parent() {
            trim(parent, MAX_BYTES);
        }
    }
}

/// Whether the last guest shut down. After a power cut, BuildKit can have layers whose files are empty.
fn was_written_out(disk: &File) -> bool {
    /// `s_feature_incompat` in ext4's superblock, and its flag for a journal that needs recovery.
    const INCOMPATIBLE_FEATURES_OFFSET: u64 = 1024 + 0x60;
    const NEEDS_RECOVERY: u8 = 0x4;

    let mut flags = [0];
    disk.read_exact_at(&mut flags, INCOMPATIBLE_FEATURES_OFFSET).is_ok() && flags[0] & NEEDS_RECOVERY == 0
}

/// Removes every cache that no build is using, and returns the bytes that this freed.
pub fn clear_caches(state: &StateDir) -> u64 {
    trim(&caches_dir(state), 0)
}

fn bytes_in(cache: &Path) -> u64 {
    cache.join(DISK).metadata().map_or(0, |disk| disk.blocks() * 512)
}

fn trim(parent: &Path, max_bytes: u64) -> u64 {
    let describe = |entry: fs::DirEntry| {
        Some((entry.metadata().ok()?.modified().ok()?, bytes_in(&entry.path()), entry.path()))
    };
    let mut caches: Vec<_> =
        fs::read_dir(parent).into_iter().flatten().flatten().filter_map(describe).collect();
    caches.sort();

    let total: u64 = caches.iter().map(|(_, bytes, _)| bytes).sum();
    let mut freed = 0;
    for (_, bytes, folder) in caches {
        let is_wanted = bytes > 0 && total - freed <= max_bytes;
        if !is_wanted && let Ok(Some(unused)) = ScratchFolder::try_acquire(&folder) {
            unused.remove();
            freed += bytes;
        }
    }
    freed
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn the_oldest_unused_caches_go_until_the_rest_fit() {
        let parent = tempfile::tempdir().unwrap();
        for (name, age) in ["in-use", "old", "newer", "newest"].into_iter().zip(1..) {
            let folder = parent.path().join(name);
            fs::create_dir(&folder).and_then(|()| fs::write(folder.join(DISK), [1; 64 << 10])).unwrap();
            File::open(folder).unwrap().set_modified(UNIX_EPOCH + Duration::from_secs(age)).unwrap();
        }
        let _held = ScratchFolder::acquire(&parent.path().join("in-use")).unwrap();
        let left = || ["in-use", "old", "newer", "newest"].map(|name| parent.path().join(name).exists());

        assert_eq!((trim(parent.path(), 200 << 10), left()), (64 << 10, [true, false, true, true]));
        assert_eq!((trim(parent.path(), 0), left()), (128 << 10, [true, false, false, false]));
    }
}
