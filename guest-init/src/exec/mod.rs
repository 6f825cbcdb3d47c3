//! Runs the host's commands, each on a connection of its own.

mod history;
mod launch;
mod limits;
mod relay;
mod shells;
mod spawn;
mod stdio;
mod unattended;
pub mod workload;

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use protocol::exec::{Attachment, Command, Event, FullDisk, Outcome};
use protocol::frame::{self, Receiver};
use socket2::Socket;

use crate::space;

/// Connections that the host has yet to close.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Whether the host has heard how each command ended.
pub fn all_reported() -> bool {
    OPEN.load(Ordering::SeqCst) == 0
}

pub fn run(connection: Socket) -> io::Result<()> {
    OPEN.fetch_add(1, Ordering::SeqCst);
    let served = serve(&connection);
    OPEN.fetch_sub(1, Ordering::SeqCst);
    served
}

fn serve(connection: &Socket) -> io::Result<()> {
    let mut frames = Receiver::new(connection);
    let command: Command = frames.message()?;
    let report = |outcome: Outcome, oom_killed, seen_full: Option<FullDisk>| {
        let has_failed = !matches!(outcome, Outcome::Exited(0) | Outcome::Detached);
        let full_disk = has_failed.then(|| seen_full.or_else(space::full_disk)).flatten();
        frame::send(connection, &Event::Ended { outcome, oom_killed, full_disk })
    };
    let resumed = (command.attachment == Attachment::Resumed).then(|| shells::resume(&command)).flatten();
    let mut own = (command.attachment == Attachment::Own).then(workload::claim);
    match resumed.or_else(|| own.as_mut()?.take()).map_or_else(|| launch::launch(&command), Ok) {
        Err((start_failure, reason)) => report(Outcome::NotStarted(start_failure, reason), false, None),
        Ok(process) if command.attachment == Attachment::Detached => {
            unattended::leave(process)?;
            report(Outcome::Detached, false, None)
        }
        Ok(mut process) => match relay::relay(connection, &mut frames, &mut process) {
            Ok(Outcome::Detached) => {
                shells::park(process).and_then(|()| report(Outcome::Detached, false, None))
            }
            Ok(outcome) => {
                let reported = report(outcome, process.cgroup.had_oom_kill(), process.seen_full.take());
                unattended::finish(process).and(reported)
            }
            Err(error) => {
                if let Some(orphan) = &mut own {
                    **orphan = Some(process);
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
