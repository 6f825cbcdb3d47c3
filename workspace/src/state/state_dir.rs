//! Where workspaces are in the state directory.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use base::ScratchFolder;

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
        ScratchFolder::collect_abandoned(&state.runs_dir());
        Ok(state)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The cache of saved guests.
    pub fn warm_dir(&self) -> PathBuf {
        self.path().join("warm")
    }

    pub fn runs_dir(&self) -> PathBuf {
        self.path().join(TEMPORARY)
    }

    /// A path under `runs/` that is no workspace's name, and is collected like a run's.
    pub fn scratch_path(&self) -> PathBuf {
        self.runs_dir().join(format!(".{}", base::text::random_id()))
    }

    /// Creates a locked folder at a [`scratch_path`](Self::scratch_path), which other users cannot read.
    pub fn private_scratch(&self) -> Result<ScratchFolder> {
        let make_private = |scratch: ScratchFolder| {
            fs::set_permissions(scratch.path(), PermissionsExt::from_mode(0o700)).map(|()| scratch)
        };
        ScratchFolder::acquire(&self.scratch_path()).and_then(make_private).cannot("make a scratch folder")
    }

    /// Removes a folder atomically, by renaming it under `runs/` first. If that fails, as on a full disk, its files
    /// are removed in place. `owner` is its lock, if it has one.
    pub fn remove_atomically(&self, path: &Path, owner: Option<File>) -> Result<()> {
        let trash = self.scratch_path();
        let renamed = fs::create_dir_all(self.runs_dir()).and_then(|()| fs::rename(path, &trash));
        // Dropping a `ScratchFolder` removes it.
        match (renamed, owner) {
            (Ok(()), Some(owner)) => drop(ScratchFolder::adopt(trash, owner)),
            (Ok(()), None) => drop(ScratchFolder::try_acquire(&trash)),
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
        let kept = self.kept_folder(name);
        if kept.path().exists() {
            return Ok(kept);
        }
        let run = WorkspaceDir::at(self.runs_dir().join(name));
        if run.record().is_ok() { Ok(run) } else { Err(kept.absent()) }
    }

    /// The folders of all workspaces and runs, by name.
    pub fn folders(&self) -> io::Result<Vec<WorkspaceDir>> {
        let mut folders = Vec::new();
        for parent in [KEPT, TEMPORARY] {
            let entries = match fs::read_dir(self.path().join(parent)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                entries => entries?,
            };
            for entry in entries {
                folders.push(WorkspaceDir::at(entry?.path()));
            }
        }

        folders.retain(|folder| checked_name("", folder.name()).is_ok() && folder.path().is_dir());
        folders.sort_by_cached_key(|folder| folder.name().to_owned());
        Ok(folders)
    }
}
