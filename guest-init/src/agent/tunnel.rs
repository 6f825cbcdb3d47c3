//! Joins an agent connection to a socket inside the guest.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};
use std::thread;

use protocol::agent::Answer;
use protocol::frame;
use protocol::tunnel::Endpoint;
use socket2::Socket;

use super::listen;

/// The last is the address of the guest's own host name.
const LOOPBACKS: [IpAddr; 3] = [
    IpAddr::V4(Ipv4Addr::LOCALHOST),
    IpAddr::V6(Ipv6Addr::LOCALHOST),
    IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1)),
];

static LISTENERS: Mutex<BTreeMap<u16, TcpListener>> = Mutex::new(BTreeMap::new());

pub fn accept(port: u16) -> io::Result<Socket> {
    let listener = match LISTENERS.lock().unwrap_or_else(PoisonError::into_inner).entry(port) {
        Entry::Occupied(entry) => entry.get().try_clone()?,
        Entry::Vacant(entry) => entry.insert(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?).try_clone()?,
    };
    Ok(listener.accept()?.0.into())
}

pub fn connect_to_loopback(port: u16) -> io::Result<TcpStream> {
    TcpStream::connect(&LOOPBACKS.map(|address| SocketAddr::new(address, port))[..])
}

pub fn connect(endpoint: Endpoint) -> io::Result<Socket> {
    Ok(match endpoint {
        Endpoint::Loopback(port) => connect_to_loopback(port)?.into(),
        Endpoint::Host(host, port) => TcpStream::connect((host, port))?.into(),
        Endpoint::Path(path) => UnixStream::connect(path)?.into(),
        Endpoint::Accepted(number) => listen::take_accepted(number).ok_or(io::ErrorKind::NotFound)?,
    })
}

/// Answers the host, and then copies both ways until both have ended.
pub fn serve(mut host: &Socket, opened: Answer<Socket>) -> io::Result<()> {
    frame::send(host, &opened.as_ref().map(drop))?;
    // If the socket did not open, this returns when the host closes.
    host.read_exact(&mut [0])?;
    let Ok(socket) = &opened else { return Ok(()) };

    // A Unix socket has no such option.
    let _ = socket.set_tcp_nodelay(true);
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(socket, host))?;
        copy(host, socket)
    })
}

/// Passes on the end of the stream too. If `sink` has gone, nothing more is taken from `source`.
fn copy(mut source: &Socket, mut sink: &Socket) -> io::Result<()> {
    if io::copy(&mut source, &mut sink).is_err() {
        let _ = source.shutdown(Shutdown::Read);
    }
    sink.shutdown(Shutdown::Write)
}
