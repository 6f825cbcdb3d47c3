//! The guest's router, which is the other end of every TCP connection that the guest makes.
//!
//! It runs in the machine's process, on the network device's thread, and enforces no policy. It opens no
//! socket: every socket that it holds came over its link to the [`relay`](crate::relay).

mod connection;
mod frames;
mod socket_pool;
mod stack;
mod table;
#[cfg(test)]
mod tests;

use std::io;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use devices::net::{Peer, Port};
use devices::{Alarm, Readiness, Saved, Token};

use self::frames::GuestFrame;
use self::stack::Stack;
use self::table::{GatewayIo, Table};
use crate::link::{self, ToGateway, ToRelay};

/// A connection's token is its ID, which is never one of these.
const LINK: Token = 0;
const ALARM: Token = 1;

/// The most messages from the relay in one turn, so that a flood of them starves nothing.
const MESSAGES_PER_TURN: usize = 256;

/// Timers may be this late, so that many share one pass over the table.
const TIMER_SLACK: Duration = Duration::from_millis(100);

/// The [`Peer`] of a guest's network device.
pub struct Gateway {
    /// Sending on it blocks, which holds a flooding guest back.
    link: UnixDatagram,
    link_is_readable: bool,
    message: Vec<u8>,
    stack: Stack,
    table: Table,
    alarm: Alarm,
    is_watching: bool,
}

impl Gateway {
    /// `link` comes from [`Relay::serve_gateway`](crate::relay::Relay::serve_gateway).
    pub fn new(link: UnixDatagram) -> io::Result<Self> {
        Ok(Self {
            link,
            link_is_readable: false,
            message: vec![0; link::MAX_LEN],
            stack: Stack::new(),
            table: Table::default(),
            alarm: Alarm::new()?,
            is_watching: false,
        })
    }

    fn handle_relay_messages(&mut self, port: &mut Port<'_, '_>) -> io::Result<()> {
        let gateway = &mut GatewayIo { stack: &mut self.stack, link: &self.link, port };
        for _ in 0..MESSAGES_PER_TURN {
            let (len, fd) = match link::receive(&self.link, &mut self.message) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.link_is_readable = false;
                    return Ok(());
                }
                received => received?,
            };
            match link::decode(&self.message, len).ok_or(io::ErrorKind::InvalidData)? {
                (ToGateway::Connected(id), _) => self.table.connected(id, fd, gateway)?,
                (ToGateway::Incoming(id, guest_port), _) => {
                    self.table.incoming(id, guest_port, fd, gateway)?
                }
                (ToGateway::Broken(id), _) => self.table.broken(id, gateway)?,
                // The buffer has room for a few bytes more than a packet can carry.
                (ToGateway::Datagram(_), payload) if payload.len() > link::MAX_DATAGRAM => {}
                (ToGateway::Datagram(ends), payload) => {
                    gateway.port.send(&gateway.stack.framer.datagram(ends, payload), None)
                }
                (ToGateway::Unreachable(ends), _) => {
                    gateway.port.send(&gateway.stack.framer.port_unreachable(ends), None)
                }
            }
        }
        self.alarm.ring_by(Instant::now())
    }
}

impl Peer for Gateway {
    fn receive(&mut self, frame: &[u8], port: &mut Port<'_, '_>) -> io::Result<()> {
        match self.stack.framer.read(frame) {
            Some(GuestFrame::Tcp { ends, is_syn, packet }) => self.table.segment(
                ends,
                is_syn,
                packet,
                &mut GatewayIo { stack: &mut self.stack, link: &self.link, port },
            )?,
            Some(GuestFrame::Udp(ends, payload)) => {
                link::send(&self.link, &ToRelay::Datagram(ends), payload, None)?
            }
            Some(GuestFrame::Reply(frame)) => port.send(&frame, None),
            None => port.context.trace("ignored", || devices::json!({ "bytes": frame.len() })),
        }
        Ok(())
    }

    fn serve(&mut self, port: &mut Port<'_, '_>) -> io::Result<()> {
        if !std::mem::replace(&mut self.is_watching, true) {
            port.context.watch(&self.link, LINK)?;
            port.context.watch(&self.alarm, ALARM)?;
        }

        let now = Instant::now();
        if self.alarm.take_due(now) {
            self.table.wake_due(now);
        }
        if self.link_is_readable {
            self.handle_relay_messages(port)?;
        }
        self.table.serve(&mut GatewayIo { stack: &mut self.stack, link: &self.link, port })?;
        self.table.next_deadline.take().map_or(Ok(()), |due| self.alarm.ring_by(due.max(now + TIMER_SLACK)))
    }

    fn ready(&mut self, token: Token, readiness: Readiness) {
        match token {
            LINK => self.link_is_readable |= readiness.readable,
            id => self.table.ready(id, readiness),
        }
    }

    fn save(&self) -> Saved {
        devices::json!(self.table.save())
    }

    /// Connections do not survive a snapshot, so the guest gets a reset for each.
    fn restore(&mut self, saved: Saved) -> io::Result<()> {
        serde::Deserialize::deserialize(saved).map(|saved| self.table.restore(saved)).map_err(io::Error::from)
    }
}
