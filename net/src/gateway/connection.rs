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

/// How long the guest gets to take what its peer sent before a reset.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// How long the guest gets to answer a caller.
const ANSWER_WITHIN: Duration = Duration::from_secs(30);

pub struct Connection {
    pub stream: UnixStream,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// The number of the first byte that the relay has not been given.
    first_unread: TcpSeqNumber,
    readable: bool,
    writable: bool,
    /// The relay will send no more.
    host_ended: bool,
    /// Both ends have closed in good order, though bytes may still wait for the relay.
    is_settled: bool,
    has_shut_down: bool,
    reset_by: Option<Instant>,
}

/// What a connection needs next.
pub enum Fate {
    /// An event, or else this time to come.
    Waits(Option<Instant>),
    Ended,
    /// It has ended in a reset, which the relay should hear of.
    Broken,
}

impl Connection {
    /// `stream` must not block.
    pub fn new(socket: Socket<'static>, stream: UnixStream) -> Self {
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle = sockets.add(socket);
        let (host_ended, is_settled, has_shut_down, reset_by) = (false, false, false, None);
        Self {
            stream,
            sockets,
            handle,
            first_unread: TcpSeqNumber(0),
            readable: false,
            writable: true,
            host_ended,
            is_settled,
            has_shut_down,
            reset_by,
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

    pub fn host_ready(&mut self, readiness: Readiness) {
        self.readable |= readiness.readable;
        self.writable |= readiness.writable;
    }

    /// The guest gets what has already come, and then a reset.
    pub fn host_broke(&mut self) {
        self.reset_by.get_or_insert_with(|| Instant::now() + LAST_WORDS);
    }

    /// `packet` must hold a whole TCP header.
    pub fn receive(&mut self, packet: &[u8], stack: &mut Stack, port: &mut Port<'_, '_>) {
        let segment = TcpPacket::new_unchecked(Ipv4Packet::new_unchecked(packet).payload());
        let (before, len) = (self.state(), segment.payload().len());
        if matches!(before, State::Listen | State::SynSent) {
            self.first_unread = segment.seq_number() + 1;
        } else if len > 0 {
            // Just after the handshake smoltcp takes its window for wider than its buffer, and would panic.
            let end = (segment.seq_number() + len).0.wrapping_sub(self.first_unread.0);
            let capacity = self.sockets.get::<Socket<'_>>(self.handle).recv_capacity();
            if usize::try_from(end).is_ok_and(|end| end > capacity) {
                return;
            }
            // It would also take the FIN of a segment whose last bytes it had no room for.
            if segment.fin() {
                return split_off_fin(packet, len).iter().for_each(|part| self.receive(part, stack, port));
            }
        }
        stack.receive(self.brought_into_window(packet).as_deref().unwrap_or(packet), &mut self.sockets, port);
        // A reset in TIME-WAIT comes after both streams have ended whole (RFC 1337).
        self.is_settled |=
            matches!(before, State::LastAck | State::TimeWait) && self.state() == State::Closed;
    }

    /// A scaled window can shrink by rounding, which leaves the guest a few bytes past its edge. While it
    /// is shut, smoltcp would ignore every bare ACK from there, and each side would wait for the other.
    fn brought_into_window(&self, packet: &[u8]) -> Option<Vec<u8>> {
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

    /// Moves all the bytes that can move. `finish` is called just before the guest's end is passed on.
    pub fn serve(
        &mut self,
        stack: &mut Stack,
        port: &mut Port<'_, '_>,
        finish: impl FnOnce() -> io::Result<()>,
    ) -> Fate {
        if self.send_to_host(finish).and(self.take_from_host()).is_err() {
            self.host_broke();
        }
        let socket = self.sockets.get_mut::<Socket<'_>>(self.handle);
        socket.set_timeout((socket.state() == State::SynSent).then(|| ANSWER_WITHIN.into()));
        let is_delivered = self.host_ended && socket.send_queue() == 0;
        if self.reset_by.is_some_and(|deadline| is_delivered || deadline <= Instant::now()) {
            socket.abort();
        }
        // smoltcp would empty its buffers when TIME-WAIT ran out. This link needs no such wait.
        let delay = if self.is_settled { None } else { stack.transmit(&mut self.sockets, port) };
        let is_sent = !port.is_congested();
        self.is_settled |= is_sent && self.state() == State::TimeWait;
        match self.state() {
            _ if self.is_settled && (self.has_shut_down || self.reset_by.is_some()) => Fate::Ended,
            State::Closed | State::Listen if is_sent && !self.is_settled => Fate::Broken,
            _ => {
                Fate::Waits(delay.map(|delay| Instant::now() + delay).into_iter().chain(self.reset_by).min())
            }
        }
    }

    fn send_to_host(&mut self, finish: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let socket = self.sockets.get_mut::<Socket<'_>>(self.handle);
        while self.writable && socket.can_recv() {
            let written = socket.recv(|bytes| counted(self.stream.write(bytes))).map_err(io::Error::other)?;
            let written = unless_blocked(written)?;
            (self.writable, self.first_unread) =
                (written.is_some(), self.first_unread + written.unwrap_or(0));
        }
        if !self.has_shut_down && socket.peek(0) == Err(RecvError::Finished) {
            self.has_shut_down = true;
            finish().and_then(|()| base::os::sockets::finish(&self.stream))?;
        }
        Ok(())
    }

    fn take_from_host(&mut self) -> io::Result<()> {
        let socket = self.sockets.get_mut::<Socket<'_>>(self.handle);
        while self.readable && !self.host_ended && socket.can_send() {
            let read = socket.send(|room| counted(self.stream.read(room))).map_err(io::Error::other)?;
            let read = unless_blocked(read).inspect_err(|_| self.host_ended = true)?;
            (self.readable, self.host_ended) = (read.is_some(), read == Some(0));
            if self.host_ended && self.reset_by.is_none() {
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

/// The form in which smoltcp takes the outcome of a read or a write.
fn counted(outcome: io::Result<usize>) -> (usize, io::Result<usize>) {
    (*outcome.as_ref().unwrap_or(&0), outcome)
}

fn unless_blocked(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
