//! SHA-256 of large files, remembered for as long as a file stays as it was.

use std::fs::{File, Metadata};
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base::{Digest, versioned};
use serde::{Deserialize, Serialize};

/// Timestamps are coarse. A file that changed this recently could change again and keep its stamp.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// The metadata that identifies a version of a file. Any write changes it: even a forged mtime moves the ctime.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    device: u64,
    inode: u64,
    len: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

#[derive(Serialize, Deserialize)]
struct CachedHash {
    stamp: Stamp,
    sha256: Digest,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        let (modified, changed) = ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()));
        Self { device: file.dev(), inode: file.ino(), len: file.len(), modified, changed }
    }

    fn has_settled(&self, now: SystemTime) -> bool {
        let changed = UNIX_EPOCH + Duration::new(self.changed.0.unsigned_abs(), self.changed.1 as u32);
        changed + SETTLING_TIME <= now
    }
}

/// Hashes the whole of `file`, and leaves it rewound.
pub fn hash_file(mut file: &File) -> io::Result<Digest> {
    file.rewind()?;
    let (digest, _) = Digest::copy(file, io::sink())?;
    file.rewind()?;
    Ok(digest)
}

/// Returns the hash that is stored in the file `cache` if `file` is unchanged, and otherwise hashes it again.
pub fn hash_if_changed(file: &File, cache: &Path) -> io::Result<Digest> {
    hash_as_of(SystemTime::now(), file, cache)
}

fn hash_as_of(now: SystemTime, file: &File, cache: &Path) -> io::Result<Digest> {
    let stamp = Stamp::of(&file.metadata()?);
    // The cache only saves time, so a failure to read or write it is ignored.
    if let Ok(Some(cached)) = versioned::read::<CachedHash>(cache)
        && cached.stamp == stamp
    {
        return Ok(cached.sha256);
    }

    let sha256 = hash_file(file)?;
    if stamp.has_settled(now) {
        let _ = versioned::replace(cache, &CachedHash { stamp, sha256 });
    }
    Ok(sha256)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_file_is_read_again_only_when_it_has_changed() {
        let folder = tempfile::tempdir().unwrap();
        let file = tempfile::tempfile().unwrap();
        let cache = folder.path().join("cache");
        file.write_all_at(b"one", 0).unwrap();
        let written = file.metadata().unwrap().modified().unwrap();
        assert_eq!(hash_as_of(written, &file, &cache).unwrap(), Digest::of("one"));
        assert!(!cache.exists(), "a file that has just changed is not remembered");

        let later = written + 2 * SETTLING_TIME;
        hash_as_of(later, &file, &cache).unwrap();
        let planted =
            CachedHash { sha256: Digest::of("cached"), ..versioned::read(&cache).unwrap().unwrap() };
        versioned::write(&cache, &planted).unwrap();
        assert_eq!(hash_as_of(later, &file, &cache).unwrap(), Digest::of("cached"));

        while Stamp::of(&file.metadata().unwrap()) == planted.stamp {
            file.write_all_at(b"two", 0).unwrap();
            file.set_modified(written).unwrap();
        }
        assert_eq!(hash_as_of(later, &file, &cache).unwrap(), Digest::of("two"));
    }
}
