//! Commands with no connection to the host. Their output is read and discarded, so that they neither
//! block nor get a broken pipe.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, Read};
use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::history::History;
use super::launch::Process;

/// Lets a command run in the background until it exits.
pub fn detach(process: Process) -> io::Result<()> {
    thread::Builder::new().spawn(|| drain_until_exit(process, None)).map(drop)
}

/// Cleans up after a command that has ended. Its background children may still be writing.
pub fn finish(process: Process) -> io::Result<()> {
    let Process { cgroup, streams, .. } = process;
    cgroup.release();
    let mut outputs = streams.outputs;
    if streams.is_terminal || outputs.iter().all(Option::is_none) {
        return Ok(());
    }
    let drain = move || {
        while outputs.iter().any(Option::is_some) {
            poll_and_discard(&mut outputs, None, &[], None);
        }
    };
    thread::Builder::new().spawn(drain).map(drop)
}

/// Drains a command's output until it exits. If the pipe `cancelled` closes first, returns the running command.
pub fn drain_until_exit(mut process: Process, cancelled: Option<&PipeReader>) -> Option<Process> {
    loop {
        let watched: Vec<_> = [process.child.as_fd()].into_iter().chain(cancelled.map(AsFd::as_fd)).collect();
        let history = process.shell.as_mut().map(|shell| &mut shell.history);
        match poll_and_discard(&mut process.streams.outputs, history, &watched, process.deadline) {
            Some(0) => {
                let _ = finish(process);
                return None;
            }
            Some(_) => return Some(process),
            None => _ = process.enforce_deadline(),
        }
    }
}

/// Waits for output, the deadline or one of `watched`, and discards any output. Returns the index of the first
/// of `watched` that is ready.
fn poll_and_discard(
    outputs: &mut [Option<File>; 2],
    mut history: Option<&mut History>,
    watched: &[std::os::fd::BorrowedFd<'_>],
    deadline: Option<Instant>,
) -> Option<usize> {
    let all = watched.iter().copied().chain(outputs.iter().flatten().map(File::as_fd));
    let mut fds: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let timeout =
        deadline.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    if poll(&mut fds, timeout.as_ref()).is_err() {
        crate::system::wait_for_memory();
    }
    let ready = fds[..watched.len()].iter().position(|fd| !fd.revents().is_empty());

    let mut buffer = [0; 16 << 10];
    for output in outputs {
        output.take_if(|file| match file.read(&mut buffer) {
            Ok(len) => {
                if let Some(history) = &mut history {
                    history.push(&buffer[..len]);
                }
                len == 0
            }
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        });
    }
    ready
}
