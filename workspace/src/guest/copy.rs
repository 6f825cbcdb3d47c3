//! Copies files and folders into and out of a guest.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use protocol::agent::AgentRequest;
use protocol::tree::{self, Fault, Rules, Source, Totals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use schemars::JsonSchema;
use serde::Serialize;

use super::agent::{AGENT_TIMEOUT, Agent, guest_error, host_error};
use crate::Result;
use crate::config::PlacedFile;

/// What a copy moved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Copied {
    /// Files, folders and symlinks.
    pub entries: u64,
    /// The files' contents.
    pub bytes: u64,
    /// How many entries were left out. Devices, pipes and sockets always are. So are symlinks from a server's
    /// workspace, and git's own folders for a server's caller.
    pub skipped: u64,
}

impl Copied {
    /// One file of this length.
    #[doc(hidden)]
    pub fn one_file(bytes: u64) -> Self {
        Self { entries: 1, bytes, skipped: 0 }
    }
}

/// Stops writing once the guest has answered, which it does early only to report failure.
pub(super) struct UntilAnswered<'a>(pub &'a UnixStream);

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

    pub fn copy_in(
        &self,
        source: Source<'_>,
        target: &Path,
        name: Option<&OsStr>,
        user: &str,
    ) -> Result<Copied> {
        let path = target.as_os_str().as_bytes().into();
        let name = name.map(|name| name.as_bytes().into());
        self.upload(&AgentRequest::CopyIn { path, name, user: user.into() }, |sink| tree::send(source, sink))
    }

    /// Runs a request for which the host sends a file tree.
    pub fn upload(
        &self,
        request: &AgentRequest,
        send: impl FnOnce(&mut dyn Write) -> Result<Totals, Fault>,
    ) -> Result<Copied> {
        let mut frames = self.begin(request, AGENT_TIMEOUT)?;
        let sent = send(&mut UntilAnswered(&frames.source().stream));
        match &sent {
            Err(Fault::Link(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(Fault::Here(_)) => drop(self.answer::<()>(&mut frames)),
            _ => self.answer(&mut frames)?,
        }
        self.copy_result(sent)
    }

    /// Copies `source` to the host. `target` is a host path, and the name for the copy if that path is a folder.
    pub fn copy_out(
        &self,
        source: &Path,
        follow: bool,
        target: (&Path, Option<&OsStr>),
        rules: Rules,
    ) -> Result<Copied> {
        let request = AgentRequest::CopyOut { path: source.as_os_str().as_bytes().into(), follow };
        let mut frames = self.begin(&request, AGENT_TIMEOUT)?;
        let (path, name) = target;
        self.copy_result(tree::receive(&mut frames, path, name, rules.following(follow)))
    }

    fn copy_result(&self, copy: Result<Totals, Fault>) -> Result<Copied> {
        match copy {
            Ok(Totals { entries, bytes, skipped }) => Ok(Copied { entries, bytes, skipped }),
            Err(Fault::Here(failure)) => Err(host_error(failure)),
            Err(Fault::There(failure)) => Err(guest_error(failure)),
            Err(Fault::Link(error)) => Err(self.connection_error(&error)),
        }
    }
}
