//! Where workspaces are in the state directory.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use base::LockedFolder;

use super::WorkspaceDir;
use crate::Result;
use crate::config::checked_name;
use crate::error::Cannot;

const KEPT: &str = "workspaces";
pub const TEMPORARY: &str = "runs";

/// The folder that holds all of a host's kernels, images and workspaces.
#[derive(Debug, Clone)]
pub struct StateDir(PathBuf);

impl StateDir {
    /// Creates the folder if need be, and removes the files of runs whose owners were killed.
    pub fn open(path: PathBuf) -> Result<Self> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        created.cannot(format_args!("create the state directory {}", path.display()))?;

        let state = Self(path);
        LockedFolder::collect_abandoned(&state.runs_dir());
        Ok(state)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn runs_dir(&self) -> PathBuf {
        self.path().join(TEMPORARY)
    }

    /// A path under `runs/` that is no workspace's name, and is collected like a run's.
    pub fn scratch_path(&self) -> PathBuf {
        self.runs_dir().join(format!(".{}", base::text::random_id()))
    }

    /// A folder at such a path, for what other users must not read.
    pub fn private_scratch(&self) -> Result<LockedFolder> {
        let close = |scratch: LockedFolder| {
            fs::set_permissions(scratch.path(), PermissionsExt::from_mode(0o700)).map(|()| scratch)
        };
        LockedFolder::acquire(&self.scratch_path()).and_then(close).cannot("make a scratch folder")
    }

    /// A rename makes the folder vanish at once. A disk too full for that has its files removed in place.
    /// `owner` is its lock, if it has one.
    pub fn remove_whole(&self, path: &Path, owner: Option<File>) -> Result<()> {
        let doomed = self.scratch_path();
        match (fs::create_dir_all(self.runs_dir()).and_then(|()| fs::rename(path, &doomed)), owner) {
            (Ok(()), Some(owner)) => drop(LockedFolder::adopt(doomed, owner)),
            (Ok(()), None) => drop(LockedFolder::try_acquire(&doomed)),
            (Err(_), _owner) => fs::remove_dir_all(path).cannot(format_args!("remove {}", path.display()))?,
        }
        Ok(())
    }

    pub fn kept_dir(&self) -> PathBuf {
        self.path().join(KEPT)
    }

    /// Where the workspace called `name` is, or would be, if it is kept.
    pub fn kept_folder(&self, name: &str) -> WorkspaceDir {
        WorkspaceDir::at(self.kept_dir().join(name))
    }

    /// The folder of a kept workspace, or else of a run.
    pub fn locate(&self, name: &str) -> Result<WorkspaceDir> {
        let (kept, run) = (self.kept_folder(name), WorkspaceDir::at(self.runs_dir().join(name)));
        match kept.path().exists() {
            true => Ok(kept),
            false => run.record().is_ok().then_some(run).ok_or_else(|| kept.absent()),
        }
    }

    /// The folders of all workspaces and runs, by name.
    pub fn folders(&self) -> io::Result<Vec<WorkspaceDir>> {
        let mut folders = Vec::new();
        for parent in [KEPT, TEMPORARY] {
            match fs::read_dir(self.path().join(parent)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                entries => entries?
                    .try_for_each(|entry| entry.map(|entry| folders.push(WorkspaceDir::at(entry.path()))))?,
            }
        }
        folders.retain(|folder| checked_name("", folder.name()).is_ok() && folder.path().is_dir());
        folders.sort_by_cached_key(|folder| folder.name().to_owned());
        Ok(folders)
    }
}
