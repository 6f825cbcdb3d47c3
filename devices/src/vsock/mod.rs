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

use self::connection::{Connection, SavedConnection};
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

/// With this many `OP_RST` replies unsent, the device stops taking packets from the transmit queue.
const MAX_REFUSALS: usize = 256;

/// The most connection requests from the guest that may wait for an answer from the host.
const MAX_UNANSWERED: usize = 256;

/// The highest port that the host can accept on.
pub const MAX_PORT: u32 = FIRST_TOKEN - 1;

/// Connections from the host take their token as their port.
const FIRST_TOKEN: Token = 1 << 30;
const MUXER_TOKEN: Token = 0;

/// The device's state. This is stored in snapshots, so it must stay compatible.
#[derive(Serialize, Deserialize)]
struct Snapshot {
    next_token: Token,
    /// Every connection that the guest may still consider open or pending.
    connections: Vec<(Ports, Option<SavedConnection>)>,
}

/// The socket device.
pub struct Vsock {
    sockets: Arc<Sockets>,
    is_watching_muxer: bool,
    connections: HashMap<Token, Connection>,
    tokens: HashMap<Ports, Token>,
    next_token: Token,
    /// Connections that may have a packet for the guest. They are served round-robin, one packet each.
    rx_waiters: VecDeque<Token>,
    refusals: VecDeque<Header>,
    unanswered: HashMap<Ports, Header>,
    /// Connections whose host sockets have become ready since the last turn.
    woken: Vec<Token>,
}

impl Vsock {
    /// Creates a device with no connections, and the [`Muxer`] through which the host adds them.
    pub fn new() -> io::Result<(Self, Muxer)> {
        let sockets = Arc::new(Sockets::new()?);
        let device = Self {
            sockets: sockets.clone(),
            is_watching_muxer: false,
            connections: HashMap::new(),
            tokens: HashMap::new(),
            next_token: FIRST_TOKEN,
            rx_waiters: VecDeque::new(),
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

        // A late answer to an earlier request would put a second connection on these ports.
        self.unanswered.remove(&connection.ports);
        self.tokens.insert(connection.ports, token);
        self.connections.insert(token, connection);
        // Ports are not reused soon, since the guest may still have packets on the way to an old one.
        self.next_token = (token + 1) % FIRST_TOKEN + FIRST_TOKEN;
        self.update_connection(token, context);
        Ok(true)
    }

    /// Acts on a change in a connection: queues it for a receive buffer, frees its ports or drops it.
    fn update_connection(&mut self, token: Token, context: &mut Context<'_>) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        if connection.is_closed() && self.tokens.get(&connection.ports) == Some(&token) {
            self.tokens.remove(&connection.ports);
        }
        if connection.is_finished() {
            context.unwatch(connection.as_fd());
            if connection.is_queued {
                self.rx_waiters.retain(|waiting| *waiting != token);
            }
            self.connections.remove(&token);
        } else if !connection.is_queued && connection.next_op().is_some() {
            connection.is_queued = true;
            self.rx_waiters.push_back(token);
        }
    }

    fn receive_from_guest(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while self.refusals.len() < MAX_REFUSALS {
            let Some(mut request) = context.take(TX_QUEUE)? else { break };
            let header: Header = request.input.get()?;
            context.trace("from_guest", || header.to_json());
            let known = header.ports_from_guest().and_then(|ports| self.tokens.get(&ports)).copied();
            if let Some(token) = known
                && let Some(connection) = self.connections.get_mut(&token)
            {
                connection.receive(&header, &mut request.input);
                self.update_connection(token, context);
            } else if header.op == OP_RST {
                if let Some(ports) = header.ports_from_guest() {
                    self.unanswered.remove(&ports);
                }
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

        let is_pending = self.unanswered.len() < MAX_UNANSWERED && self.sockets.notify_listener(ports);
        if is_pending {
            self.unanswered.insert(ports, *header);
        }
        Ok(is_pending)
    }

    fn take_answers(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        while let Some((ports, stream)) = self.sockets.take_answer() {
            let Some(header) = self.unanswered.remove(&ports) else { continue };
            let is_open = match stream {
                Some(stream) => self.open(context, |_| Connection::from_guest(ports, stream, &header))?,
                None => false,
            };
            if !is_open {
                self.refusals.push_back(header.refusal());
            }
        }
        Ok(())
    }

    fn send_to_guest(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while !(self.refusals.is_empty() && self.rx_waiters.is_empty()) {
            let Some(mut request) = context.take(RX_QUEUE)? else { break };
            let mut header_buffer = request.reply.reserve(size_of::<Header>());
            if request.reply.remaining() == 0 {
                return Err(Fault::Driver("a receive buffer with no room for data"));
            }

            let mut header = self.refusals.pop_front();
            while header.is_none()
                && let Some(token) = self.rx_waiters.pop_front()
            {
                if let Some(connection) = self.connections.get_mut(&token) {
                    connection.is_queued = false;
                    header = connection.send(&mut request.reply);
                }
                self.update_connection(token, context);
            }
            let Some(header) = header else {
                context.put_back(request);
                break;
            };

            context.trace("to_guest", || header.to_json());
            header_buffer.put(&header)?;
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
        if !std::mem::replace(&mut self.is_watching_muxer, true) {
            context.watch(&self.sockets.doorbell, MUXER_TOKEN)?;
            for (token, restored) in &self.connections {
                context.watch(restored, *token)?;
            }
        }

        while let Some((guest, stream)) = self.sockets.take_host_connection() {
            self.open(context, |host| Connection::from_host(Ports { host, guest }, stream))?;
        }
        self.take_answers(context)?;
        while let Some(token) = self.woken.pop() {
            self.update_connection(token, context);
        }

        loop {
            self.receive_from_guest(context)?;
            let was_blocked = self.refusals.len() >= MAX_REFUSALS;
            self.send_to_guest(context)?;
            // No notification will come for packets that were left waiting behind refusals.
            if !was_blocked || self.refusals.len() >= MAX_REFUSALS {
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
        self.rx_waiters.clear();
        self.refusals.clear();
        self.unanswered.clear();
    }

    fn save(&self) -> Saved {
        let open = self
            .tokens
            .iter()
            .map(|(ports, token)| (*ports, self.connections.get(token).and_then(Connection::save)));
        let refused = self.refusals.iter().take(2 * MAX_CONNECTIONS).map(Header::ports_to_guest);
        let others = self.unanswered.keys().copied().chain(refused).map(|ports| (ports, None));
        json!(Snapshot { next_token: self.next_token, connections: open.chain(others).collect() })
    }

    /// A connection to a port that has been [offered](Muxer::accept_once) continues over that socket.
    /// The others are reset one by one, since a transport reset would close every connection.
    fn restore(&mut self, saved: Saved) -> io::Result<()> {
        let Snapshot { next_token, connections } = serde_json::from_value(saved)?;
        self.next_token = next_token % FIRST_TOKEN + FIRST_TOKEN;
        for ((ports, state), token) in connections.into_iter().zip(MUXER_TOKEN + 1..) {
            match state.and_then(|state| Some((self.sockets.take_offer(ports.host)?, state))) {
                Some((stream, state)) => {
                    self.tokens.insert(ports, token);
                    self.connections.insert(token, Connection::restore(ports, stream, state));
                }
                None => self.refusals.push_back(Header::to_guest(ports, OP_RST)),
            }
        }

        // A restored guest is already running programs, and none of them may take an offer meant for init.
        self.sockets.withdraw_offers();
        Ok(())
    }
}
