//! How host sockets reach the device from other threads.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use base::os::events::Doorbell;
use parking_lot::Mutex;

use super::{MAX_CONNECTIONS, Ports};

type Waiting = Mutex<VecDeque<(u32, UnixStream)>>;
type Operator = Box<dyn Fn(Ports) + Send>;

/// Joins host sockets to a guest's ports. A connection that the guest refuses reads as closed.
#[derive(Clone)]
pub struct Muxer(pub(super) Arc<Sockets>);

impl Muxer {
    /// Connects `stream` to whatever listens on `port` in the guest.
    pub fn connect(&self, port: u32, stream: UnixStream) -> io::Result<()> {
        add(&self.0.calls, port, stream)?;
        self.0.doorbell.ring();
        Ok(())
    }

    /// Lets the guest connect once to host `port`, and joins that connection to `stream`.
    pub fn accept_once(&self, port: u32, stream: UnixStream) -> io::Result<()> {
        add(&self.0.offers, port, stream)
    }

    /// Tells `operator` of each connection that the guest asks for on host `port`. The guest waits
    /// for the [`answer`](Self::answer).
    pub fn listen(&self, port: u32, operator: impl Fn(Ports) + Send + 'static) {
        self.0.operators.lock().insert(port, Box::new(operator));
    }

    /// Joins a connection that the guest asked for to `stream`, or with none refuses it.
    pub fn answer(&self, call: Ports, stream: Option<UnixStream>) {
        self.0.answers.lock().push_back((call, stream.filter(|stream| stream.set_nonblocking(true).is_ok())));
        self.0.doorbell.ring();
    }
}

fn add(waiting: &Waiting, port: u32, stream: UnixStream) -> io::Result<()> {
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
    calls: Waiting,
    offers: Waiting,
    operators: Mutex<HashMap<u32, Operator>>,
    answers: Mutex<VecDeque<(Ports, Option<UnixStream>)>>,
}

impl Sockets {
    pub fn new() -> io::Result<Self> {
        let (calls, offers, operators, answers) = Default::default();
        Ok(Self { doorbell: Doorbell::new()?, calls, offers, operators, answers })
    }

    /// Returns false if nobody listens there.
    pub fn announce(&self, call: Ports) -> bool {
        self.operators.lock().get(&call.host).map(|operator| operator(call)).is_some()
    }

    pub fn take_answer(&self) -> Option<(Ports, Option<UnixStream>)> {
        self.answers.lock().pop_front()
    }

    pub fn take_call(&self) -> Option<(u32, UnixStream)> {
        self.calls.lock().pop_front()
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
