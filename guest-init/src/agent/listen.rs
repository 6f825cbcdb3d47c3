//! Listens in the guest on the host's behalf, for SSH's remote and agent forwarding.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use protocol::agent::{Answer, Failure};
use protocol::frame;
use protocol::tunnel::Listener;
use rustix::event::{PollFd, PollFlags, poll};
use socket2::Socket;

/// It is in memory, so no socket outlasts the boot, and a read-only root does not matter.
const PRIVATE_FOLDERS: &str = "/dev/shm";

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

/// The connections that the host has yet to take, by number, each with the number of its listener.
static ACCEPTED: Mutex<BTreeMap<u64, (u64, Socket)>> = Mutex::new(BTreeMap::new());

fn accepted() -> MutexGuard<'static, BTreeMap<u64, (u64, Socket)>> {
    ACCEPTED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn take_accepted(number: u64) -> Option<Socket> {
    accepted().remove(&number).map(|(_, socket)| socket)
}

pub fn serve(host: &Socket, listener: &Listener) -> io::Result<()> {
    let own_number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
    let folder = PathBuf::from(format!("{PRIVATE_FOLDERS}/.ssh-{own_number}"));
    let served = match bind(listener, &folder) {
        Ok((socket, name)) => {
            frame::send(host, &Answer::Ok(name)).and_then(|()| announce(host, &socket, own_number))
        }
        Err(error) => frame::send(host, &Answer::<String>::Err(Failure::with("listening", error))),
    };
    accepted().retain(|_, (listener, _)| *listener != own_number);
    let _ = fs::remove_dir_all(folder);
    served
}

/// Returns the socket, and its port or path.
fn bind(listener: &Listener, folder: &Path) -> io::Result<(Socket, String)> {
    match listener {
        Listener::Loopback(port) => {
            let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, *port))?;
            let port = socket.local_addr()?.port();
            Ok((socket.into(), port.to_string()))
        }
        Listener::Private(user) => {
            let (uid, gid) = super::owner(user);
            let path = folder.join("agent");
            DirBuilder::new().mode(0o700).create(folder)?;
            let socket = UnixListener::bind(&path)?;
            chown(&path, Some(uid), Some(gid))?;
            chown(folder, Some(uid), Some(gid))?;
            Ok((socket.into(), path.display().to_string()))
        }
    }
}

/// Sends a number for each connection, until the host closes its own.
fn announce(host: &Socket, listener: &Socket, own_number: u64) -> io::Result<()> {
    loop {
        let mut fds = [PollFd::new(host, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        poll(&mut fds, None)?;
        if !fds[0].revents().is_empty() {
            return Ok(());
        }
        let (client, _) = listener.accept()?;
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        accepted().insert(number, (own_number, client));
        frame::send(host, &number)?;
    }
}
