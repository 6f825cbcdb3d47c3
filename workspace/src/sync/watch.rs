//! Pushes a folder's edits as they are saved. The work for an edit does not grow with the folder.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use notify::event::{AccessKind, CreateKind, ModifyKind};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};

use super::baseline::Baseline;
use super::git::{Repository, is_in_git};
use super::host_changes::HostChanges;
use super::item::{Place, as_path, is_within};
use super::push::Pusher;
use super::report::FolderDiff;
use super::spool::Spool;
use crate::guest::Guest;
use crate::{Error, ErrorKind, Result};

/// How long a file that is still being written must be left alone before it is pushed.
const SETTLE_TIME: Duration = Duration::from_millis(50);

/// The longest that a stream of events holds back a push.
const MAX_DELAY: Duration = Duration::from_millis(500);

/// With more changed paths than this, the whole folder is compared instead.
const MAX_PATHS: usize = 256;

/// Linux watches one folder at a time, so those that are left out need not be watched at all. A Mac watches a tree.
const WATCHES_EACH_FOLDER: bool = cfg!(target_os = "linux");

pub struct Watch<'a> {
    watcher: RecommendedWatcher,
    events: mpsc::Receiver<notify::Result<Event>>,
    folders: Vec<WatchedFolder<'a>>,
}

struct WatchedFolder<'a> {
    pusher: Pusher<'a>,
    wanted: Vec<Place>,
    /// The paths that may have changed since they were last pushed.
    pending: BTreeSet<Place>,
    /// The files and the folders that the rules let through when they were last walked.
    files: HashSet<Place>,
    folders: HashSet<Place>,
    /// The commit that each repository had checked out.
    heads: Vec<(Option<String>, Repository)>,
}

fn cannot_watch(error: notify::Error) -> Error {
    let kind = match error.kind {
        notify::ErrorKind::MaxFilesWatch => ErrorKind::ResourceExhausted,
        _ => ErrorKind::Permanent,
    };
    let remedy = "Raise fs.inotify.max_user_watches and max_user_instances with sysctl, or name fewer paths.";
    Error::new(kind, format!("cannot watch the folder: {error}"), remedy)
}

impl<'a> Watch<'a> {
    /// Takes each folder with the paths in it that are wanted. All of those are pending at first.
    pub fn new(folders: Vec<(Pusher<'a>, Vec<Place>)>) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let kinds = EventKindMask::CORE | EventKindMask::ACCESS_CLOSE;
        let config = Config::default()
            .with_follow_symlinks(false)
            .with_event_kinds(kinds)
            .with_fsevent_latency(Duration::ZERO);
        let mut watcher = RecommendedWatcher::new(sender, config).map_err(cannot_watch)?;

        let mut watched = Vec::new();
        for (pusher, wanted) in folders {
            let is_tree = !WATCHES_EACH_FOLDER && !pusher.baseline.volume.is_file;
            let mode = if is_tree { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive };
            watcher.watch(pusher.baseline.volume.top(), mode).map_err(cannot_watch)?;

            let repositories = pusher.baseline.repositories().into_iter().map(|(_, repository)| repository);
            let heads: Vec<_> =
                repositories.map(|repository| (repository.head_commit(), repository)).collect();
            for (_, repository) in heads.iter().filter(|_| WATCHES_EACH_FOLDER) {
                let _ = watcher.watch(&repository.common_dir.join("info"), RecursiveMode::NonRecursive);
            }
            let (pending, files, folders) =
                (wanted.iter().cloned().collect(), HashSet::new(), HashSet::new());
            watched.push(WatchedFolder { pusher, wanted, pending, files, folders, heads });
        }
        Ok(Self { watcher, events, folders: watched })
    }

    /// Waits up to `timeout` for edits. Returns whether any path is pending.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        let mut first_at = None;
        let mut wait = timeout;
        let mut unfinished = HashSet::new();
        while let Ok(event) = self.events.recv_timeout(wait) {
            let event = event.unwrap_or_else(|_| Event::default().set_flag(notify::event::Flag::Rescan));
            for path in &event.paths {
                match event.kind {
                    // A program that saves by replacing a file may remove the old one first.
                    EventKind::Modify(ModifyKind::Data(_))
                    | EventKind::Create(CreateKind::File)
                    | EventKind::Remove(_) => {
                        unfinished.insert(path.clone());
                    }
                    EventKind::Modify(ModifyKind::Name(_))
                        if path.symlink_metadata().is_err() && self.is_known_file(path) =>
                    {
                        unfinished.insert(path.clone());
                    }
                    EventKind::Access(AccessKind::Close(_)) | EventKind::Modify(ModifyKind::Name(_)) => {
                        _ = unfinished.remove(path)
                    }
                    _ => {}
                }
            }
            self.folders.iter_mut().for_each(|folder| folder.note(&event));
            if first_at.get_or_insert_with(Instant::now).elapsed() > MAX_DELAY {
                break;
            }
            wait = if unfinished.is_empty() { Duration::ZERO } else { SETTLE_TIME };
        }
        self.folders.iter().any(|folder| !folder.pending.is_empty())
    }

    fn is_known_file(&self, path: &Path) -> bool {
        self.folders
            .iter()
            .any(|folder| folder.place_of(path).is_some_and(|place| folder.files.contains(&place)))
    }

    /// Notices the commits that have been made since the last call. Git leaves no one event for that.
    pub fn check_for_commits(&mut self) {
        for folder in &mut self.folders {
            for (head, repository) in &mut folder.heads {
                if std::mem::replace(head, repository.head_commit()) != *head {
                    folder.pending.extend(folder.wanted.clone());
                }
            }
        }
    }

    /// Pushes what is pending, and returns the folders in which that did something. The guest is asked for only if
    /// there is a change. After an error, the same paths are still pending.
    pub fn push(&mut self, guest: &dyn Fn() -> Result<Arc<dyn Guest>>) -> Result<Vec<FolderDiff>> {
        let mut pushed = Vec::new();
        for folder in self.folders.iter_mut().filter(|folder| !folder.pending.is_empty()) {
            pushed.extend(folder.push(&mut self.watcher, guest)?);
            folder.pending.clear();
        }
        Ok(pushed)
    }
}

impl WatchedFolder<'_> {
    fn place_of(&self, path: &Path) -> Option<Place> {
        Some(path.strip_prefix(self.pusher.baseline.volume.top()).ok()?.as_os_str().as_bytes().into())
    }

    fn note(&mut self, event: &Event) {
        let changes_rules = |path: &Path| path.ends_with(".gitignore") || path.ends_with("info/exclude");
        if event.need_rescan() || event.paths.iter().any(|path| changes_rules(path)) {
            self.files.clear();
            // A folder may have been made again while events were being lost.
            self.folders.retain(|_| !event.need_rescan());
            return self.pending.extend(self.wanted.clone());
        }

        for place in event.paths.iter().filter_map(|path| self.place_of(path)).collect::<Vec<_>>() {
            let parent = as_path(&place).parent().map(|parent| parent.as_os_str().as_bytes());
            if is_in_git(&place) || parent.is_none_or(|parent| !self.folders.contains(parent)) {
                continue;
            }
            // A folder that is made again needs a new watch.
            if matches!(event.kind, EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)))
                && self.folders.contains(&place)
            {
                self.folders.retain(|folder| !is_within(folder, &place));
            }
            if self.wanted.iter().any(|wanted| is_within(&place, wanted)) {
                self.pending.insert(place);
            } else {
                self.pending.extend(self.wanted.iter().filter(|wanted| is_within(wanted, &place)).cloned());
            }
        }
    }

    fn push(
        &mut self,
        watcher: &mut RecommendedWatcher,
        guest: &dyn Fn() -> Result<Arc<dyn Guest>>,
    ) -> Result<Option<FolderDiff>> {
        let Pusher { folder, baseline, .. } = &mut self.pusher;
        let _lock = Baseline::lock(folder, baseline.index)?;
        if !baseline.is_current() {
            *baseline = Baseline::read(folder, baseline.index, &baseline.volume)?;
        }

        // An editor's scratch file may have come and gone.
        let top = baseline.volume.top();
        let matters = |place: &Place| {
            baseline.known.contains_key(place) || top.join(as_path(place)).symlink_metadata().is_ok()
        };
        self.pending.retain(|place| matters(place) || self.wanted.contains(place));
        let is_whole = self.pending.len() > MAX_PATHS || self.pending.contains(&b""[..]);
        let places =
            if is_whole { self.wanted.clone() } else { Vec::from_iter(self.pending.iter().cloned()) };

        let spool = Spool::new(folder)?;
        let are_known_files = places.iter().all(|place| self.files.contains(place));
        let quick = if are_known_files {
            self.pusher.survey(&spool, |survey| survey.take_files(&places))?
        } else {
            None
        };
        let changes = match quick {
            Some(changes) => changes,
            None => self.walk(watcher, &spool, &places)?,
        };
        if changes.edits.is_empty() && !places.iter().any(Vec::is_empty) {
            return Ok(None);
        }
        let diff = self.pusher.push(&guest()?, &spool, changes, &places)?;
        Ok((!diff.changes.is_empty() || !diff.branches.is_empty()).then_some(diff))
    }

    /// Walks again until every folder that it finds was already being watched, so that no edit falls between the two.
    fn walk(
        &mut self,
        watcher: &mut RecommendedWatcher,
        spool: &Spool,
        places: &[Place],
    ) -> Result<HostChanges> {
        loop {
            let mut changes = self.pusher.survey(spool, |survey| survey.take(places))?;
            let mut is_complete = true;
            for folder in changes.folders.drain(..).chain(changes.emptied_folders.drain(..)) {
                if self.folders.insert(folder.clone()) && WATCHES_EACH_FOLDER && !folder.is_empty() {
                    let path = self.pusher.baseline.volume.top().join(as_path(&folder));
                    match watcher.watch(&path, RecursiveMode::NonRecursive) {
                        Ok(()) => is_complete = false,
                        Err(error) if path.is_dir() => {
                            self.folders.remove(&folder);
                            return Err(cannot_watch(error));
                        }
                        Err(_) => {}
                    }
                }
            }
            if is_complete {
                if places.iter().any(|place| self.folders.contains(place)) {
                    self.files.retain(|file| !places.iter().any(|place| is_within(file, place)));
                }
                places.iter().for_each(|place| _ = self.files.remove(place));
                self.files.extend(changes.files.drain(..));
                return Ok(changes);
            }
        }
    }
}
