//! The client for work on files that init does as one of the guest's users.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use protocol::agent::{Account, AgentRequest};
use protocol::frame::{self, CHUNK, Receiver, Stream};
use protocol::user_files::{FileAction, FileEventKind, FileRequest, MAX_BATCH};
use serde::de::DeserializeOwned;

use super::agent::{AGENT_TIMEOUT, Agent};
use super::copy::UntilAnswered;
use super::init_client::Guest;
use super::jobs::LAST_TIME;
use super::timed_reader::TimedReader;
use crate::error::Cannot;
use crate::{Error, Result};

/// The most entries in one listing, and about the most memory that they may take.
const MAX_ENTRIES: usize = 200_000;
const MAX_LISTING_BYTES: usize = 64 << 20;

/// More than the longest paths and attributes take.
const MAX_EVENT_BYTES: usize = 32 << 10;

/// A running workspace's files, as one of its users sees them. Each change is made in place, as a program would
/// make it, so a write that fails can leave part of a file. A relative path starts from the working directory.
#[derive(Clone)]
pub struct UserFiles {
    pub(crate) guest: Arc<dyn Guest>,
    pub(crate) user: String,
    pub(crate) is_privileged: bool,
    pub(crate) workdir: PathBuf,
    /// The most that any file of this guest could hold.
    pub(crate) max_len: u64,
}

/// What is at a guest's path. Its strings come from the guest: escape them for display.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PathInfo {
    /// The absolute path.
    pub path: String,
    /// Whether it is a folder, or a symlink to one.
    pub is_folder: bool,
    /// Whether it is a symlink that leads nowhere.
    pub is_dangling: bool,
    /// Where it leads, if it is a symlink.
    pub link_target: Option<String>,
    /// The permission bits. For a symlink they are its target's.
    pub mode: u32,
    /// Its length.
    pub size: u64,
    /// Its owner's name, or else number.
    pub owner: String,
    /// Its group's name, or else number.
    pub group: String,
    /// When it was last written, or 1970 if that is later.
    pub modified: SystemTime,
    /// Its extended attributes whose names start with `user.`.
    pub attributes: BTreeMap<String, String>,
}

/// A change in a watched folder.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FileEvent {
    /// The path, from that folder.
    pub name: String,
    /// What happened.
    pub kind: FileEventKind,
    /// What is there now.
    pub info: Option<PathInfo>,
}

/// A watch on a folder. Init keeps up to 100,000 events for it. It ends when it is dropped, and when the workspace
/// is suspended.
pub struct FolderWatch {
    guest: Arc<dyn Guest>,
    frames: Receiver<TimedReader>,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

impl PathInfo {
    fn of(info: protocol::user_files::PathInfo) -> Self {
        const TYPE_BITS: u32 = 0o170_000;
        let (seconds, nanoseconds) = info.modified;
        let modified = Duration::from_secs(seconds.max(0) as u64) + Duration::from_nanos(nanoseconds.into());
        Self {
            path: text(&info.path),
            is_folder: info.mode & TYPE_BITS == 0o040_000,
            is_dangling: info.mode & TYPE_BITS == 0o120_000,
            link_target: info.link_target.as_deref().map(text),
            mode: info.mode & 0o7777,
            size: info.size,
            owner: info.owner,
            group: info.group,
            modified: UNIX_EPOCH + modified.min(LAST_TIME),
            attributes: info.attributes.into_iter().collect(),
        }
    }

    fn memory(&self) -> usize {
        let texts = [&self.path, &self.owner, &self.group].into_iter().chain(&self.link_target);
        let attributes = self.attributes.iter().flat_map(|(name, value)| [name, value]);
        texts.chain(attributes).map(|text| size_of::<String>() + text.len()).sum()
    }
}

impl UserFiles {
    /// Ignores permissions, as root does. What is made still belongs to the user.
    pub fn privileged(self) -> Self {
        Self { is_privileged: true, ..self }
    }

    /// The same files, as another `USER[:GROUP]`.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: user.into(), ..self }
    }

    /// The user's home folder, if that exists. It is an error if the guest has no such user.
    pub fn home(&self) -> Result<Option<String>> {
        Ok(Agent(&*self.guest).ask::<Account>(&AgentRequest::Account(self.user.clone()), AGENT_TIMEOUT)?.home)
    }

    /// Writes this range of a file's bytes to `sink`, and returns the whole file's length.
    pub fn read(&self, path: impl AsRef<Path>, range: Range<u64>, sink: impl Write) -> Result<u64> {
        let limit = range.end.saturating_sub(range.start).min(self.max_len);
        let mut frames = self.begin(path.as_ref(), FileAction::Read(range))?;
        Agent(&*self.guest).receive_file(&mut frames, limit, sink)
    }

    /// Makes or overwrites a file, and any missing parents.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl Read) -> Result<PathInfo> {
        self.send(path.as_ref(), contents, false)
    }

    /// Adds to the end of a file, which is made if it is missing.
    pub fn append(&self, path: impl AsRef<Path>, contents: impl Read) -> Result<PathInfo> {
        self.send(path.as_ref(), contents, true)
    }

    /// What is at `path`.
    pub fn describe(&self, path: impl AsRef<Path>) -> Result<PathInfo> {
        self.ask(path.as_ref(), FileAction::Describe).map(PathInfo::of)
    }

    /// What is under a folder, down to `depth` levels, in order of name. Over 200,000 entries are an error.
    pub fn list(&self, path: impl AsRef<Path>, depth: u32) -> Result<Vec<PathInfo>> {
        let mut frames = self.begin(path.as_ref(), FileAction::List { depth })?;
        let (mut entries, mut bytes) = (Vec::new(), 0);
        loop {
            let batch: Vec<_> = Agent(&*self.guest).answer(&mut frames)?;
            if batch.is_empty() {
                return Ok(entries);
            }
            entries.extend(batch.into_iter().map(PathInfo::of).inspect(|info| bytes += info.memory()));
            if entries.len() > MAX_ENTRIES || bytes > MAX_LISTING_BYTES {
                let message =
                    format!("the listing has over {MAX_ENTRIES} entries, or {} MiB", MAX_LISTING_BYTES >> 20);
                return Err(Error::invalid(message, "List a smaller folder, or fewer levels."));
            }
        }
    }

    /// Makes a folder and any missing parents. Returns false if it was there already.
    pub fn make_folder(&self, path: impl AsRef<Path>) -> Result<bool> {
        self.ask(path.as_ref(), FileAction::MakeFolder)
    }

    /// Moves a file or a folder, and makes any missing parents of `target`.
    pub fn rename(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
        self.ask(path.as_ref(), FileAction::Rename(self.resolve(target.as_ref())?))
    }

    /// Removes a file, or a folder and all that is in it. It need not exist.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.ask(path.as_ref(), FileAction::Remove)
    }

    /// Sets extended attributes by their whole names. One with no value is removed.
    pub fn set_attributes(
        &self,
        path: impl AsRef<Path>,
        changes: Vec<(String, Option<String>)>,
    ) -> Result<()> {
        self.ask(path.as_ref(), FileAction::SetAttributes(changes))
    }

    /// Starts to watch a folder, and with `recursive` every folder under it.
    pub fn watch(&self, path: impl AsRef<Path>, recursive: bool) -> Result<FolderWatch> {
        let mut frames = self.begin(path.as_ref(), FileAction::Watch { recursive })?;
        Agent(&*self.guest).answer::<()>(&mut frames)?;
        Ok(FolderWatch { guest: self.guest.clone(), frames })
    }

    fn resolve(&self, path: &Path) -> Result<Vec<u8>> {
        let absolute = self.workdir.join(path).into_os_string().into_vec();
        if path.as_os_str().is_empty() || absolute.len() >= 4096 || absolute.contains(&0) {
            let message = format!("\"{:.200}\" is not a guest path", path.to_string_lossy());
            return Err(Error::invalid(message, "Give one of under 4,096 bytes."));
        }
        Ok(absolute)
    }

    fn begin(&self, path: &Path, action: FileAction) -> Result<Receiver<TimedReader>> {
        let (user, is_privileged) = (self.user.clone(), self.is_privileged);
        let request = FileRequest { user, is_privileged, path: self.resolve(path)?, action };
        Agent(&*self.guest).begin(&AgentRequest::UserFiles(request), AGENT_TIMEOUT)
    }

    fn ask<T: DeserializeOwned>(&self, path: &Path, action: FileAction) -> Result<T> {
        Agent(&*self.guest).answer(&mut self.begin(path, action)?)
    }

    fn send(&self, path: &Path, mut contents: impl Read, append: bool) -> Result<PathInfo> {
        let mut frames = self.begin(path, FileAction::Write { append })?;
        let mut sink = UntilAnswered(&frames.source().stream);
        let mut buffer = vec![0; CHUNK];
        let sent = loop {
            let len = contents.read(&mut buffer).cannot("read the file's contents")?;
            if len == 0 {
                break frame::send(&mut sink, &());
            }
            if let Err(error) = frame::send_data(&mut sink, Stream::Stdin, &buffer[..len]) {
                break Err(error);
            }
        };
        // Init answers early if it fails, and that answer says why the rest could not be sent.
        match sent {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(Agent(&*self.guest).connection_error(&error))
            }
            _ => Agent(&*self.guest).answer(&mut frames).map(PathInfo::of),
        }
    }
}

impl FolderWatch {
    /// The oldest events that have not been read, up to 200. If there are none, this waits for some, until `timeout`
    /// or a minute has passed.
    pub fn read(&mut self, timeout: Duration) -> Result<Vec<FileEvent>> {
        let agent = Agent(&*self.guest);
        frame::send(&*self.frames.source().stream, &timeout.min(AGENT_TIMEOUT / 2))
            .map_err(|error| agent.connection_error(&error))?;
        let events: Vec<protocol::user_files::FileEvent> = agent.next_answer(&mut self.frames)?;
        let convert = |event: protocol::user_files::FileEvent| FileEvent {
            name: text(&event.name),
            kind: event.kind,
            info: event.info.map(PathInfo::of),
        };
        let events: Vec<_> = events.into_iter().map(convert).collect();
        let memory = |event: &FileEvent| event.name.len() + event.info.as_ref().map_or(0, PathInfo::memory);
        if events.len() > MAX_BATCH || events.iter().any(|event| memory(event) > MAX_EVENT_BYTES) {
            return Err(
                agent.connection_error(&io::Error::new(io::ErrorKind::InvalidData, "an event is too long"))
            );
        }
        Ok(events)
    }
}
