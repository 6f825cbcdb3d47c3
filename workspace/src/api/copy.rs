//! Copying files and folders in and out.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use protocol::tree::Source;

use super::workspace::Workspace;
use crate::config::is_reserved;
use crate::error::Cannot;
use crate::guest::{Agent, Copied};
use crate::policy::Access;
use crate::{Error, Result};

impl Workspace {
    /// Copies a file, folder or symlink into the workspace, running or not, with its modes and times. The
    /// copy belongs to the workspace's user.
    ///
    /// If `target` is a folder, the copy goes inside it. A `source` that ends in `/.` stands for what is
    /// in it. Files are replaced whole, folders are merged, and missing parents are made.
    pub fn copy_in(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<Copied> {
        let source = source.as_ref();
        let target = &self.resolve_guest_path("the target", target.as_ref())?;
        self.context.policy.check_path(source, Access::Read)?;
        source.symlink_metadata().cannot(format_args!("open {}", source.display()))?;
        self.check_target_persists(target)?;

        let name = name_inside_target(source);
        let source = Source { path: source, follow: false, mode: None };
        self.with_guest(("copy into", true), |guest, _, definition| {
            Agent(&*guest).copy_in(source, target, name, &definition.user)
        })
    }

    /// Copies a file, folder or symlink out of the workspace, by the rules of [`copy_in`](Self::copy_in).
    ///
    /// Nothing that the guest names or links can be written outside `target`, and nothing is made
    /// setuid. A `target` that is itself a symlink is refused, unless it ends in `/`.
    pub fn copy_out(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<Copied> {
        let source = &self.resolve_guest_path("the source", source.as_ref())?;
        self.copy_to_host(source, false, target.as_ref())
    }

    /// Refuses a target that is in the guest's memory, such as on a tmpfs, unless the workspace is live.
    pub(crate) fn check_target_persists(&self, target: &Path) -> Result<()> {
        let folder = self.folder()?;
        let definition = folder.definition()?;
        let is_in_memory =
            is_reserved(target) || definition.extras.is_on_tmpfs(target, &definition.volumes)?;
        if is_in_memory && !folder.state()?.is_live() {
            return Err(Error::invalid(
                format!("{} is not on a disk, so the copy would be lost", target.display()),
                "Start the workspace first.",
            ));
        }
        Ok(())
    }

    pub(crate) fn copy_to_host(&self, source: &Path, follow: bool, target: &Path) -> Result<Copied> {
        self.context.policy.check_path(target, Access::Write)?;
        check_target(target)?;
        self.with_guest(("copy from", false), |guest, folder, definition| {
            Agent(&*guest).copy_out(
                source,
                follow,
                (target, name_inside_target(source)),
                self.context.copy_rules(folder, definition),
            )
        })
    }
}

/// The name that `path` takes inside a folder. One that ends in `/.` has none.
fn name_inside_target(path: &Path) -> Option<&OsStr> {
    path.file_name().filter(|_| !path.as_os_str().as_bytes().ends_with(b"/."))
}

/// Refuses a host target that is a symlink, since an earlier copy may have brought it from the guest.
fn check_target(target: &Path) -> Result<()> {
    if target.as_os_str().is_empty()
        || target.symlink_metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
    {
        let remedy =
            "Name a file or a folder. To copy into the folder that a symlink points to, end it with `/`.";
        return Err(Error::invalid(
            format!("the target {target:?} is a symlink, or is not a file or a folder"),
            remedy,
        ));
    }
    Ok(())
}
