//! Acts on files as one of the guest's users.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread;

use protocol::agent::Answer;
use protocol::frame::{self, Frame, Receiver};
use protocol::user_files::{FileAction, FileRequest, MAX_BATCH, PathInfo};
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{
    capabilities, set_capabilities, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};
use socket2::Socket;

use super::path_info::describe;
use super::{answer, as_path, files, watch};
use crate::user::{Names, User};

/// The work has a thread of its own, since the identity that it takes must end with it.
pub fn serve(frames: &mut Receiver<&Socket>, request: &FileRequest) -> io::Result<()> {
    let connection = *frames.source();
    let path = as_path(&request.path);
    let work = || match Names::read().and_then(|names| become_user(request).map(|()| names)) {
        Ok(names) => act(frames, path, &request.action, &names),
        Err(error) => frame::send(connection, &answer::<()>(path.display(), Err(error))),
    };
    thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, work)?.join().unwrap_or(Ok(())))
}

/// Only the effective IDs change, so the user's processes get no rights over this thread.
fn become_user(request: &FileRequest) -> io::Result<()> {
    let user = User::look_up(&request.user).map_err(|error| io::Error::other(format!("{error:#}")))?;
    let all = capabilities(None)?;
    set_thread_groups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from_raw)))?;
    set_thread_res_gid(None, Gid::from_raw(user.gid), None)?;
    set_thread_res_uid(None, Uid::from_raw(user.uid), None)?;
    if request.is_privileged {
        set_capabilities(None, all)?;
    }
    Ok(())
}

fn act(frames: &mut Receiver<&Socket>, path: &Path, action: &FileAction, names: &Names) -> io::Result<()> {
    let (connection, subject) = (*frames.source(), path.display());
    match action {
        FileAction::Read(range) => {
            let read = if path.is_dir() {
                Err(Errno::ISDIR.into())
            } else {
                files::read(path, range.clone(), connection)
            };
            frame::send(connection, &answer(subject, read))
        }
        FileAction::Write { append } => {
            let written = open_to_write(path, *append).and_then(|file| receive(frames, file));
            frame::send(connection, &answer(subject, written.and_then(|()| describe(path, names))))
        }
        FileAction::Describe => frame::send(connection, &answer(subject, describe(path, names))),
        FileAction::List { depth } => {
            frame::send(connection, &answer(subject, list(connection, path, *depth, names)))
        }
        FileAction::MakeFolder => {
            let made = if path.is_dir() { Ok(false) } else { fs::create_dir_all(path).map(|()| true) };
            frame::send(connection, &answer(subject, made))
        }
        FileAction::Rename(target) => {
            let target = as_path(target);
            let moved = path
                .symlink_metadata()
                .and_then(|_| make_parent(target))
                .and_then(|()| fs::rename(path, target));
            frame::send(connection, &answer(subject, moved))
        }
        FileAction::Remove => frame::send(connection, &answer(subject, remove(path))),
        FileAction::SetAttributes(changes) => {
            let change = |(name, value): &(String, Option<String>)| match value {
                Some(value) => {
                    rustix::fs::setxattr(path, OsStr::new(name), value.as_bytes(), XattrFlags::empty())
                }
                None => rustix::fs::removexattr(path, OsStr::new(name)),
            };
            frame::send(connection, &answer(subject, changes.iter().try_for_each(change).map_err(Into::into)))
        }
        FileAction::Watch { recursive } => watch::serve(frames, path, *recursive, names),
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().filter(|parent| !parent.exists()).map_or(Ok(()), fs::create_dir_all)
}

fn open_to_write(path: &Path, append: bool) -> io::Result<File> {
    // Opening a device or a pipe can block, or have side effects.
    if path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        return Err(files::not_a_file());
    }
    make_parent(path)?;
    let mut options = OpenOptions::new();
    options.create(true).write(true).append(append).truncate(!append);
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

fn receive(frames: &mut Receiver<&Socket>, mut file: File) -> io::Result<()> {
    while let Frame::Data(_) = frames.receive::<()>()?.ok_or(ErrorKind::UnexpectedEof)? {
        file.write_all(frames.data())?;
    }
    Ok(())
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        found if found.as_ref().is_ok_and(fs::Metadata::is_dir) => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
}

/// Sends every batch but the last, which is empty and is returned.
fn list(connection: &Socket, folder: &Path, depth: u32, names: &Names) -> io::Result<Vec<PathInfo>> {
    // The walk would give no entries, and no error, for a file.
    fs::read_dir(folder)?;
    let walk = walkdir::WalkDir::new(folder).min_depth(1).max_depth(depth as usize).sort_by_file_name();

    // An entry that is removed during the walk is left out.
    let mut entries = walk.into_iter().flatten().filter_map(|entry| describe(entry.path(), names).ok());
    loop {
        let batch: Vec<_> = entries.by_ref().take(MAX_BATCH).collect();
        if batch.is_empty() {
            return Ok(batch);
        }
        frame::send(connection, &Answer::Ok(batch))?;
    }
}
