//! virtio-vsock: streams between guest sockets and host sockets (virtio 1.2, section 5.10).
//!
//! The device opens nothing. Every connection is a socket that the host gave to a [`Muxer`],
//! so a guest can reach only what it was offered.

mod connection;
mod muxer;
mod packet;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use self::connection::{Bookmark, Connection};
pub use self::muxer::Muxer;
use self::muxer::Sockets;
pub use self::packet::Ports;
use self::packet::{GUEST_CID, Header, OP_REQUEST, OP_RST};
use crate::{Context, Description, Device, Fault, Readiness, Saved, Token, json};

/// The most connections at once. Past it, new ones are refused.
const MAX_CONNECTIONS: usize = 1024;

const RX_QUEUE: usize = 0;
const TX_QUEUE: usize = 1;
/// Receive, transmit, and one for events, of which this device has none.
const QUEUES: usize = 3;

/// With this many refusals undelivered, the guest's packets wait in its own queue.
const MAX_REFUSALS: usize = 256;

/// The most connections that the guest may have asked for, and had no answer to.
const MAX_UNANSWERED: usize = 256;

/// The highest port that the host can accept on.
pub const MAX_PORT: u32 = FIRST_TOKEN - 1;

/// Connections from the host take their token as their port.
const FIRST_TOKEN: Token = 1 << 30;
const SWITCHBOARD: Token = 0;

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct Snapshot {
    next_token: Token,
    /// Every connection that the guest may believe in.
    connections: Vec<(Ports, Option<Bookmark>)>,
}

/// The socket device.
pub struct Vsock {
    sockets: Arc<Sockets>,
    watching_switchboard: bool,
    connections: HashMap<Token, Connection>,
    tokens: HashMap<Ports, Token>,
    next_token: Token,
    /// Connections that may have a packet for the guest. They take turns, one packet each.
    line: VecDeque<Token>,
    refusals: VecDeque<Header>,
    unanswered: HashMap<Ports, Header>,
    /// Connections whose host sockets have become ready since the last turn.
    woken: Vec<Token>,
}

impl Vsock {
    /// A device with no connections, and the handle that gives it some.
    pub fn new() -> io::Result<(Self, Muxer)> {
        let sockets = Arc::new(Sockets::new()?);
        let device = Self {
            sockets: sockets.clone(),
            watching_switchboard: false,
            connections: HashMap::new(),
            tokens: HashMap::new(),
            next_token: FIRST_TOKEN,
            line: VecDeque::new(),
            refusals: VecDeque::new(),
            unanswered: HashMap::new(),
            woken: Vec::new(),
        };
        Ok((device, Muxer(sockets)))
    }

    /// Adds the connection that `make` builds for a fresh token, unless there are too many.
    fn open(
        &mut self,
        context: &mut Context<'_>,
        make: impl FnOnce(Token) -> Connection,
    ) -> io::Result<bool> {
        if self.connections.len() >= MAX_CONNECTIONS {
            return Ok(false);
        }
        while self.connections.contains_key(&self.next_token) {
            self.next_token = (self.next_token + 1) % FIRST_TOKEN + FIRST_TOKEN;
        }
        let token = self.next_token;
        let connection = make(token);
        context.watch(&connection, token)?;
        // A late answer to an earlier call would put a second connection on these ports.
        self.unanswered.remove(&connection.ports);
        self.tokens.insert(connection.ports, token);
        self.connections.insert(token, connection);
        // Ports are not reused soon, since the guest may still have packets on the way to an old one.
        self.next_token = (token + 1) % FIRST_TOKEN + FIRST_TOKEN;
        self.review(token, context);
        Ok(true)
    }

    /// Acts on a change in a connection: puts it in line, frees its ports or drops it.
    fn review(&mut self, token: Token, context: &mut Context<'_>) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        if connection.is_closed() && self.tokens.get(&connection.ports) == Some(&token) {
            self.tokens.remove(&connection.ports);
        }
        if connection.is_finished() {
            context.unwatch(connection.as_fd());
            if connection.in_line {
                self.line.retain(|waiting| *waiting != token);
            }
            self.connections.remove(&token);
        } else if !connection.in_line && connection.due().is_some() {
            connection.in_line = true;
            self.line.push_back(token);
        }
    }

    fn receive_from_guest(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while self.refusals.len() < MAX_REFUSALS {
            let Some(mut request) = context.take(TX_QUEUE)? else { break };
            let header: Header = request.input.get()?;
            context.trace("from_guest", || header.to_json());
            let known = header.ports_from_guest().and_then(|ports| self.tokens.get(&ports)).copied();
            if let Some((token, connection)) =
                known.and_then(|token| Some((token, self.connections.get_mut(&token)?)))
            {
                connection.receive(&header, &mut request.input);
                self.review(token, context);
            } else if header.op == OP_RST {
                header.ports_from_guest().and_then(|ports| self.unanswered.remove(&ports));
            } else if !self.accept(&header, context)? {
                self.refusals.push_back(header.refusal());
            }
            context.complete(request)?;
        }
        Ok(())
    }

    fn accept(&mut self, header: &Header, context: &mut Context<'_>) -> io::Result<bool> {
        let Some(ports) = header.ports_from_guest().filter(|_| header.op == OP_REQUEST) else {
            return Ok(false);
        };
        if let Some(stream) = self.sockets.take_offer(ports.host) {
            return self.open(context, |_| Connection::from_guest(ports, stream, header));
        }
        let is_announced = self.unanswered.len() < MAX_UNANSWERED && self.sockets.announce(ports);
        self.unanswered.extend(is_announced.then_some((ports, *header)));
        Ok(is_announced)
    }

    fn take_answers(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while let Some((ports, stream)) = self.sockets.take_answer() {
            let Some(header) = self.unanswered.remove(&ports) else { continue };
            let open = |stream| self.open(context, |_| Connection::from_guest(ports, stream, &header));
            if !stream.map_or(Ok(false), open)? {
                self.refusals.push_back(header.refusal());
            }
        }
        Ok(())
    }

    fn send_to_guest(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while !(self.refusals.is_empty() && self.line.is_empty()) {
            let Some(mut request) = context.take(RX_QUEUE)? else { break };
            let mut header_room = request.reply.reserve(size_of::<Header>());
            if request.reply.remaining() == 0 {
                return Err(Fault::Driver("a receive buffer with no room for data"));
            }
            let mut header = self.refusals.pop_front();
            while let Some(token) = self.line.pop_front_if(|_| header.is_none()) {
                if let Some(connection) = self.connections.get_mut(&token) {
                    connection.in_line = false;
                    header = connection.send(&mut request.reply);
                }
                self.review(token, context);
            }
            let Some(header) = header else {
                context.put_back(request);
                break;
            };
            context.trace("to_guest", || header.to_json());
            header_room.put(&header)?;
            context.complete(request)?;
        }
        Ok(())
    }
}

impl Device for Vsock {
    fn describe(&self) -> Description {
        Description::new("vsock", VIRTIO_ID_VSOCK).queues(QUEUES).config(GUEST_CID.to_le_bytes())
    }

    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        if !std::mem::replace(&mut self.watching_switchboard, true) {
            context.watch(&self.sockets.doorbell, SWITCHBOARD)?;
            self.connections.iter().try_for_each(|(token, restored)| context.watch(restored, *token))?;
        }
        while let Some((guest, stream)) = self.sockets.take_call() {
            self.open(context, |host| Connection::from_host(Ports { host, guest }, stream))?;
        }
        self.take_answers(context)?;
        while let Some(token) = self.woken.pop() {
            self.review(token, context);
        }
        loop {
            self.receive_from_guest(context)?;
            let held_up = self.refusals.len() >= MAX_REFUSALS;
            self.send_to_guest(context)?;
            // No notification will come for packets that were left waiting behind refusals.
            if !held_up || self.refusals.len() >= MAX_REFUSALS {
                return Ok(());
            }
        }
    }

    fn ready(&mut self, token: Token, readiness: Readiness) {
        if let Some(connection) = self.connections.get_mut(&token) {
            connection.host_ready(readiness);
            if !self.woken.contains(&token) {
                self.woken.push(token);
            }
        }
    }

    fn reset(&mut self, context: &mut Context<'_>) {
        self.connections.drain().for_each(|(_, connection)| context.unwatch(connection.as_fd()));
        self.tokens.clear();
        self.line.clear();
        self.refusals.clear();
        self.unanswered.clear();
    }

    fn save(&self) -> Saved {
        let open = self
            .tokens
            .iter()
            .map(|(ports, token)| (*ports, self.connections.get(token).and_then(Connection::bookmark)));
        let refused = self.refusals.iter().take(2 * MAX_CONNECTIONS).map(Header::ports_to_guest);
        let others = self.unanswered.keys().copied().chain(refused).map(|ports| (ports, None));
        json!(Snapshot { next_token: self.next_token, connections: open.chain(others).collect() })
    }

    /// A connection to a port that has been [offered](Muxer::accept_once) goes on over that
    /// socket. The rest are reset one by one, since a transport reset would end that one too.
    fn restore(&mut self, saved: Saved) -> io::Result<()> {
        let Snapshot { next_token, connections } = serde_json::from_value(saved)?;
        self.next_token = next_token % FIRST_TOKEN + FIRST_TOKEN;
        for ((ports, bookmark), token) in connections.into_iter().zip(SWITCHBOARD + 1..) {
            match bookmark.and_then(|bookmark| Some((self.sockets.take_offer(ports.host)?, bookmark))) {
                Some((stream, bookmark)) => {
                    self.tokens.insert(ports, token);
                    self.connections.insert(token, Connection::from_bookmark(ports, stream, bookmark));
                }
                None => self.refusals.push_back(Header::to_guest(ports, OP_RST)),
            }
        }
        // A restored guest has programs of its own, and none of them may take what was meant for init.
        self.sockets.withdraw_offers();
        Ok(())
    }
}
