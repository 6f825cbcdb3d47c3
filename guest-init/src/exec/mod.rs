//! Runs the host's commands, each on a connection of its own.

mod background;
mod history;
mod job_log;
pub mod jobs;
mod launch;
mod limits;
mod relay;
mod shells;
mod spawn;
mod stdio;
pub mod workload;

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use protocol::exec::{Attachment, Command, Event, FullDisk, Outcome};
use protocol::frame::{self, Receiver};
use socket2::Socket;

pub use self::background::detach;
pub use self::launch::launch;
use crate::space;

/// The number of exec connections that the host has not closed yet.
static OPEN_CONNECTIONS: AtomicUsize = AtomicUsize::new(0);

/// Whether the host has received every command's exit status.
pub fn all_reported() -> bool {
    OPEN_CONNECTIONS.load(Ordering::SeqCst) == 0
}

pub fn run(connection: Socket) -> io::Result<()> {
    OPEN_CONNECTIONS.fetch_add(1, Ordering::SeqCst);
    let served = serve(&connection);
    OPEN_CONNECTIONS.fetch_sub(1, Ordering::SeqCst);
    served
}

fn serve(connection: &Socket) -> io::Result<()> {
    let mut frames = Receiver::new(connection);
    let command: Command = frames.message()?;
    let report = |outcome: Outcome, oom_killed, seen_full: Option<FullDisk>| {
        let has_failed = !matches!(outcome, Outcome::Exited(0) | Outcome::Detached);
        let full_disk = has_failed.then(|| seen_full.or_else(space::full_disk)).flatten();
        frame::send(connection, &Event::Ended { outcome, oom_killed, full_disk, job: None })
    };

    let report_job = |process| {
        let job = Some(jobs::adopt(process, &command)?);
        frame::send(
            connection,
            &Event::Ended { outcome: Outcome::Detached, oom_killed: false, full_disk: None, job },
        )
    };

    let mut becomes_job = false;
    let resumed = if command.attachment == Attachment::Resumed { shells::resume(&command) } else { None };
    let mut workload_slot = (command.attachment == Attachment::Own).then(workload::claim);
    let started = match resumed.or_else(|| workload_slot.as_mut()?.take()) {
        Some(running) => Ok(running),
        None => launch(&command),
    };

    match started {
        Err((start_failure, reason)) => report(Outcome::NotStarted(start_failure, reason), false, None),
        Ok(process) if command.attachment == Attachment::Detached => report_job(process),
        Ok(mut process) => match relay::relay(connection, &mut frames, &mut process, &mut becomes_job) {
            Ok(Outcome::Detached) if becomes_job => report_job(process),
            Ok(Outcome::Detached) => {
                shells::keep_detached(process).and_then(|()| report(Outcome::Detached, false, None))
            }
            Ok(outcome) => {
                let reported = report(outcome, process.cgroup.had_oom_kill(), process.full_disk.take());
                background::finish(process).and(reported)
            }
            Err(error) => {
                if let Some(slot) = &mut workload_slot {
                    **slot = Some(process);
                } else {
                    let _ = process.cgroup.kill();
                    process.cgroup.release();
                }
                Err(error)
            }
        },
    }?;

    // Closing with input unread would reset the connection, perhaps before the host has it all.
    frames.drain()
}
