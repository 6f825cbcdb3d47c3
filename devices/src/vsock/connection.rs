//! One stream between a guest socket and a host socket.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use super::packet::*;
use crate::{Reader, Readiness, Writer};

/// The credit given to the guest, and so the most we hold for a host socket that is not reading.
pub const BUFFER_LEN: u32 = 256 << 10;

/// The largest payload that Linux accepts.
const MAX_PAYLOAD: u32 = 64 << 10;

/// Linux charges each queued packet a fixed overhead that credit does not count, and resets a
/// connection that has some hundreds of small ones unread.
const MAX_UNREAD_PACKETS: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The host is connecting, and the guest has yet to be asked.
    Requesting,
    /// The guest has yet to answer.
    Requested,
    /// The guest is connecting, and has yet to be answered.
    Responding,
    Open,
    /// The guest has yet to be sent a reset.
    Resetting,
    /// The guest has forgotten the connection. Only the backlog is left to deliver.
    Closed,
}

#[derive(Debug)]
pub struct Connection {
    pub ports: Ports,
    /// Whether the device has this connection in line for receive buffers.
    pub in_line: bool,
    stream: UnixStream,
    phase: Phase,
    readable: bool,

    /// `SHUTDOWN_*` flags: the guest's, the host's, and those of the host's that the guest knows.
    guest_shut: u32,
    host_shut: u32,
    host_shut_told: u32,

    /// Guest data that the host socket had no room for.
    backlog: VecDeque<u8>,
    end_forwarded: bool,
    /// Free-running byte counts (section 5.10.6.3): passed to the host, and as last told to the guest.
    forwarded: u32,
    forwarded_told: u32,
    credit_asked: bool,

    sent: u32,
    guest_forwarded: u32,
    guest_buffer: u32,
    /// The value of `sent` after each packet that the guest has not reported reading.
    unread_packets: VecDeque<u32>,
}

/// What it takes to go on with an open connection over another host socket. This is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Bookmark {
    forwarded: u32,
    forwarded_told: u32,
    sent: u32,
    guest_forwarded: u32,
    guest_buffer: u32,
}

fn count(len: usize) -> u32 {
    u32::try_from(len).unwrap_or(u32::MAX)
}

impl Connection {
    pub fn from_host(ports: Ports, stream: UnixStream) -> Self {
        Self {
            ports,
            in_line: false,
            stream,
            phase: Phase::Requesting,
            readable: false,
            guest_shut: 0,
            host_shut: 0,
            host_shut_told: 0,
            backlog: VecDeque::new(),
            end_forwarded: false,
            forwarded: 0,
            forwarded_told: 0,
            credit_asked: false,
            sent: 0,
            guest_forwarded: 0,
            guest_buffer: 0,
            unread_packets: VecDeque::new(),
        }
    }

    pub fn from_guest(ports: Ports, stream: UnixStream, request: &Header) -> Self {
        let mut connection = Self { phase: Phase::Responding, ..Self::from_host(ports, stream) };
        connection.note_credit(request);
        connection
    }

    /// Absent unless it is open both ways, with nothing held back.
    pub fn bookmark(&self) -> Option<Bookmark> {
        let Self { forwarded, forwarded_told, sent, guest_forwarded, guest_buffer, .. } = *self;
        let is_plain =
            self.phase == Phase::Open && self.guest_shut | self.host_shut == 0 && self.backlog.is_empty();
        is_plain.then_some(Bookmark { forwarded, forwarded_told, sent, guest_forwarded, guest_buffer })
    }

    pub fn from_bookmark(ports: Ports, stream: UnixStream, bookmark: Bookmark) -> Self {
        let Bookmark { forwarded, forwarded_told, sent, guest_forwarded, guest_buffer } = bookmark;
        let (phase, fresh) = (Phase::Open, Self::from_host(ports, stream));
        Self { phase, forwarded, forwarded_told, sent, guest_forwarded, guest_buffer, ..fresh }
    }

    /// Whether the guest may use these ports for another connection.
    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub fn is_finished(&self) -> bool {
        self.is_closed() && self.backlog.is_empty()
    }

    pub fn host_ready(&mut self, readiness: Readiness) {
        self.readable |= readiness.readable;
        if readiness.hung_up {
            self.host_stopped_reading();
        } else if readiness.writable {
            self.flush_backlog();
        }
    }

    /// Handles a packet from the guest.
    pub fn receive(&mut self, header: &Header, payload: &mut Reader) {
        self.note_credit(header);
        match (self.phase, header.op.get()) {
            (_, OP_RST) => self.phase = Phase::Closed,
            (Phase::Requested, OP_RESPONSE) => self.phase = Phase::Open,
            (Phase::Open, OP_RW) => self.forward(payload, header.len.get() as usize),
            (Phase::Open, OP_SHUTDOWN) => self.guest_shut_down(header.flags.get() & SHUTDOWN_BOTH),
            (Phase::Open, OP_CREDIT_REQUEST) => self.credit_asked = true,
            (Phase::Open, OP_CREDIT_UPDATE) => {}
            _ => self.phase = Phase::Resetting,
        }
    }

    fn note_credit(&mut self, header: &Header) {
        self.guest_buffer = header.buf_alloc.get();
        self.guest_forwarded = header.fwd_cnt.get();
        let unread = self.sent.wrapping_sub(self.guest_forwarded);
        while self.unread_packets.pop_front_if(|end| self.sent.wrapping_sub(*end) >= unread).is_some() {}
    }

    fn forward(&mut self, payload: &mut Reader, len: usize) {
        let within_credit = self.backlog.len() + len <= BUFFER_LEN as usize;
        if !within_credit || len > payload.remaining() || self.guest_shut & SHUTDOWN_SEND != 0 {
            self.phase = Phase::Resetting;
            return;
        }
        if self.host_shut & SHUTDOWN_RECEIVE != 0 {
            return;
        }
        let attempt = if self.backlog.is_empty() { payload.send_to(&self.stream, len) } else { Ok(0) };
        let sent = match attempt {
            Ok(sent) => sent,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(_) => return self.host_stopped_reading(),
        };
        self.forwarded = self.forwarded.wrapping_add(count(sent));
        if std::io::copy(&mut payload.take((len - sent) as u64), &mut self.backlog).is_err() {
            self.phase = Phase::Resetting;
        }
    }

    fn flush_backlog(&mut self) {
        while !self.backlog.is_empty() {
            match (&self.stream).write(self.backlog.as_slices().0) {
                Ok(sent) => {
                    self.backlog.drain(..sent);
                    self.forwarded = self.forwarded.wrapping_add(count(sent));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => return self.host_stopped_reading(),
            }
        }
        // Only once, because a shutdown makes the socket ready, which leads back here.
        if self.guest_shut & SHUTDOWN_SEND != 0 && !std::mem::replace(&mut self.end_forwarded, true) {
            // This fails only if the host has closed its end, and then nobody needs telling.
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    fn host_stopped_reading(&mut self) {
        self.host_shut |= SHUTDOWN_RECEIVE;
        self.backlog = VecDeque::new();
    }

    fn guest_shut_down(&mut self, flags: u32) {
        self.guest_shut |= flags;
        if flags & SHUTDOWN_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        self.flush_backlog();
        // A clean close is a full shutdown answered by a reset (section 5.10.6.5).
        if self.guest_shut == SHUTDOWN_BOTH {
            self.phase = Phase::Resetting;
        }
    }

    /// How many bytes the guest has room for.
    fn credit(&self) -> u32 {
        if self.unread_packets.len() >= MAX_UNREAD_PACKETS {
            return 0;
        }
        self.guest_buffer.saturating_sub(self.sent.wrapping_sub(self.guest_forwarded))
    }

    /// The kind of packet that the guest is due, if any.
    pub fn due(&self) -> Option<u16> {
        let may_send = self.host_shut & SHUTDOWN_SEND == 0 && self.guest_shut & SHUTDOWN_RECEIVE == 0;
        // Linux sends no further ahead than its own buffer, if that is smaller than ours.
        let worth_telling = (BUFFER_LEN.min(self.guest_buffer) / 4).max(1);
        match self.phase {
            Phase::Requesting => Some(OP_REQUEST),
            Phase::Responding => Some(OP_RESPONSE),
            Phase::Resetting => Some(OP_RST),
            Phase::Requested | Phase::Closed => None,
            Phase::Open if self.host_shut != self.host_shut_told => Some(OP_SHUTDOWN),
            Phase::Open if self.readable && may_send && self.credit() > 0 => Some(OP_RW),
            Phase::Open => (self.credit_asked
                || self.forwarded.wrapping_sub(self.forwarded_told) >= worth_telling)
                .then_some(OP_CREDIT_UPDATE),
        }
    }

    /// Makes the next packet for the guest, writing any data to `payload`, which has room for some.
    pub fn send(&mut self, payload: &mut Writer) -> Option<Header> {
        let op = self.due()?;
        let mut header = Header::to_guest(self.ports, op);
        match op {
            OP_REQUEST => self.phase = Phase::Requested,
            OP_RESPONSE => self.phase = Phase::Open,
            OP_RST => self.phase = Phase::Closed,
            OP_SHUTDOWN => {
                header.flags = self.host_shut.into();
                self.host_shut_told = self.host_shut;
                if self.host_shut == SHUTDOWN_BOTH {
                    self.phase = Phase::Closed;
                }
            }
            OP_RW => match self.read_host(payload) {
                Some(len) => header.len = len.into(),
                None => return self.send(payload),
            },
            _ => {}
        }
        header.buf_alloc = BUFFER_LEN.into();
        header.fwd_cnt = self.forwarded.into();
        self.forwarded_told = self.forwarded;
        self.credit_asked = false;
        Some(header)
    }

    /// After `None`, data is no longer [`due`](Self::due).
    fn read_host(&mut self, payload: &mut Writer) -> Option<u32> {
        match payload.receive_from(&self.stream, self.credit().min(MAX_PAYLOAD) as usize) {
            Ok(len @ 1..) => {
                self.sent = self.sent.wrapping_add(count(len));
                self.unread_packets.push_back(self.sent);
                return Some(count(len));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Ok(0) | Err(_) => self.host_shut |= SHUTDOWN_SEND,
        }
        None
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
