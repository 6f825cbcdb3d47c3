//! How host sockets reach the device from other threads.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use base::os::events::Doorbell;
use parking_lot::Mutex;

use super::{MAX_CONNECTIONS, Ports};

type PendingSockets = Mutex<VecDeque<(u32, UnixStream)>>;
type Listener = Box<dyn Fn(Ports) + Send>;

/// Connects host sockets to a guest's ports. If the guest refuses a connection, the host socket reads EOF.
#[derive(Clone)]
pub struct Muxer(pub(super) Arc<Sockets>);

impl Muxer {
    /// Connects `stream` to whatever listens on `port` in the guest.
    pub fn connect(&self, port: u32, stream: UnixStream) -> io::Result<()> {
        add(&self.0.host_connections, port, stream)?;
        self.0.doorbell.ring();
        Ok(())
    }

    /// Lets the guest connect once to host `port`, and joins that connection to `stream`.
    pub fn accept_once(&self, port: u32, stream: UnixStream) -> io::Result<()> {
        add(&self.0.offers, port, stream)
    }

    /// Calls `listener` for each connection that the guest requests on host `port`. The guest waits
    /// for the [`answer`](Self::answer).
    pub fn listen(&self, port: u32, listener: impl Fn(Ports) + Send + 'static) {
        self.0.listeners.lock().insert(port, Box::new(listener));
    }

    /// Accepts a connection that the guest requested and joins it to `stream`, or refuses it if that is `None`.
    pub fn answer(&self, ports: Ports, stream: Option<UnixStream>) {
        let stream = stream.filter(|stream| stream.set_nonblocking(true).is_ok());
        self.0.answers.lock().push_back((ports, stream));
        self.0.doorbell.ring();
    }
}

fn add(waiting: &PendingSockets, port: u32, stream: UnixStream) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    let mut waiting = waiting.lock();
    if waiting.len() >= MAX_CONNECTIONS {
        return Err(io::Error::other(format!(
            "{MAX_CONNECTIONS} connections are already waiting for the guest"
        )));
    }
    waiting.push_back((port, stream));
    Ok(())
}

/// Sockets that are not yet connections.
pub(super) struct Sockets {
    pub doorbell: Doorbell,
    host_connections: PendingSockets,
    offers: PendingSockets,
    listeners: Mutex<HashMap<u32, Listener>>,
    answers: Mutex<VecDeque<(Ports, Option<UnixStream>)>>,
}

impl Sockets {
    pub fn new() -> io::Result<Self> {
        let (host_connections, offers, listeners, answers) = Default::default();
        Ok(Self { doorbell: Doorbell::new()?, host_connections, offers, listeners, answers })
    }

    /// Passes a guest's connection request to the listener on its host port. Returns false if there is none.
    pub fn notify_listener(&self, ports: Ports) -> bool {
        self.listeners.lock().get(&ports.host).map(|listener| listener(ports)).is_some()
    }

    pub fn take_answer(&self) -> Option<(Ports, Option<UnixStream>)> {
        self.answers.lock().pop_front()
    }

    pub fn take_host_connection(&self) -> Option<(u32, UnixStream)> {
        self.host_connections.lock().pop_front()
    }

    pub fn withdraw_offers(&self) {
        self.offers.lock().clear();
    }

    pub fn take_offer(&self, port: u32) -> Option<UnixStream> {
        let mut offers = self.offers.lock();
        let index = offers.iter().position(|(offered, _)| *offered == port)?;
        offers.remove(index).map(|(_, stream)| stream)
    }
}
