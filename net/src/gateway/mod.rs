//! The guest's router, which is the other end of every TCP connection that the guest makes.
//!
//! It runs in the machine's process, on the network device's thread, and decides nothing. It opens
//! no socket: all that it holds came over its link to the [`relay`](crate::relay).

mod buffers;
mod connection;
mod frames;
mod stack;
mod table;
#[cfg(test)]
mod tests;

use std::io;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use devices::net::{Peer, Port};
use devices::{Alarm, Readiness, Saved, Token};

use self::frames::Arrival;
use self::stack::Stack;
use self::table::{Table, Tools};
use crate::link::{self, ToGateway, ToRelay};

/// A connection's token is its ID, which is never one of these.
const LINK: Token = 0;
const ALARM: Token = 1;

/// The most messages from the relay in one turn, so that a flood of them starves nothing.
const MESSAGES_PER_TURN: usize = 256;

/// Timers may be this late, so that many share one pass over the table.
const SLACK: Duration = Duration::from_millis(100);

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
        let (message, stack, table) = (vec![0; link::MAX_LEN], Stack::new(), Table::default());
        Ok(Self {
            link,
            link_is_readable: false,
            message,
            stack,
            table,
            alarm: Alarm::new()?,
            is_watching: false,
        })
    }

    fn obey_relay(&mut self, port: &mut Port<'_, '_>) -> io::Result<()> {
        let tools = &mut Tools { stack: &mut self.stack, link: &self.link, port };
        for _ in 0..MESSAGES_PER_TURN {
            let (len, fd) = match link::receive(&self.link, &mut self.message) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.link_is_readable = false;
                    return Ok(());
                }
                received => received?,
            };
            match link::decode(&self.message, len).ok_or(io::ErrorKind::InvalidData)? {
                (ToGateway::Connected(id), _) => self.table.connected(id, fd, tools)?,
                (ToGateway::Incoming(id, guest_port), _) => self.table.incoming(id, guest_port, fd, tools),
                (ToGateway::Broken(id), _) => self.table.broken(id, tools)?,
                // The buffer has room for a few bytes more than a packet can carry.
                (ToGateway::Datagram(_), payload) if payload.len() > link::MAX_DATAGRAM => {}
                (ToGateway::Datagram(ends), payload) => {
                    tools.port.send(&tools.stack.framer.datagram(ends, payload), None)
                }
                (ToGateway::Unreachable(ends), _) => {
                    tools.port.send(&tools.stack.framer.port_unreachable(ends), None)
                }
            }
        }
        self.alarm.ring_by(Instant::now())
    }
}

impl Peer for Gateway {
    fn receive(&mut self, frame: &[u8], port: &mut Port<'_, '_>) -> io::Result<()> {
        match self.stack.framer.read(frame) {
            Some(Arrival::Tcp { ends, opens, packet }) => self.table.segment(
                ends,
                opens,
                packet,
                &mut Tools { stack: &mut self.stack, link: &self.link, port },
            )?,
            Some(Arrival::Udp(ends, payload)) => {
                link::send(&self.link, &ToRelay::Datagram(ends), payload, None)?
            }
            Some(Arrival::Reply(frame)) => port.send(&frame, None),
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
            self.obey_relay(port)?;
        }
        self.table.serve(&mut Tools { stack: &mut self.stack, link: &self.link, port })?;
        self.table.soonest.take().map_or(Ok(()), |due| self.alarm.ring_by(due.max(now + SLACK)))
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

    /// The guest's connections are reset.
    fn restore(&mut self, saved: Saved) -> io::Result<()> {
        serde::Deserialize::deserialize(saved).map(|saved| self.table.restore(saved)).map_err(io::Error::from)
    }
}
