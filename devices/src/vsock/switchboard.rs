//! How host sockets reach the device from other threads.

use std::collections::VecDeque;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;

use super::MAX_CONNECTIONS;
use crate::doorbell::Doorbell;

type Waiting = Mutex<VecDeque<(u32, UnixStream)>>;

/// Joins host sockets to a guest's ports. A connection that the guest refuses reads as closed.
#[derive(Debug, Clone)]
pub struct Switchboard(pub(super) Arc<Sockets>);

impl Switchboard {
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
#[derive(Debug)]
pub(super) struct Sockets {
    pub doorbell: Doorbell,
    calls: Waiting,
    offers: Waiting,
}

impl Sockets {
    pub fn new() -> io::Result<Self> {
        Ok(Self { doorbell: Doorbell::new()?, calls: Waiting::default(), offers: Waiting::default() })
    }

    pub fn take_call(&self) -> Option<(u32, UnixStream)> {
        self.calls.lock().pop_front()
    }

    pub fn take_offer(&self, port: u32) -> Option<UnixStream> {
        let mut offers = self.offers.lock();
        let index = offers.iter().position(|(offered, _)| *offered == port)?;
        offers.remove(index).map(|(_, stream)| stream)
    }
}
