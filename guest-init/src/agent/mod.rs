//! Work that init does for the host itself, so that they work with any image.

mod bench;
mod browse;
mod change;
mod files;
mod follow;
mod layer;
mod listen;
mod path_info;
mod probes;
mod tunnel;
mod user_files;
mod watch;

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use protocol::agent::{AgentRequest, Answer, Failure};
use protocol::frame::{self, Receiver};
use protocol::job::{JobId, JobRequest};
use protocol::tree::{self, Fault, Rules, Source};
use socket2::Socket;

use crate::exec::jobs;
use crate::user::{self, User};
use crate::{freezer, root, secrets, system};

pub fn run(connection: Socket) -> io::Result<()> {
    let (connection, mut frames) = (&connection, Receiver::new(&connection));
    match frames.message()? {
        // A file that cannot be read is reported within the tree.
        AgentRequest::CopyOut { path, follow } => {
            _ = tree::send(Source { path: as_path(&path), follow, mode: None }, connection)
        }
        AgentRequest::CopyIn { path, name, user } => {
            let ((uid, gid), name) = (owner(&user), name.as_deref().map(OsStr::from_bytes));
            frame::send(connection, &take(&mut frames, as_path(&path), name, Rules::in_guest(uid, gid))?)?
        }
        AgentRequest::ReadFile { path, range } => {
            let path = as_path(&path);
            frame::send(connection, &answer(path.display(), files::read(path, range, connection)))?
        }
        AgentRequest::WriteFile { path, mode, user } => {
            let path = as_path(&path);
            let written = match answer(path.display(), files::destination(path, mode, owner(&user))) {
                Ok((path, rules)) => take(&mut frames, &path, None, rules)?,
                Err(failure) => Err(failure),
            };
            frame::send(connection, &written)?
        }
        AgentRequest::ListFiles { path, range } => {
            frame::send(connection, &answer(as_path(&path).display(), files::list(as_path(&path), range)))?
        }
        AgentRequest::Layer { whole } => frame::send(connection, &layer::send(whole, connection))?,
        AgentRequest::Usage => frame::send(connection, &answer("the guest's usage", probes::usage()))?,
        AgentRequest::HttpGet { port, path } => {
            frame::send(connection, &answer(format_args!("port {port}"), probes::http_status(port, &path)))?
        }
        AgentRequest::DiskBench(pattern) => {
            frame::send(connection, &answer("the disk", bench::disk(pattern)))?
        }
        AgentRequest::StreamBench { take, give } => bench::stream(&mut frames, take, give)?,
        AgentRequest::Freeze { turn, sync } => {
            frame::send(connection, &answer("freezing", freezer::freeze(turn, sync)))?
        }
        AgentRequest::Thaw { turn } => frame::send(connection, &answer("thawing", freezer::thaw(turn)))?,
        AgentRequest::Sync => frame::send(connection, &answer("the disks", root::sync_disks()))?,
        AgentRequest::Accept { port } => {
            return tunnel::serve(connection, answer(format_args!("port {port}"), tunnel::accept(port)));
        }
        AgentRequest::Connect(endpoint) => {
            return tunnel::serve(connection, answer("connecting", tunnel::connect(endpoint)));
        }
        AgentRequest::Listen(listener) => listen::serve(connection, &listener)?,
        AgentRequest::Listening => frame::send(connection, &answer("the sockets", probes::listening()))?,
        AgentRequest::Jobs => frame::send(connection, &Answer::Ok(jobs::list()))?,
        AgentRequest::Job(id, request) => serve_job(connection, id, request)?,
        AgentRequest::StartJob(command, note) => follow::start(connection, &command, note)?,
        AgentRequest::UserFiles(request) => user_files::serve(&mut frames, &request)?,
        AgentRequest::Account(spec) => frame::send(connection, &answer("the user", user::account(&spec)))?,
        AgentRequest::ReplaceSecrets(values) => {
            frame::send(connection, &answer("the secrets", secrets::replace(&values)))?
        }
        AgentRequest::Browse { disk } => browse::serve(&mut frames, &disk)?,
        AgentRequest::SetClock(now) => frame::send(connection, &answer("the clock", system::set_clock(now)))?,
    }
    // Closing with input unread would reset the connection, perhaps before the host has it all.
    frames.drain()
}

fn serve_job(connection: &Socket, id: JobId, request: JobRequest) -> io::Result<()> {
    let subject = format_args!("job {id:08x}");
    match request {
        JobRequest::Read { offset, limit, wait } => {
            frame::send(connection, &answer(subject, jobs::read(id, offset, limit as usize, wait)))
        }
        JobRequest::Write(bytes) => frame::send(connection, &answer(subject, jobs::write(id, &bytes))),
        JobRequest::Follow(offset) => follow::stream(connection, jobs::Follower::new(id, offset)),
        JobRequest::Note => frame::send(connection, &answer(subject, jobs::note(id))),
        JobRequest::CloseStdin => frame::send(connection, &answer(subject, jobs::close_stdin(id))),
        JobRequest::Resize(size) => frame::send(connection, &answer(subject, jobs::resize(id, size))),
        JobRequest::Signal(number) => frame::send(connection, &answer(subject, jobs::signal(id, number))),
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn answer<T>(subject: impl std::fmt::Display, result: io::Result<T>) -> Answer<T> {
    result.map_err(|error| Failure::with(subject, error))
}

/// Copying in a `passwd` file is how a workspace whose user is missing gets mended.
fn owner(user: &str) -> (u32, u32) {
    User::look_up(user).map_or((0, 0), |user| (user.uid, user.gid))
}

fn take(
    frames: &mut Receiver<impl Read>,
    path: &Path,
    name: Option<&OsStr>,
    rules: Rules,
) -> io::Result<Answer<()>> {
    match tree::receive(frames, path, name, rules) {
        Ok(_) => Ok(Ok(())),
        Err(Fault::Here(failure) | Fault::There(failure)) => Ok(Err(failure)),
        Err(Fault::Link(error)) => Err(error),
    }
}
