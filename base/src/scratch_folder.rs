//! A folder that belongs to one process at a time.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A scratch folder, held by a file lock and removed when dropped. If its owner is killed the lock
/// lapses, and the next owner finds whatever was left.
#[derive(Debug)]
pub struct ScratchFolder {
    path: PathBuf,
    /// Absent once the folder has been given away.
    lock: Option<File>,
}

impl ScratchFolder {
    /// Creates or adopts the folder, waiting for any other owner to finish.
    pub fn acquire(path: &Path) -> io::Result<Self> {
        Self::claim(path, File::lock)
    }

    /// Creates or adopts the folder, unless another process holds it.
    pub fn try_acquire(path: &Path) -> io::Result<Option<Self>> {
        match Self::claim(path, |folder| folder.try_lock().map_err(TryLockError::into)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            result => result.map(Some),
        }
    }

    fn claim(path: &Path, lock: impl Fn(&File) -> io::Result<()>) -> io::Result<Self> {
        let attempt = || {
            let folder = File::open(path)?;
            lock(&folder)?;
            Ok((folder.metadata()?.ino() == fs::metadata(path)?.ino()).then_some(folder))
        };
        let is_in_the_way = |path: &Path| path.is_file() || path.is_symlink() && !path.is_dir();
        // At any step before we hold the lock, the last owner may remove the folder.
        loop {
            match fs::create_dir_all(path) {
                Err(error)
                    if error.kind() == ErrorKind::AlreadyExists && !path.ancestors().any(is_in_the_way) => {}
                result => result?,
            }
            match attempt() {
                Ok(Some(folder)) => return Ok(Self::adopt(path.to_owned(), folder)),
                Err(error) if io::Error::kind(&error) != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }

    /// Removes the folders in `parent` whose owners have died.
    pub fn collect_abandoned(parent: &Path) {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            drop(Self::try_acquire(&entry.path()));
        }
    }

    /// Takes over a folder that [`into_lock_file`](Self::into_lock_file) left.
    pub fn adopt(path: PathBuf, lock: File) -> Self {
        Self { path, lock: Some(lock) }
    }

    /// Leaves the folder in place, held for as long as the file is open in any process.
    pub fn into_lock_file(mut self) -> File {
        self.lock.take().expect("it is taken only here")
    }

    /// Another hold on the lock, which does not remove the folder.
    pub fn share(&self) -> io::Result<File> {
        self.lock.as_ref().ok_or(ErrorKind::NotFound)?.try_clone()
    }

    /// Removes the folder and all that is in it, as dropping this does.
    pub fn remove(self) {}

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        // What cannot be removed now is found by the next owner.
        let _ = self.lock.as_ref().map(|_| fs::remove_dir_all(&self.path));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_abandoned_folders_are_collected() {
        let parent = tempfile::tempdir().unwrap();
        let held = ScratchFolder::acquire(&parent.path().join("held")).unwrap();
        fs::create_dir_all(parent.path().join("abandoned/file")).unwrap();
        assert!(ScratchFolder::try_acquire(held.path()).unwrap().is_none());
        ScratchFolder::collect_abandoned(parent.path());
        let names: Vec<_> = fs::read_dir(&parent).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["held"]);
    }

    #[test]
    fn a_broken_link_above_it_is_an_error() {
        let parent = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("absent", parent.path().join("link")).unwrap();
        assert!(ScratchFolder::acquire(&parent.path().join("link/folder")).is_err());
    }

    #[test]
    fn racing_owners_never_overlap() {
        let parent = tempfile::tempdir().unwrap();
        let own = || {
            for _ in 0..200 {
                let folder = ScratchFolder::acquire(&parent.path().join("shared")).unwrap();
                File::create_new(folder.path().join("mine")).unwrap();
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(own))));
    }
}
