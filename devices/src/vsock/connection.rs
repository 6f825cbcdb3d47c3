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
    /// The host is connecting, and `OP_REQUEST` has not been sent to the guest yet.
    Requesting,
    /// `OP_REQUEST` has been sent, and the guest has not answered yet.
    Requested,
    /// The guest is connecting, and `OP_RESPONSE` has not been sent yet.
    Responding,
    Open,
    /// `OP_RST` must be sent to the guest.
    Resetting,
    /// The guest has forgotten the connection. Only the backlog is left to deliver.
    Closed,
}

#[derive(Debug)]
pub struct Connection {
    pub ports: Ports,
    /// Whether this connection is in the device's queue for receive buffers.
    pub is_queued: bool,
    stream: UnixStream,
    phase: Phase,
    readable: bool,

    /// The `SHUTDOWN_*` flags that the guest has sent.
    guest_shutdown: u32,
    /// The `SHUTDOWN_*` flags of the host socket.
    host_shutdown: u32,
    /// The value of `host_shutdown` that was last sent to the guest.
    host_shutdown_sent: u32,

    /// Guest data that the host socket had no room for.
    backlog: VecDeque<u8>,
    eof_forwarded: bool,
    /// The free-running count of bytes passed to the host (section 5.10.6.3).
    forwarded: u32,
    /// The value of `forwarded` that was last sent to the guest.
    forwarded_told: u32,
    credit_requested: bool,

    sent: u32,
    guest_forwarded: u32,
    guest_buffer: u32,
    /// The value of `sent` after each packet that the guest has not reported reading.
    unread_packets: VecDeque<u32>,
}

/// The state needed to restore an open connection over another host socket. This is stored in snapshots, so
/// it must stay compatible.
#[derive(Serialize, Deserialize)]
pub struct SavedConnection {
    forwarded: u32,
    forwarded_told: u32,
    sent: u32,
    guest_forwarded: u32,
    guest_buffer: u32,
}

fn to_u32(len: usize) -> u32 {
    u32::try_from(len).unwrap_or(u32::MAX)
}

impl Connection {
    pub fn from_host(ports: Ports, stream: UnixStream) -> Self {
        Self {
            ports,
            is_queued: false,
            stream,
            phase: Phase::Requesting,
            readable: false,
            guest_shutdown: 0,
            host_shutdown: 0,
            host_shutdown_sent: 0,
            backlog: VecDeque::new(),
            eof_forwarded: false,
            forwarded: 0,
            forwarded_told: 0,
            credit_requested: false,
            sent: 0,
            guest_forwarded: 0,
            guest_buffer: 0,
            unread_packets: VecDeque::new(),
        }
    }

    pub fn from_guest(ports: Ports, stream: UnixStream, request: &Header) -> Self {
        let mut connection = Self { phase: Phase::Responding, ..Self::from_host(ports, stream) };
        connection.update_credit(request);
        connection
    }

    /// Returns `None` unless the connection is open in both directions and has no backlog.
    pub fn save(&self) -> Option<SavedConnection> {
        let Self { forwarded, forwarded_told, sent, guest_forwarded, guest_buffer, .. } = *self;
        let can_be_saved = self.phase == Phase::Open
            && self.guest_shutdown | self.host_shutdown == 0
            && self.backlog.is_empty();
        can_be_saved.then_some(SavedConnection {
            forwarded,
            forwarded_told,
            sent,
            guest_forwarded,
            guest_buffer,
        })
    }

    pub fn restore(ports: Ports, stream: UnixStream, saved: SavedConnection) -> Self {
        let SavedConnection { forwarded, forwarded_told, sent, guest_forwarded, guest_buffer } = saved;
        let fresh = Self::from_host(ports, stream);
        Self { phase: Phase::Open, forwarded, forwarded_told, sent, guest_forwarded, guest_buffer, ..fresh }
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
        self.update_credit(header);
        match (self.phase, header.op.get()) {
            (_, OP_RST) => self.phase = Phase::Closed,
            (Phase::Requested, OP_RESPONSE) => self.phase = Phase::Open,
            (Phase::Open, OP_RW) => self.forward(payload, header.len.get() as usize),
            (Phase::Open, OP_SHUTDOWN) => self.handle_guest_shutdown(header.flags.get() & SHUTDOWN_BOTH),
            (Phase::Open, OP_CREDIT_REQUEST) => self.credit_requested = true,
            (Phase::Open, OP_CREDIT_UPDATE) => {}
            _ => self.phase = Phase::Resetting,
        }
    }

    fn update_credit(&mut self, header: &Header) {
        self.guest_buffer = header.buf_alloc.get();
        self.guest_forwarded = header.fwd_cnt.get();
        let unread = self.sent.wrapping_sub(self.guest_forwarded);
        while self.unread_packets.pop_front_if(|end| self.sent.wrapping_sub(*end) >= unread).is_some() {}
    }

    fn forward(&mut self, payload: &mut Reader, len: usize) {
        let within_credit = self.backlog.len() + len <= BUFFER_LEN as usize;
        if !within_credit || len > payload.remaining() || self.guest_shutdown & SHUTDOWN_SEND != 0 {
            self.phase = Phase::Resetting;
            return;
        }
        if self.host_shutdown & SHUTDOWN_RECEIVE != 0 {
            return;
        }

        let attempt = if self.backlog.is_empty() { payload.send_to(&self.stream, len) } else { Ok(0) };
        let sent = match attempt {
            Ok(sent) => sent,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(_) => return self.host_stopped_reading(),
        };
        self.forwarded = self.forwarded.wrapping_add(to_u32(sent));
        if std::io::copy(&mut payload.take((len - sent) as u64), &mut self.backlog).is_err() {
            self.phase = Phase::Resetting;
        }
    }

    fn flush_backlog(&mut self) {
        while !self.backlog.is_empty() {
            match (&self.stream).write(self.backlog.as_slices().0) {
                Ok(sent) => {
                    self.backlog.drain(..sent);
                    self.forwarded = self.forwarded.wrapping_add(to_u32(sent));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => return self.host_stopped_reading(),
            }
        }
        // Only once, because a shutdown makes the socket ready, which leads back here.
        if self.guest_shutdown & SHUTDOWN_SEND != 0 && !std::mem::replace(&mut self.eof_forwarded, true) {
            // This fails only if the host has closed its end, and then nobody needs telling.
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    fn host_stopped_reading(&mut self) {
        self.host_shutdown |= SHUTDOWN_RECEIVE;
        self.backlog = VecDeque::new();
    }

    fn handle_guest_shutdown(&mut self, flags: u32) {
        self.guest_shutdown |= flags;
        if flags & SHUTDOWN_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        self.flush_backlog();
        // A clean close is a full shutdown answered by a reset (section 5.10.6.5).
        if self.guest_shutdown == SHUTDOWN_BOTH {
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

    /// The operation of the next packet to send to the guest, if there is one.
    pub fn next_op(&self) -> Option<u16> {
        let may_send = self.host_shutdown & SHUTDOWN_SEND == 0 && self.guest_shutdown & SHUTDOWN_RECEIVE == 0;
        // Linux sends no further ahead than its own buffer, if that is smaller than ours.
        let update_threshold = (BUFFER_LEN.min(self.guest_buffer) / 4).max(1);
        let unreported = self.forwarded.wrapping_sub(self.forwarded_told);

        match self.phase {
            Phase::Requesting => Some(OP_REQUEST),
            Phase::Responding => Some(OP_RESPONSE),
            Phase::Resetting => Some(OP_RST),
            Phase::Requested | Phase::Closed => None,
            Phase::Open if self.host_shutdown != self.host_shutdown_sent => Some(OP_SHUTDOWN),
            Phase::Open if self.readable && may_send && self.credit() > 0 => Some(OP_RW),
            Phase::Open if self.credit_requested || unreported >= update_threshold => Some(OP_CREDIT_UPDATE),
            Phase::Open => None,
        }
    }

    /// Makes the next packet for the guest, writing any data to `payload`, which has room for some.
    pub fn send(&mut self, payload: &mut Writer) -> Option<Header> {
        let op = self.next_op()?;
        let mut header = Header::to_guest(self.ports, op);
        match op {
            OP_REQUEST => self.phase = Phase::Requested,
            OP_RESPONSE => self.phase = Phase::Open,
            OP_RST => self.phase = Phase::Closed,
            OP_SHUTDOWN => {
                header.flags = self.host_shutdown.into();
                self.host_shutdown_sent = self.host_shutdown;
                if self.host_shutdown == SHUTDOWN_BOTH {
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
        self.credit_requested = false;
        Some(header)
    }

    /// Reads from the host socket into `payload`. After `None`, [`next_op`](Self::next_op) no longer gives `OP_RW`.
    fn read_host(&mut self, payload: &mut Writer) -> Option<u32> {
        match payload.receive_from(&self.stream, self.credit().min(MAX_PAYLOAD) as usize) {
            Ok(len @ 1..) => {
                self.sent = self.sent.wrapping_add(to_u32(len));
                self.unread_packets.push_back(self.sent);
                return Some(to_u32(len));
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Ok(0) | Err(_) => self.host_shutdown |= SHUTDOWN_SEND,
        }
        None
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
