//! Reading and writing single files in a workspace as streams, without touching the host's files.

use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use protocol::agent::AgentRequest;
use protocol::folder::{Entry, Kind};
use protocol::tree;
use schemars::JsonSchema;
use serde::Serialize;

use super::workspace::Workspace;
use crate::config::guest_path;
use crate::guest::{AGENT_TIMEOUT, Agent, Copied, UserFiles};
use crate::{Error, Result};

/// One page of the entries in a guest's folder.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Files {
    /// The entries, sorted by name.
    pub entries: Vec<FileEntry>,
    /// The number of entries in the whole folder.
    pub total: u64,
}

/// One entry in a folder. Its strings come from the guest: escape them for display.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct FileEntry {
    /// The entry's name.
    pub name: String,
    /// `file`, `folder`, `symlink` or `special`.
    pub kind: &'static str,
    /// A file's length.
    pub size: Option<u64>,
    /// A symlink's target.
    pub target: Option<String>,
    /// The permissions, in octal.
    pub mode: String,
}

impl FileEntry {
    fn of(entry: Entry) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (kind, size, target) = match &entry.kind {
            Kind::File(size) => ("file", Some(*size), None),
            Kind::Folder => ("folder", None, None),
            Kind::Symlink(target) => ("symlink", None, Some(text(target))),
            Kind::Special => ("special", None, None),
        };
        Self { name: text(&entry.name), kind, size, target, mode: format!("{:04o}", entry.mode) }
    }
}

fn bytes_of(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

impl Workspace {
    /// Checks a guest path. A relative one starts from the working directory.
    pub(crate) fn resolve_guest_path(&self, field: &str, path: &Path) -> Result<PathBuf> {
        if path.is_absolute() || path.as_os_str().is_empty() {
            return guest_path(field, path);
        }
        let workdir = self.folder()?.definition()?.workdir;
        guest_path(field, Path::new(&workdir).join(path).as_path())
    }

    /// The files of the running workspace as its own user sees them, with that user's permissions.
    pub fn user_files(&self) -> Result<UserFiles> {
        let control = self.running_guest("reach the files of")?;
        let definition = control.folder.definition()?;
        Ok(UserFiles {
            max_len: self.context.copy_limit(&control.folder, &definition),
            guest: self.context.cancellable(control),
            user: definition.user,
            is_privileged: false,
            workdir: definition.workdir.into(),
        })
    }

    /// Writes this range of a file's bytes to `sink`, and returns the whole file's length. The workspace need not
    /// be running. Symlinks are followed. A relative path starts from the working directory.
    pub fn read_file(&self, path: impl AsRef<Path>, range: Range<u64>, sink: impl Write) -> Result<u64> {
        let path = self.resolve_guest_path("the path", path.as_ref())?;
        let request = AgentRequest::ReadFile { path: bytes_of(&path), range: range.clone() };
        self.with_guest(("read from", false), |guest, folder, definition| {
            let agent = Agent(&*guest);
            let limit =
                range.end.saturating_sub(range.start).min(self.context.copy_limit(folder, definition));
            agent.receive_file(&mut agent.begin(&request, AGENT_TIMEOUT)?, limit, sink)
        })
    }

    /// Atomically creates or replaces a file, and creates any missing parents. The workspace need not be running.
    ///
    /// A relative path starts from the working directory. Symlinks are followed. An existing file keeps its owner,
    /// and its mode unless one is given. A new one belongs to the workspace's user, and its mode is 0644 by default.
    pub fn write_file(
        &self,
        path: impl AsRef<Path>,
        contents: impl Read,
        mode: Option<u32>,
    ) -> Result<Copied> {
        let path = self.resolve_guest_path("the path", path.as_ref())?;
        self.check_target_persists(&path)?;
        self.with_guest(("write to", true), |guest, _, definition| {
            let request =
                AgentRequest::WriteFile { path: bytes_of(&path), mode, user: definition.user.clone() };
            Agent(&*guest).upload(&request, |sink| tree::send_file(contents, sink))
        })
    }

    /// Makes a folder with this mode, and any missing parents. An existing folder is left as it is. A relative
    /// path starts from the working directory.
    pub fn make_folder(&self, path: impl AsRef<Path>, mode: u32) -> Result<Copied> {
        let path = self.resolve_guest_path("the path", path.as_ref())?;
        self.check_target_persists(&path)?;
        self.with_guest(("write to", true), |guest, _, definition| {
            let request =
                AgentRequest::CopyIn { path: bytes_of(&path), name: None, user: definition.user.clone() };
            Agent(&*guest).upload(&request, |sink| tree::send_empty_folder(mode, sink))
        })
    }

    /// Makes a symlink to `target`, in place of any existing file or symlink, and any missing parents. A relative
    /// `path` starts from the working directory.
    pub fn make_symlink(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<Copied> {
        let path = self.resolve_guest_path("the path", path.as_ref())?;
        self.check_target_persists(&path)?;
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return Err(Error::invalid("/ cannot be a symlink", "Give another path."));
        };
        // With a final slash, a parent that is missing is made.
        let parent = bytes_of(&parent.join(""));
        let name = Some(name.as_bytes().into());
        self.with_guest(("write to", true), |guest, _, definition| {
            let request = AgentRequest::CopyIn { path: parent, name, user: definition.user.clone() };
            Agent(&*guest).upload(&request, |sink| tree::send_symlink(&bytes_of(target.as_ref()), sink))
        })
    }

    /// Lists this range of a folder's entries, up to 900 at a time. The workspace need not be running. A relative
    /// path starts from the working directory.
    pub fn list_files(&self, path: impl AsRef<Path>, range: Range<u64>) -> Result<Files> {
        let path = self.resolve_guest_path("the path", path.as_ref())?;
        let request = AgentRequest::ListFiles { path: bytes_of(&path), range };
        self.with_guest(("list the files of", false), |guest, _, _| {
            let (entries, total): (Vec<Entry>, u64) = Agent(&*guest).ask(&request, AGENT_TIMEOUT)?;
            Ok(Files { entries: entries.into_iter().map(FileEntry::of).collect(), total })
        })
    }
}
