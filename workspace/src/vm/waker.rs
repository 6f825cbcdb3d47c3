//! The waker: a small process that holds a suspended workspace's published ports, and wakes it at the first
//! connection. It also keeps the values of the secrets, since nobody is there to give their sources.
//!
//! Whoever wakes the workspace takes copies of the sockets from it, so no waiting connection is lost. The next
//! supervisor then [dismisses](crate::state::WorkspaceDir::dismiss_waker) it.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixListener;
use std::process::Stdio;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use net::relay::Published;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use super::channel::{Channel, Fd};
use super::messages::SecretValues;
use super::{WAKER, helper};
use crate::Result;
use crate::error::Cannot;
use crate::state::{Capacity, DISMISS, Event, Port, State, WorkspaceDir};

/// The byte that asks for a [`Handover`].
const HAND_OVER: u8 = b'h';

const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a wake that is under way is checked for failure. It is also the least time between two attempts.
const RETRY_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// What a waker holds. A later release may ask an earlier one's waker, so a new field needs a default.
#[derive(Default, Serialize, Deserialize)]
pub struct Handover {
    pub ports: Vec<(Port, Fd)>,
    pub secrets: SecretValues,
}

#[derive(Serialize, Deserialize)]
struct WakerSetup {
    folder: std::ffi::OsString,
    /// The boot that was suspended.
    boot: u64,
    capacity: Capacity,
    listener: Fd,
    held: Handover,
}

/// Wakes the workspace in a folder, if it is suspended.
pub type Wake = fn(&WorkspaceDir, Capacity) -> Result<()>;

/// Starts a waker. It begins once the returned channel is dropped, and exits unless `boot` is suspended by then.
pub fn start(folder: &WorkspaceDir, boot: u64, capacity: Capacity, held: Handover) -> Result<Channel> {
    let listener = folder.waker_socket().listen()?.into();
    let start = || {
        let (mut command, channel) = helper(&base::os::process::own_program()?, WAKER)?;
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        channel
            .send(&WakerSetup { folder: folder.path().into(), boot, capacity, listener, held })
            .map(|()| channel)
    };
    start().cannot("start the process that holds its ports")
}

/// Asks a suspended workspace's waker for what it holds. Without one, as after a restart of the host, that is nothing.
pub fn take_over(folder: &WorkspaceDir) -> Handover {
    let ask = || {
        let mut socket = folder.waker_socket().connect()?;
        base::os::sockets::set_read_timeout(&socket, Some(CLIENT_TIMEOUT))?;
        socket.write_all(&[HAND_OVER])?;
        Channel::new(socket).receive_up_to(usize::MAX)
    };
    ask().unwrap_or_default()
}

pub fn serve(supervisor: Channel, wake: Wake) -> io::Result<()> {
    let WakerSetup { folder, boot, capacity, listener, held } = supervisor.receive_up_to(usize::MAX)?;
    let _ = supervisor.receive::<()>();
    let (folder, listener) = (WorkspaceDir::at(folder), UnixListener::from(listener.0));
    let suspension =
        || folder.record().ok().filter(|record| record.state() == State::Suspended && record.boot == boot);
    if suspension().is_none() {
        return Ok(());
    }

    let mut waking: Option<JoinHandle<Result<()>>> = None;
    loop {
        let ports = held.ports.iter().filter(|_| waking.is_none());
        let mut fds = vec![PollFd::new(&listener, PollFlags::IN)];
        fds.extend(ports.map(|(_, socket)| PollFd::new(&socket.0, PollFlags::IN)));
        let ready = rustix::io::retry_on_intr(|| poll(&mut fds, waking.as_ref().map(|_| &RETRY_INTERVAL)))?;

        if !fds[0].revents().is_empty() {
            let (mut client, _) = listener.accept()?;
            let mut request = [0];
            let _ =
                client.set_read_timeout(Some(CLIENT_TIMEOUT)).and_then(|()| client.read_exact(&mut request));
            match request {
                [HAND_OVER] => _ = Channel::new(client).send(&held),
                // The client takes its connection's end to mean that the ports are free.
                [DISMISS] => {
                    drop(held);
                    return Ok(());
                }
                _ => {}
            }
        } else if ready > 0 {
            let folder = folder.clone();
            waking = Some(thread::Builder::new().spawn(move || wake(&folder, capacity))?);
        } else if let Some(attempt) = waking.take_if(|attempt| attempt.is_finished()) {
            let Some(record) = suspension() else { return Ok(()) };
            if let Ok(Err(error)) = attempt.join() {
                let detail = format!("a connection could not wake it: {error}");
                let _ = folder.log_event(&Event::new(&record.event.identity, State::Suspended, &detail));
            }
            for (port, socket) in &held.ports {
                Published { forward: port.forward, socket: socket.0.try_clone()? }.turn_away_waiting();
            }
        }
    }
}
