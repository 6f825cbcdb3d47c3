//! Starts Docker's daemon for `--docker`, and waits until it answers.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use protocol::control::DockerFailure;
use protocol::exec::{Command, StartFailure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::user::User;
use crate::{exec, text_file};

const SOCKET: &str = "/var/run/docker.sock";
const LOG: &str = "/var/log/dockerd.log";

/// Less than the host's deadline for a boot, so that the error can show the log.
const TIMEOUT: Duration = Duration::from_secs(150);
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// dockerd ends if containerd takes this long to start, as it can on a busy emulator. It is then started again.
const CONTAINERD_TIMEOUT: Duration = Duration::from_secs(15);

const LOG_LINES_SHOWN: usize = 3;

/// `user` is given the socket, as a member of the `docker` group would have it.
pub fn start(command: &Command, user: Option<&User>) -> Result<()> {
    // A daemon that cannot log should still run.
    let _ = fs::create_dir_all("/var/log");
    let _ = fs::remove_file(LOG);

    let deadline = Instant::now() + TIMEOUT;
    loop {
        let started = Instant::now();
        if try_start(command, deadline)? {
            break;
        }
        if started.elapsed() < CONTAINERD_TIMEOUT || Instant::now() > deadline {
            return Err(anyhow!(end_of_log()).context(DockerFailure::NotReady));
        }
    }

    if let Some(user) = user {
        chown(SOCKET, Some(user.uid), None).context(DockerFailure::NotReady)?;
    }
    Ok(())
}

/// Returns whether the daemon answers. If not, it has ended.
fn try_start(command: &Command, deadline: Instant) -> Result<bool> {
    let mut process = exec::launch(command).map_err(|(failure, reason)| match failure {
        StartFailure::NotFound => anyhow!(reason).context(DockerFailure::NotInstalled),
        _ => anyhow!(reason).context(DockerFailure::NotReady),
    })?;

    let mut copiers = Vec::new();
    for output in process.streams.outputs.iter_mut().filter_map(Option::take) {
        rustix::io::ioctl_fionbio(&output, false)?;
        copiers.push(thread::Builder::new().spawn(|| copy_to_log(output))?);
    }

    while !answers(deadline.saturating_duration_since(Instant::now())) {
        let has_ended = poll(&mut [PollFd::new(&process.child, PollFlags::IN)], Some(&POLL_INTERVAL))? > 0;
        if has_ended || Instant::now() > deadline {
            // The log is complete once nothing holds the pipes.
            process.cgroup.kill()?;
            copiers.into_iter().for_each(|copier| _ = copier.join());
            return Ok(false);
        }
    }
    exec::detach(process)?;
    Ok(true)
}

fn copy_to_log(mut output: File) {
    if let Ok(mut log) = File::options().append(true).create(true).open(LOG) {
        let _ = io::copy(&mut output, &mut log);
    }
    let _ = io::copy(&mut output, &mut io::sink());
}

/// The daemon listens early, and answers only when it is ready.
fn answers(timeout: Duration) -> bool {
    let ping = || -> io::Result<bool> {
        let mut socket = UnixStream::connect(SOCKET)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.write_all(b"GET /_ping HTTP/1.0\r\n\r\n")?;
        let mut status = [0; 12];
        socket.read_exact(&mut status)?;
        Ok(status.ends_with(b" 200"))
    };
    ping().unwrap_or(false)
}

fn end_of_log() -> String {
    let log = text_file::read(LOG).unwrap_or_default();
    let lines: Vec<_> = log.lines().collect();
    match &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..] {
        [] => "it wrote nothing".into(),
        last => last.iter().map(|line| format!("\n  {line:.500}")).collect(),
    }
}
