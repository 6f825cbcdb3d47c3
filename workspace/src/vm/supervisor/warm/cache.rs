//! The folder of saved guests. Anything in it can be deleted at any time.
//!
//! ```text
//! SHAPE/            a blank guest
//! SHAPE-IMAGE-KEY/  an image guest, with a hard link to the memory of its blank one
//! wanted            the image guests that were lately wanted once
//! *.new, *.old      an entry that is being made or removed
//! ```

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use base::text::random_id;
use base::{Digest, ScratchFolder};
use devices::block::Access;
use serde::Serialize;

use crate::Result;
use crate::error::Cannot;
use crate::state::{SavedMachine, Stamp};
use crate::vm::messages::Launch;

/// The least recently used entries are removed when the cache exceeds any of these.
const MAX_BLANK_GUESTS: usize = 8;
const MAX_IMAGE_GUESTS: usize = 64;
const MAX_BYTES: u64 = 2 << 30;

const WANTED: &str = "wanted";

/// Where one saved guest is, or would be.
pub struct Entry(PathBuf);

fn short_hash(key: &impl Serialize) -> io::Result<String> {
    Ok(format!("{:.32}", Digest::of(serde_json::to_vec(key)?).hex()))
}

fn image_part(image: Digest) -> String {
    format!("-{:.12}-", image.hex())
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn paths_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Entry {
    /// The entry of the blank guest with the CPUs, memory and devices of `launch`.
    pub fn of_shape(cache: &Path, launch: &Launch) -> io::Result<Self> {
        let disks: Vec<_> =
            launch.disks.iter().map(|disk| (&disk.serial, disk.access == Access::ReadOnly)).collect();
        let key = (
            // A restart may bring new microcode or another hypervisor, and may have lost what was never synced.
            base::os::host::boot_id()?,
            // A host can mark its TSC as unstable while it runs.
            #[cfg(target_arch = "x86_64")]
            base::os::host::has_stable_tsc(),
            Stamp::of(&fs::metadata(base::os::process::own_program()?)?),
            Stamp::of(&launch.kernel.to_file()?.metadata()?),
            (launch.resources.cpus, launch.resources.memory_mib, launch.configuration.network, disks),
            &launch.devices,
        );
        Ok(Self(cache.join(short_hash(&key)?)))
    }

    /// The entry of the guest of this shape that has mounted the image and the blank disk of `launch`.
    pub fn with_image(&self, image: Digest, launch: &Launch) -> io::Result<Self> {
        // Blank disks differ by their size, and by the release that formatted them.
        let mut superblock = [0; 1024];
        launch.disks[1].file.to_file()?.read_exact_at(&mut superblock, 1024)?;
        let key = (Stamp::of(&launch.disks[0].file.to_file()?.metadata()?), Digest::of(superblock));
        Ok(Self(self.0.with_file_name(format!(
            "{}{}{}",
            name_of(&self.0),
            image_part(image),
            short_hash(&key)?
        ))))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    fn cache(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    /// Opens the saved guest, if there is one. A damaged one is removed, with a notice.
    pub fn open(&self, notify: &mut dyn FnMut(String)) -> Option<SavedMachine> {
        let folder = File::open(&self.0).ok()?;
        let opened = SavedMachine::open(&self.0, &self.0);
        let inode = |found: io::Result<fs::Metadata>| found.ok().map(|found| found.ino());
        match &opened {
            Ok(_) => _ = folder.set_modified(SystemTime::now()),
            // If it is no longer the same folder, another process has removed or replaced it meanwhile.
            Err(error) if inode(folder.metadata()) == inode(self.0.metadata()) => {
                self.discard_as_damaged(error, notify)
            }
            Err(_) => {}
        }
        opened.ok()
    }

    pub fn discard_as_damaged(&self, cause: &dyn std::error::Error, notify: &mut dyn FnMut(String)) {
        notify(format!("a saved guest was damaged, and will be replaced: {cause}"));
        discard_shape(&self.0);
    }

    /// Has `save` fill an empty folder, and makes that the entry. Returns `None` while another process is doing so.
    pub fn fill(&self, save: impl FnOnce(&Path) -> Result<()>) -> Result<Option<SavedMachine>> {
        let draft = ScratchFolder::try_acquire(&self.0.with_extension("new")).cannot("create a folder")?;
        let Some(draft) = draft else { return Ok(None) };
        for leftover in paths_in(draft.path()) {
            let _ = fs::remove_file(leftover);
        }
        save(draft.path())?;
        let saved = SavedMachine::open(draft.path(), draft.path())?;

        discard(&self.0);
        fs::rename(draft.path(), &self.0).cannot("move the snapshot into place")?;
        drop(draft.into_lock_file());
        trim(self.cache());
        Ok(Some(saved))
    }

    /// Notes that this entry is missing, and returns whether it was noted before. Only as many are remembered as the
    /// cache holds, so a long round of images does not save guests that would be gone by their next turn.
    pub fn was_wanted_before(&self) -> bool {
        let list = self.cache().join(WANTED);
        let text = fs::read_to_string(&list).unwrap_or_default();
        let (same, mut names): (Vec<_>, Vec<_>) = text.lines().partition(|name| *name == name_of(&self.0));
        if same.is_empty() {
            names.insert(0, name_of(&self.0));
            names.truncate(MAX_IMAGE_GUESTS);
        }
        // Of two writers at once, one may lose its note. Its guest is then saved a run later.
        let _ = fs::write(list, names.join("\n"));
        !same.is_empty()
    }
}

/// Removes an entry in one step. Guests that were restored from it keep what they have mapped.
fn discard(entry: &Path) {
    let trash = entry.with_file_name(format!("{}.old", random_id()));
    let _ = fs::remove_dir_all(if fs::rename(entry, &trash).is_ok() { &trash } else { entry });
}

fn discard_where(cache: &Path, matches: impl Fn(&str) -> bool) {
    paths_in(cache)
        .filter(|path| path.extension().is_none() && matches(name_of(path)))
        .for_each(|path| discard(&path));
}

/// Removes `entry` and all others of its shape, since they share the memory of one blank guest.
pub fn discard_shape(entry: &Path) {
    let shape = name_of(entry).split('-').next();
    discard_where(entry.parent().unwrap_or(entry), |name| name.split('-').next() == shape);
}

/// Removes the guests that have mounted `image`.
pub fn discard_image(cache: &Path, image: Digest) {
    discard_where(cache, |name| name.contains(&image_part(image)));
}

fn trim(cache: &Path) {
    let (drafts, mut entries): (Vec<_>, Vec<_>) =
        paths_in(cache).filter(|path| path.is_dir()).partition(|path| path.extension().is_some());
    for draft in &drafts {
        // Dropping the lock removes a draft that its supervisor has abandoned.
        drop(ScratchFolder::try_acquire(draft));
    }

    entries.sort_by_cached_key(|entry| Reverse(entry.metadata().and_then(|entry| entry.modified()).ok()));
    let (mut blank_guests, mut image_guests, mut bytes) = (0, 0, 0);
    let mut counted_files = HashSet::new();
    for (rank, entry) in entries.iter().enumerate() {
        let (count, limit) = match name_of(entry).contains('-') {
            true => (&mut image_guests, MAX_IMAGE_GUESTS),
            false => (&mut blank_guests, MAX_BLANK_GUESTS),
        };
        *count += 1;
        let files = paths_in(entry).filter_map(|path| path.metadata().ok());
        bytes += files.filter(|file| counted_files.insert(file.ino())).map(|file| file.len()).sum::<u64>();
        if *count > limit || rank > 0 && bytes > MAX_BYTES {
            discard(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn hundreds_of_images_leave_only_the_newest_and_count_shared_memory_once() {
        let cache = tempfile::tempdir().unwrap();
        let blank = cache.path().join("shape");
        fs::create_dir(&blank).and_then(|()| File::create(blank.join("memory"))?.set_len(1 << 30)).unwrap();
        for number in 100..400 {
            let entry = cache.path().join(format!("shape-{number}-key"));
            fs::create_dir(&entry)
                .and_then(|()| fs::hard_link(blank.join("memory"), entry.join("memory")))
                .unwrap();
            File::open(entry).unwrap().set_modified(UNIX_EPOCH + Duration::from_secs(number)).unwrap();
        }
        let left = || {
            let mut names = Vec::from_iter(paths_in(cache.path()).map(|path| name_of(&path).to_owned()));
            names.sort();
            names
        };
        trim(cache.path());
        assert_eq!((left().len(), &*left()[0], &*left()[1]), (65, "shape", "shape-336-key"));

        File::create(cache.path().join("shape-390-key/own")).unwrap().set_len(MAX_BYTES).unwrap();
        File::open(cache.path().join("shape-390-key")).unwrap().set_modified(UNIX_EPOCH).unwrap();
        trim(cache.path());
        assert_eq!(left().len(), 64);
        discard_shape(&cache.path().join("shape-399-key"));
        assert!(left().is_empty());
    }

    #[test]
    fn only_an_image_that_comes_again_soon_is_saved() {
        let cache = tempfile::tempdir().unwrap();
        let wants = |number: usize| Entry(cache.path().join(format!("shape-{number}"))).was_wanted_before();
        assert_eq!([0, 1, 0, 1, 0].map(wants), [false, false, true, true, false]);
        assert!(!(1..300).chain(0..300).any(wants));
    }
}
