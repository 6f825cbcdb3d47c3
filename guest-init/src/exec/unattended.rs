//! Commands that nobody is listening to. Their output is read and discarded, so that they neither
//! block nor meet a broken pipe.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use protocol::exec::Command;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::launch::Process;
use super::stdio;

/// Closing the pipe recalls the command, if it has not ended, from the thread that tends it.
static PARKED: Mutex<Vec<(PipeWriter, JoinHandle<Option<Process>>)>> = Mutex::new(Vec::new());

/// Lets a command run to its end.
pub fn leave(process: Process) -> io::Result<()> {
    thread::Builder::new().spawn(|| tend(process, None)).map(drop)
}

/// Keeps a command for [`resume`].
pub fn park(process: Process) -> io::Result<()> {
    let (recalled, recall) = io::pipe()?;
    let tender = thread::Builder::new().spawn(move || tend(process, Some(&recalled)))?;
    PARKED.lock().unwrap_or_else(PoisonError::into_inner).push((recall, tender));
    Ok(())
}

/// The command that was parked last, of those that still run.
pub fn resume(command: &Command) -> Option<Process> {
    loop {
        let (recall, tender) = PARKED.lock().unwrap_or_else(PoisonError::into_inner).pop()?;
        drop(recall);
        if let Ok(Some(process)) = tender.join() {
            let terminal = process.streams.outputs[0].as_ref().zip(command.terminal);
            terminal.inspect(|(terminal, size)| stdio::resize(terminal, *size));
            return Some(process);
        }
    }
}

/// Clears up after a command that has ended. Its background children may still be writing.
pub fn finish(process: Process) -> io::Result<()> {
    let Process { cgroup, streams, .. } = process;
    cgroup.release();
    let mut outputs = streams.outputs;
    if streams.is_terminal || outputs.iter().all(Option::is_none) {
        return Ok(());
    }
    let drain = move || {
        while outputs.iter().any(Option::is_some) {
            discard(&mut outputs, &[], None);
        }
    };
    thread::Builder::new().spawn(drain).map(drop)
}

fn tend(mut process: Process, recalled: Option<&PipeReader>) -> Option<Process> {
    loop {
        let watched: Vec<_> = [process.child.as_fd()].into_iter().chain(recalled.map(AsFd::as_fd)).collect();
        match discard(&mut process.streams.outputs, &watched, process.deadline) {
            Some(0) => return finish(process).ok().and(None),
            Some(_) => return Some(process),
            None => _ = process.enforce_deadline(),
        }
    }
}

/// Waits for output, the deadline or one of `watched`, and returns the first of those that is ready.
fn discard(
    outputs: &mut [Option<File>; 2],
    watched: &[std::os::fd::BorrowedFd<'_>],
    deadline: Option<Instant>,
) -> Option<usize> {
    let all = watched.iter().copied().chain(outputs.iter().flatten().map(File::as_fd));
    let mut fds: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let patience =
        deadline.and_then(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())).ok());
    if poll(&mut fds, patience.as_ref()).is_err() {
        crate::system::wait_for_memory();
    }
    let ready = fds[..watched.len()].iter().position(|fd| !fd.revents().is_empty());
    for output in outputs {
        output.take_if(|file| match file.read(&mut [0; 16 << 10]) {
            Ok(len) => len == 0,
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        });
    }
    ready
}
