//! Copying files and folders in and out.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use protocol::agent::AgentRequest;
use protocol::tree::{self, Fault, Rules, Source, Totals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

use super::agent::{Agent, TIMEOUT, in_guest, on_host};
use crate::bounds::Access;
use crate::error::Cannot;
use crate::spec::{PlacedFile, is_reserved};
use crate::state::{Definition, Folder};
use crate::{Error, Result, Workspace};

/// Hard links and sparse files make a copy larger than the disk that it came from.
const INFLATION: u64 = 4;

/// What a copy moved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Copied {
    /// Files, folders and symlinks.
    pub entries: u64,
    /// The files' contents.
    pub bytes: u64,
    /// What was left out: devices, pipes and sockets, from a server's workspace, symlinks, and for a server's
    /// caller, git's own folders.
    pub skipped: u64,
}

impl crate::Host {
    /// The most bytes that are taken from a guest in one copy: a few times what it could hold.
    pub(crate) fn copy_limit(&self, folder: &Folder, definition: &Definition) -> u64 {
        let volumes = definition
            .volumes
            .iter()
            .enumerate()
            .flat_map(|(index, volume)| [folder.bundle(index), volume.source.clone()]);
        let root = folder.disks(definition).map_or(folder.disk(), |disks| folder.path().join(disks[0].top()));
        let disks = [self.base_path(definition), root].into_iter().chain(volumes);
        let held = disks.filter_map(|path| path.metadata().ok()).map(|disk| disk.len()).sum::<u64>();
        INFLATION * (held + (u64::from(definition.resources.memory_mib) << 20))
    }

    /// A caller who could leave a symlink on the host could swap it in after a path has been checked.
    pub(crate) fn copy_rules(&self, folder: &Folder, definition: &Definition) -> Rules {
        let rules = Rules::on_host(self.copy_limit(folder, definition));
        self.bound_copy(rules.skipping_links(folder.is_served()))
    }
}

impl Workspace {
    /// Copies a file, folder or symlink into it, running or not, with its modes and times. The copy
    /// belongs to the workspace's user.
    ///
    /// If `target` is a folder, the copy goes inside it. A `source` that ends in `/.` stands for what is
    /// in it. Files are replaced whole, folders are merged, and missing parents are made.
    pub fn copy_in(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<Copied> {
        let (source, target) = (source.as_ref(), &self.resolve_guest_path("the target", target.as_ref())?);
        self.host.check_path(source, Access::Read)?;
        source.symlink_metadata().cannot(format_args!("open {}", source.display()))?;
        self.check_will_last(target)?;
        let (name, source) = (own_name(source), Source { path: source, follow: false, mode: None });
        self.with_guest(("copy into", true), |guest, _, definition| {
            Agent(&*guest).copy_in(source, target, name, &definition.user)
        })
    }

    /// Copies a file, folder or symlink out of it, in the same way.
    ///
    /// Nothing that the guest names or links can be written outside `target`, and nothing is made
    /// setuid. A `target` that is itself a symlink is refused, unless it ends in `/`.
    pub fn copy_out(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<Copied> {
        let source = &self.resolve_guest_path("the source", source.as_ref())?;
        self.fetch(source, false, target.as_ref())
    }

    pub(super) fn check_will_last(&self, target: &Path) -> Result<()> {
        let folder = self.folder()?;
        let definition = folder.definition()?;
        let is_in_memory =
            is_reserved(target) || definition.extras.is_on_tmpfs(target, &definition.volumes)?;
        if is_in_memory && !folder.observe()?.0.state().is_live() {
            return Err(Error::invalid(
                format!("{} is not on a disk, so the copy would be lost", target.display()),
                "Start the workspace first.",
            ));
        }
        Ok(())
    }

    pub(super) fn fetch(&self, source: &Path, follow: bool, target: &Path) -> Result<Copied> {
        self.host.check_path(target, Access::Write)?;
        check_target(target)?;
        self.with_guest(("copy from", false), |guest, folder, definition| {
            Agent(&*guest).copy_out(
                source,
                follow,
                (target, own_name(source)),
                self.host.copy_rules(folder, definition),
            )
        })
    }
}

/// The name that `path` takes inside a folder. One that ends in `/.` has none.
fn own_name(path: &Path) -> Option<&OsStr> {
    path.file_name().filter(|_| !path.as_os_str().as_bytes().ends_with(b"/."))
}

/// A symlink there may be one that an earlier copy brought from the guest.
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

/// Stops writing once the guest has answered, which it does early only to report trouble.
struct UntilAnswered<'a>(&'a UnixStream);

impl Write for UntilAnswered<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match poll(&mut [PollFd::new(self.0, PollFlags::IN)], Some(&Timespec::default()))? {
            0 => self.0.write(bytes),
            _ => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Agent<'_> {
    /// Copies in one of a spec's files. A folder's contents go to its target, even if that exists.
    pub fn place(&self, file: &PlacedFile, user: &str) -> Result<Copied> {
        let name = file.source.file_name().filter(|_| !file.source.is_dir());
        self.copy_in(
            Source { path: &file.source, follow: true, mode: file.mode },
            file.target.as_ref(),
            name,
            user,
        )
    }

    fn copy_in(&self, source: Source<'_>, target: &Path, name: Option<&OsStr>, user: &str) -> Result<Copied> {
        let (path, name) = (target.as_os_str().as_bytes().into(), name.map(|name| name.as_bytes().into()));
        self.upload(&AgentRequest::CopyIn { path, name, user: user.into() }, |sink| tree::send(source, sink))
    }

    /// Runs an errand for which the host sends a tree.
    pub fn upload(
        &self,
        errand: &AgentRequest,
        send: impl FnOnce(&mut dyn Write) -> Result<Totals, Fault>,
    ) -> Result<Copied> {
        let mut frames = self.begin(errand, TIMEOUT)?;
        let sent = send(&mut UntilAnswered(&frames.source().stream));
        match &sent {
            Err(Fault::Link(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(Fault::Here(_)) => drop(self.answer::<()>(&mut frames)),
            _ => self.answer(&mut frames)?,
        }
        self.conclude(sent)
    }

    /// `target` is a path, and the name to take if that is a folder.
    pub fn copy_out(
        &self,
        source: &Path,
        follow: bool,
        target: (&Path, Option<&OsStr>),
        rules: Rules,
    ) -> Result<Copied> {
        let mut frames = self
            .begin(&AgentRequest::CopyOut { path: source.as_os_str().as_bytes().into(), follow }, TIMEOUT)?;
        self.conclude(tree::receive(&mut frames, target.0, target.1, rules.following(follow)))
    }

    fn conclude(&self, copy: Result<Totals, Fault>) -> Result<Copied> {
        match copy {
            Ok(Totals { entries, bytes, skipped }) => Ok(Copied { entries, bytes, skipped }),
            Err(Fault::Here(trouble)) => Err(on_host(trouble)),
            Err(Fault::There(trouble)) => Err(in_guest(trouble)),
            Err(Fault::Link(error)) => Err(self.broke(&error)),
        }
    }
}
