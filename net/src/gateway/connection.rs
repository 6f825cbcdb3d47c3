//! One TCP connection: a smoltcp socket towards the guest, and a Unix socket towards the relay.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use devices::Readiness;
use devices::net::Port;
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{RecvError, Socket, State};
use smoltcp::wire::{Ipv4Packet, TcpPacket, TcpSeqNumber};

use super::stack::Stack;

/// After the peer resets a connection, how long the guest has to read the data that came before the reset.
const RESET_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// How long the guest has to accept an inbound connection.
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Connection {
    pub stream: UnixStream,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// The sequence number of the first byte that has not been written to the relay.
    first_unread: TcpSeqNumber,
    readable: bool,
    writable: bool,
    /// The relay will send no more.
    host_ended: bool,
    /// Both sides have closed cleanly, though bytes may still be waiting for the relay.
    is_closed_cleanly: bool,
    has_shut_down: bool,
    reset_deadline: Option<Instant>,
}

/// What a connection needs next.
pub enum Status {
    /// It waits for an event, or for this deadline.
    Waiting(Option<Instant>),
    Ended,
    /// It has ended in a reset, which the relay should hear of.
    Broken,
}

impl Connection {
    /// `stream` must not block.
    pub fn new(socket: Socket<'static>, stream: UnixStream) -> Self {
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle = sockets.add(socket);
        Self {
            stream,
            sockets,
            handle,
            first_unread: TcpSeqNumber(0),
            readable: false,
            writable: true,
            host_ended: false,
            is_closed_cleanly: false,
            has_shut_down: false,
            reset_deadline: None,
        }
    }

    pub fn into_socket(mut self) -> Socket<'static> {
        let smoltcp::socket::Socket::Tcp(socket) = self.sockets.remove(self.handle);
        socket
    }

    fn state(&self) -> State {
        self.sockets.get::<Socket<'_>>(self.handle).state()
    }

    /// Whether a SYN from the guest would be a repeat, and not a new connection.
    pub fn is_opening(&self) -> bool {
        self.state() == State::SynReceived
    }

    /// Whether it is an inbound connection that the guest has yet to answer.
    pub fn is_calling(&self) -> bool {
        self.state() == State::SynSent
    }

    pub fn is_refused(&self) -> bool {
        self.state() == State::Closed
    }

    pub fn host_ready(&mut self, readiness: Readiness) {
        self.readable |= readiness.readable;
        self.writable |= readiness.writable;
    }

    /// Schedules a reset, which the guest gets after the data that has already arrived.
    pub fn host_reset(&mut self) {
        self.reset_deadline.get_or_insert_with(|| Instant::now() + RESET_GRACE_PERIOD);
    }

    /// `packet` must hold a whole TCP header.
    pub fn receive(&mut self, packet: &[u8], stack: &mut Stack, port: &mut Port<'_, '_>) {
        let segment = TcpPacket::new_unchecked(Ipv4Packet::new_unchecked(packet).payload());
        let before = self.state();
        let len = segment.payload().len();
        if matches!(before, State::Listen | State::SynSent) {
            self.first_unread = segment.seq_number() + 1;
        } else if len > 0 {
            // Just after the handshake, smoltcp takes its window to be wider than its buffer, and would
            // panic.
            let end = (segment.seq_number() + len).0.wrapping_sub(self.first_unread.0);
            let capacity = self.sockets.get::<Socket<'_>>(self.handle).recv_capacity();
            if usize::try_from(end).is_ok_and(|end| end > capacity) {
                return;
            }
            // smoltcp would also accept the FIN of a segment whose last bytes it had no room for.
            if segment.fin() {
                for part in &split_off_fin(packet, len) {
                    self.receive(part, stack, port);
                }
                return;
            }
        }

        stack.receive(self.moved_into_window(packet).as_deref().unwrap_or(packet), &mut self.sockets, port);
        // A reset in TIME-WAIT comes after both streams have ended whole (RFC 1337).
        self.is_closed_cleanly |=
            matches!(before, State::LastAck | State::TimeWait) && self.state() == State::Closed;
    }

    /// Returns a copy of a bare ACK from just past the receive window, with its sequence number moved inside.
    /// A scaled window can shrink by rounding, which leaves the guest a few bytes past its edge. While the
    /// window is zero, smoltcp would ignore every such ACK, and each side would wait for the other.
    fn moved_into_window(&self, packet: &[u8]) -> Option<Vec<u8>> {
        let socket = self.sockets.get::<Socket<'_>>(self.handle);
        let segment = TcpPacket::new_unchecked(Ipv4Packet::new_unchecked(packet).payload());
        let expected = self.first_unread + socket.recv_queue();
        let is_bare = segment.segment_len() == 0 && !segment.rst();
        let is_receiving = matches!(socket.state(), State::Established | State::FinWait1 | State::FinWait2);
        let is_just_past = (1..256).contains(&segment.seq_number().0.wrapping_sub(expected.0));
        (is_bare && is_receiving && is_just_past).then(|| {
            let mut moved = Ipv4Packet::new_unchecked(packet.to_vec());
            TcpPacket::new_unchecked(moved.payload_mut()).set_seq_number(expected);
            moved.into_inner()
        })
    }

    /// Copies as much as it can in both directions. `finish` is called just before the guest's FIN is
    /// forwarded.
    pub fn serve(
        &mut self,
        stack: &mut Stack,
        port: &mut Port<'_, '_>,
        finish: impl FnOnce() -> io::Result<()>,
    ) -> Status {
        if self.send_to_host(finish).and(self.receive_from_host()).is_err() {
            self.host_reset();
        }

        let socket = self.sockets.get_mut::<Socket<'_>>(self.handle);
        socket.set_timeout((socket.state() == State::SynSent).then(|| ACCEPT_TIMEOUT.into()));
        let is_delivered = self.host_ended && socket.send_queue() == 0;
        if self.reset_deadline.is_some_and(|deadline| is_delivered || deadline <= Instant::now()) {
            socket.abort();
        }

        // smoltcp would empty its buffers when TIME-WAIT ran out. This link needs no such wait.
        let delay = if self.is_closed_cleanly { None } else { stack.transmit(&mut self.sockets, port) };
        let is_sent = !port.is_congested();
        self.is_closed_cleanly |= is_sent && self.state() == State::TimeWait;
        match self.state() {
            _ if self.is_closed_cleanly && (self.has_shut_down || self.reset_deadline.is_some()) => {
                Status::Ended
            }
            State::Closed | State::Listen if is_sent && !self.is_closed_cleanly => Status::Broken,
            _ => {
                let timer = delay.map(|delay| Instant::now() + delay);
                Status::Waiting(timer.into_iter().chain(self.reset_deadline).min())
            }
        }
    }

    fn send_to_host(&mut self, finish: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let socket = self.sockets.get_mut::<Socket<'_>>(self.handle);
        while self.writable && socket.can_recv() {
            let written =
                socket.recv(|bytes| with_count(self.stream.write(bytes))).map_err(io::Error::other)?;
            let written = unless_blocked(written)?;
            self.writable = written.is_some();
            self.first_unread += written.unwrap_or(0);
        }
        if !self.has_shut_down && socket.peek(0) == Err(RecvError::Finished) {
            self.has_shut_down = true;
            finish().and_then(|()| base::os::sockets::finish(&self.stream))?;
        }
        Ok(())
    }

    fn receive_from_host(&mut self) -> io::Result<()> {
        let socket = self.sockets.get_mut::<Socket<'_>>(self.handle);
        while self.readable && !self.host_ended && socket.can_send() {
            let read = socket.send(|room| with_count(self.stream.read(room))).map_err(io::Error::other)?;
            let read = unless_blocked(read).inspect_err(|_| self.host_ended = true)?;
            self.readable = read.is_some();
            self.host_ended = read == Some(0);
            if self.host_ended && self.reset_deadline.is_none() {
                socket.close();
            }
        }
        Ok(())
    }
}

/// Makes one packet of the `len` bytes of data in `packet`, and another of its FIN.
fn split_off_fin(packet: &[u8], len: usize) -> [Vec<u8>; 2] {
    let [mut data, mut fin] = [packet; 2].map(|packet| Ipv4Packet::new_unchecked(packet.to_vec()));
    TcpPacket::new_unchecked(data.payload_mut()).set_fin(false);
    fin.set_total_len(fin.total_len() - u16::try_from(len).unwrap_or(0));
    let mut segment = TcpPacket::new_unchecked(fin.payload_mut());
    segment.set_seq_number(segment.seq_number() + len);
    [data, fin].map(Ipv4Packet::into_inner)
}

/// Pairs the outcome of a read or a write with its byte count, as smoltcp's callbacks must.
fn with_count(outcome: io::Result<usize>) -> (usize, io::Result<usize>) {
    (*outcome.as_ref().unwrap_or(&0), outcome)
}

fn unless_blocked(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
