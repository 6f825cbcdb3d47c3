//! Streams a job's output to the host, with none of it lost.

use std::io;
use std::time::Duration;

use protocol::agent::{Answer, Cause, Failure};
use protocol::exec::{Command, StartFailure};
use protocol::frame;
use protocol::job::FOLLOW_INTERVAL;
use socket2::Socket;

use super::answer;
use crate::exec::jobs::{self, Follower};
use crate::exec::launch;

pub fn start(connection: &Socket, command: &Command, note: String) -> io::Result<()> {
    match launch(command) {
        Ok(process) => stream(connection, jobs::adopt_followed(process, command, note)),
        Err((failure, text)) => {
            let cause = if failure == StartFailure::NotFound { Cause::NotFound } else { Cause::Other };
            frame::send(connection, &Answer::<()>::Err(Failure { cause, text }))
        }
    }
}

pub fn stream(connection: &Socket, follower: io::Result<Follower>) -> io::Result<()> {
    let mut follower = match answer("the job", follower) {
        Ok(follower) => follower,
        Err(failure) => return frame::send(connection, &Answer::<()>::Err(failure)),
    };
    let mut wait = Duration::ZERO;
    loop {
        let (log, is_last) = follower.read(wait)?;
        frame::send(connection, &Answer::Ok(Some(log)))?;
        if is_last {
            return frame::send(connection, &Answer::<Option<()>>::Ok(None));
        }
        wait = FOLLOW_INTERVAL;
    }
}
