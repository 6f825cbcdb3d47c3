//! Watches a folder with inotify, and keeps its events until the host asks for them.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use protocol::frame::{self, Receiver};
use protocol::user_files::{FileEvent, FileEventKind, MAX_BATCH};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use socket2::Socket;

use super::answer;
use super::path_info::describe;
use crate::user::Names;

const MAX_WAITING: usize = 100_000;

const KINDS: [(ReadFlags, FileEventKind); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), FileEventKind::Created),
    (ReadFlags::MODIFY, FileEventKind::Written),
    (ReadFlags::DELETE, FileEventKind::Removed),
    (ReadFlags::MOVED_FROM, FileEventKind::Renamed),
    (ReadFlags::ATTRIB, FileEventKind::AttributesChanged),
];

struct Watch<'a> {
    top: &'a Path,
    recursive: bool,
    inotify: OwnedFd,
    /// Each watched folder's path from `top`, by its watch descriptor.
    folders: HashMap<i32, PathBuf>,
    waiting: VecDeque<(PathBuf, FileEventKind)>,
}

pub fn serve(frames: &mut Receiver<&Socket>, top: &Path, recursive: bool, names: &Names) -> io::Result<()> {
    let connection = *frames.source();
    let Err(error) = Watch::start(top, recursive).and_then(|watch| watch.answer_requests(frames, names));
    frame::send(connection, &answer::<()>(top.display(), Err(error)))
}

fn too_many_events() -> io::Error {
    io::Error::other("it changed faster than its events were read, and some were lost")
}

impl<'a> Watch<'a> {
    fn start(top: &'a Path, recursive: bool) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let mut watch = Self { top, recursive, inotify, folders: HashMap::new(), waiting: VecDeque::new() };
        watch.add(PathBuf::new(), false)?;
        Ok(watch)
    }

    /// It ends only with an error, such as the host closing the connection.
    fn answer_requests(
        mut self,
        frames: &mut Receiver<&Socket>,
        names: &Names,
    ) -> io::Result<std::convert::Infallible> {
        let connection = *frames.source();
        frame::send(connection, &answer("", Ok(())))?;
        let mut answer_by: Option<Instant> = None;
        loop {
            let left = answer_by.map(|time| time.saturating_duration_since(Instant::now()));
            let mut fds = [PollFd::new(connection, PollFlags::IN), PollFd::new(&self.inotify, PollFlags::IN)];
            if poll(&mut fds, left.and_then(|left| left.try_into().ok()).as_ref()).is_err() {
                crate::system::wait_for_memory();
            }
            if !fds[0].revents().is_empty() {
                answer_by = Some(Instant::now() + frames.message::<Duration>()?);
            }

            self.read_events()?;
            if answer_by.take_if(|time| !self.waiting.is_empty() || *time <= Instant::now()).is_some() {
                let event = |(name, kind): (PathBuf, _)| FileEvent {
                    info: describe(&self.top.join(&name), names).ok(),
                    name: name.into_os_string().into_vec(),
                    kind,
                };
                let batch: Vec<_> =
                    self.waiting.drain(..self.waiting.len().min(MAX_BATCH)).map(event).collect();
                frame::send(connection, &answer("", Ok(batch)))?;
            }
        }
    }

    /// Watches a folder. What a new one already holds was made unseen, and is reported now.
    fn add(&mut self, folder: PathBuf, is_new: bool) -> io::Result<()> {
        let wanted = WatchFlags::CREATE
            | WatchFlags::MODIFY
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ATTRIB;
        let mut folders = vec![folder];
        while let Some(folder) = folders.pop() {
            let path = self.top.join(&folder);
            let descriptor = match inotify::add_watch(&self.inotify, &path, wanted | WatchFlags::ONLYDIR) {
                Err(Errno::NOENT | Errno::NOTDIR) if folder != Path::new("") => continue,
                Err(Errno::NOSPC) => {
                    return Err(io::Error::other("it has more folders than the guest can watch"));
                }
                added => added?,
            };
            for entry in self.recursive.then(|| path.read_dir()).into_iter().flatten().flatten().flatten() {
                let name = folder.join(entry.file_name());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(name.clone());
                }
                if is_new {
                    self.record(name, FileEventKind::Created)?;
                }
            }
            self.folders.insert(descriptor, folder);
        }
        Ok(())
    }

    fn record(&mut self, name: PathBuf, kind: FileEventKind) -> io::Result<()> {
        self.waiting.push_back((name, kind));
        if self.waiting.len() > MAX_WAITING { Err(too_many_events()) } else { Ok(()) }
    }

    fn read_events(&mut self) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let inotify = self.inotify.try_clone()?;
        let mut reader = inotify::Reader::new(&inotify, &mut buffer);
        loop {
            match reader.next() {
                Ok(event) => self.handle(&event)?,
                Err(Errno::AGAIN) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn handle(&mut self, event: &inotify::Event<'_>) -> io::Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(too_many_events());
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&event.wd());
        }
        let kind = KINDS.iter().find(|(cause, _)| flags.intersects(*cause));
        let (Some(folder), Some(name), Some(&(_, kind))) =
            (self.folders.get(&event.wd()), event.file_name(), kind)
        else {
            return Ok(());
        };
        let name = folder.join(OsStr::from_bytes(name.to_bytes()));
        self.record(name.clone(), kind)?;

        match kind {
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            FileEventKind::Created => self.add(name, flags.contains(ReadFlags::CREATE))?,
            FileEventKind::Renamed => {
                for (descriptor, _) in self.folders.extract_if(|_, folder| folder.starts_with(&name)) {
                    let _ = inotify::remove_watch(&self.inotify, descriptor);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
