//! Runs the host's commands, each on a thread and a connection of its own.

mod launch;
mod relay;
mod stdio;

use std::io;
use std::thread;

use protocol::exec::{Command, Event, Outcome};
use protocol::frame::{self, Receiver};
use socket2::Socket;

pub fn serve(listener: &Socket) {
    loop {
        // When the guest is out of memory or threads, the host sees its connection close.
        if let Ok((connection, _)) = listener.accept() {
            let _ = thread::Builder::new().spawn(move || run(&connection));
        }
    }
}

fn run(connection: &Socket) -> io::Result<()> {
    let mut frames = Receiver::new(connection);
    let command: Command = frames.message()?;
    let ended = match launch::launch(&command) {
        Ok((process, cgroup)) => relay::relay(connection, &mut frames, process, &cgroup, command.timeout)
            .inspect_err(|_| _ = cgroup.kill())
            .map(|outcome| Event::Ended { outcome, oom_killed: cgroup.had_oom_kill() })?,
        Err((obstacle, reason)) => {
            Event::Ended { outcome: Outcome::NotStarted(obstacle, reason), oom_killed: false }
        }
    };
    frame::send(connection, &ended)?;
    // Closing with input unread would reset the connection, perhaps before the host has it all.
    frames.drain()
}
