//! Passes connections to a loopback port on to the host, which serves a build's images that way.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::{self, Read};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Mutex, PoisonError};
use std::thread;

use socket2::Socket;

static LISTENERS: Mutex<BTreeMap<u16, TcpListener>> = Mutex::new(BTreeMap::new());

pub fn accept(port: u16) -> io::Result<TcpStream> {
    let listener = match LISTENERS.lock().unwrap_or_else(PoisonError::into_inner).entry(port) {
        Entry::Occupied(entry) => entry.get().try_clone()?,
        Entry::Vacant(entry) => entry.insert(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?).try_clone()?,
    };
    Ok(listener.accept()?.0)
}

/// Copies both ways until the host is done. The host's first byte says that it has read init's answer, so none of
/// the client's bytes can end up in its buffer for frames.
pub fn relay(mut host: &Socket, client: &TcpStream) -> io::Result<()> {
    host.read_exact(&mut [0])?;
    client.set_nodelay(true)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            let _ = io::copy(&mut &*client, &mut &*host);
            host.shutdown(Shutdown::Write)
        })?;
        let copied = io::copy(&mut &*host, &mut &*client);
        client.shutdown(Shutdown::Both).and(copied.map(drop))
    })
}
