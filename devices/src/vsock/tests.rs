#![expect(clippy::cast_possible_truncation, reason = "test payloads are small")]

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use zerocopy::{FromBytes, IntoBytes};

use super::connection::BUFFER_LEN;
use super::packet::*;
use super::*;
use crate::mock::MockDriver;

const PORTS: Ports = Ports { host: 7, guest: 5000 };

struct Guest {
    driver: MockDriver,
    muxer: Muxer,
    buffer: u32,
    consumed: u32,
    offered: bool,
}

impl Guest {
    fn new() -> Self {
        let (device, muxer) = Vsock::new().unwrap();
        Self { driver: MockDriver::new(device), muxer, buffer: 1 << 20, consumed: 0, offered: false }
    }

    fn header(&self, ports: Ports, op: u16) -> Header {
        Header {
            src_cid: GUEST_CID.into(),
            dst_cid: HOST_CID.into(),
            src_port: ports.guest.into(),
            dst_port: ports.host.into(),
            buf_alloc: self.buffer.into(),
            fwd_cnt: self.consumed.into(),
            ..Header::to_guest(ports, op)
        }
    }

    fn send(&mut self, ports: Ports, op: u16, flags: u32, data: &[u8]) {
        let header =
            Header { flags: flags.into(), len: (data.len() as u32).into(), ..self.header(ports, op) };
        self.driver.request(TX_QUEUE, &[header.as_bytes(), data].concat(), 0);
    }

    fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        if !self.offered {
            self.driver.submit(RX_QUEUE, &[], 44 + 4096);
        }
        self.driver.run().unwrap();
        let packet = self.driver.collect(RX_QUEUE);
        self.offered = packet.is_none();
        let packet = packet?;
        let (header, data) = Header::read_from_prefix(&packet).unwrap();
        assert_eq!(header.len.get() as usize, data.len());
        Some((header, data.to_vec()))
    }

    fn expect(&mut self, op: u16) -> Header {
        let (header, _) = self.receive().expect("no packet came");
        assert_eq!(header.op.get(), op);
        header
    }

    fn connect(&mut self, ports: Ports) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.muxer.accept_once(ports.host, theirs).unwrap();
        self.send(ports, OP_REQUEST, 0, &[]);
        self.expect(OP_RESPONSE);
        ours
    }

    fn call(&mut self, port: u32) -> (UnixStream, Ports) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.muxer.connect(port, theirs).unwrap();
        let request = self.expect(OP_REQUEST);
        assert_eq!(request.dst_port, port);
        (ours, Ports { host: request.src_port.get(), guest: port })
    }

    /// Reads `host` to its end while the device works.
    fn read_to_end(&mut self, mut host: &UnixStream) -> Vec<u8> {
        host.set_nonblocking(true).unwrap();
        let mut data = Vec::new();
        for _ in 0..100 {
            self.driver.run().unwrap();
            if host.read_to_end(&mut data).is_ok() {
                return data;
            }
        }
        panic!("the host socket was never closed");
    }
}

#[test]
fn an_offer_admits_one_connection() {
    let mut guest = Guest::new();
    let _host = guest.connect(PORTS);
    for ports in [Ports { guest: 5001, ..PORTS }, Ports { host: 8, ..PORTS }] {
        guest.send(ports, OP_REQUEST, 0, &[]);
        assert_eq!(guest.expect(OP_RST).dst_port, ports.guest);
    }
}

#[test]
fn only_the_host_can_be_called() {
    let mut guest = Guest::new();
    guest.muxer.accept_once(PORTS.host, UnixStream::pair().unwrap().0).unwrap();
    let header = Header { dst_cid: 4.into(), ..guest.header(PORTS, OP_REQUEST) };
    guest.driver.request(TX_QUEUE, header.as_bytes(), 0);
    assert_eq!(guest.expect(OP_RST).src_cid, 4);
}

#[test]
fn a_refused_call_closes_the_host_socket() {
    let mut guest = Guest::new();
    let (host, ports) = guest.call(9);
    guest.send(ports, OP_RST, 0, &[]);
    assert_eq!(guest.read_to_end(&host), b"");
    assert!(guest.receive().is_none());
}

#[test]
fn each_side_can_close_its_half_and_still_read() {
    let mut guest = Guest::new();
    let mut host = guest.connect(PORTS);
    guest.send(PORTS, OP_RW, 0, b"question");
    guest.send(PORTS, OP_SHUTDOWN, SHUTDOWN_SEND, &[]);
    assert_eq!(guest.read_to_end(&host), b"question");
    host.write_all(b"answer").unwrap();
    assert_eq!(guest.receive().unwrap().1, b"answer");

    let other = Ports { guest: 5001, ..PORTS };
    let host = guest.connect(other);
    host.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.expect(OP_SHUTDOWN).flags, SHUTDOWN_SEND);
    guest.send(other, OP_RW, 0, b"late");
    guest.send(other, OP_SHUTDOWN, SHUTDOWN_BOTH, &[]);
    guest.expect(OP_RST);
    assert_eq!(guest.read_to_end(&host), b"late");
}

#[test]
fn data_sent_before_the_host_closes_arrives() {
    let mut guest = Guest::new();
    guest.connect(PORTS).write_all(b"final data").unwrap();
    let packets: Vec<_> = std::iter::from_fn(|| guest.receive()).collect();
    assert!(packets.iter().any(|(_, data)| data == b"final data"));
    assert_eq!(packets.last().unwrap().0.flags, SHUTDOWN_BOTH);
}

#[test]
fn the_host_sends_no_more_than_the_guest_has_room_for() {
    let mut guest = Guest { buffer: 10, ..Guest::new() };
    let mut host = guest.connect(PORTS);
    host.write_all(b"0123456789abcdef").unwrap();
    assert_eq!(guest.receive().unwrap().1, b"0123456789");
    assert!(guest.receive().is_none());
    guest.consumed = 4;
    guest.send(PORTS, OP_CREDIT_UPDATE, 0, &[]);
    assert_eq!(guest.receive().unwrap().1, b"abcd");
}

#[test]
fn small_packets_wait_for_the_guest_to_read() {
    let mut guest = Guest::new();
    let mut host = guest.connect(PORTS);
    let delivered = (0..300).filter(|_| host.write_all(b"x").is_ok() && guest.receive().is_some()).count();
    assert_eq!(delivered, 256);
    guest.consumed = 256;
    guest.send(PORTS, OP_CREDIT_UPDATE, 0, &[]);
    assert_eq!(guest.receive().unwrap().1.len(), 44);
}

#[test]
fn a_guest_that_overruns_its_credit_is_reset_and_loses_nothing_it_was_owed() {
    let mut guest = Guest::new();
    let host = guest.connect(PORTS);
    let mut sent = Vec::new();
    for round in 0..=255 {
        let chunk = [round; 32 << 10];
        guest.send(PORTS, OP_RW, 0, &chunk);
        if guest.receive().is_some_and(|(header, _)| header.op == OP_RST) {
            break;
        }
        sent.extend(chunk);
    }
    assert!((BUFFER_LEN as usize..4 << 20).contains(&sent.len()));
    assert!(guest.read_to_end(&host) == sent);
}

#[test]
fn credit_returns_as_the_host_reads_and_on_request() {
    let mut guest = Guest::new();
    let _host = guest.connect(PORTS);
    guest.send(PORTS, OP_RW, 0, b"abc");
    assert!(guest.receive().is_none());
    guest.send(PORTS, OP_CREDIT_REQUEST, 0, &[]);
    assert_eq!(guest.expect(OP_CREDIT_UPDATE).fwd_cnt, 3);
    guest.send(PORTS, OP_RW, 0, &[0; 64 << 10]);
    assert_eq!(guest.expect(OP_CREDIT_UPDATE).fwd_cnt, 3 + (64 << 10));
}

#[test]
fn many_connections_keep_their_own_data() {
    let mut guest = Guest::new();
    let mut calls: Vec<_> = (0..200).map(|_| guest.call(9)).collect();
    for (host, ports) in &mut calls {
        guest.send(*ports, OP_RESPONSE, 0, &[]);
        host.write_all(&ports.host.to_le_bytes()).unwrap();
    }
    for _ in &calls {
        let (header, data) = guest.receive().unwrap();
        assert_eq!(data, header.src_port.as_bytes());
    }
}

#[test]
fn a_flood_with_no_receive_buffers_waits_and_then_recovers() {
    let mut guest = Guest::new();
    (0..MAX_REFUSALS).for_each(|_| guest.send(PORTS, OP_REQUEST, 0, &[]));
    let header = guest.header(PORTS, OP_REQUEST);
    guest.driver.submit(TX_QUEUE, header.as_bytes(), 0);
    guest.driver.run().unwrap();
    assert!(guest.driver.collect(TX_QUEUE).is_none());
    assert_eq!(std::iter::from_fn(|| guest.receive()).count(), MAX_REFUSALS + 1);
}

#[test]
fn a_device_reset_closes_connections_and_keeps_offers() {
    let mut guest = Guest::new();
    let mut host = guest.connect(PORTS);
    let (_offered, theirs) = UnixStream::pair().unwrap();
    guest.muxer.accept_once(PORTS.host, theirs).unwrap();
    guest.driver.start(u64::MAX);
    guest.driver.run().unwrap();
    assert_eq!(host.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    guest.send(PORTS, OP_REQUEST, 0, &[]);
    guest.expect(OP_RESPONSE);
}

#[test]
fn a_call_to_a_listener_waits_for_its_answer() {
    let mut guest = Guest::new();
    let (sender, calls) = std::sync::mpsc::channel();
    guest.muxer.listen(PORTS.host, move |call| sender.send(call).unwrap());
    for (stream, op) in [(None, OP_RST), (Some(UnixStream::pair().unwrap()), OP_RESPONSE)] {
        guest.send(PORTS, OP_REQUEST, 0, &[]);
        assert!(guest.receive().is_none());
        guest.muxer.answer(calls.try_recv().unwrap(), stream.map(|(stream, _)| stream));
        guest.expect(op);
    }
    let mut guest = Guest::new();
    guest.muxer.listen(PORTS.host, drop);
    (0..=MAX_UNANSWERED as u32)
        .for_each(|port| guest.send(Ports { guest: port, ..PORTS }, OP_REQUEST, 0, &[]));
    assert_eq!(guest.expect(OP_RST).dst_port.get() as usize, MAX_UNANSWERED);
}

#[test]
fn a_late_answer_does_not_join_a_second_socket_to_a_connection() {
    let mut guest = Guest::new();
    guest.muxer.listen(PORTS.host, drop);
    guest.send(PORTS, OP_REQUEST, 0, &[]);
    let _offered = guest.connect(PORTS);
    let (late, theirs) = UnixStream::pair().unwrap();
    guest.muxer.answer(PORTS, Some(theirs));
    assert!(guest.receive().is_none());
    assert_eq!(guest.read_to_end(&late), b"");
}

#[test]
fn after_a_restore_only_an_offered_connection_goes_on() {
    let mut guest = Guest::new();
    let other = Ports { host: 8, guest: 5001 };
    let _old = [guest.connect(PORTS), guest.connect(other)];
    let (device, muxer) = Vsock::new().unwrap();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    muxer.accept_once(PORTS.host, theirs).unwrap();
    guest = Guest { driver: guest.driver.moved_to(device).unwrap(), muxer, ..guest };
    assert_eq!(guest.expect(OP_RST).ports_to_guest(), other);
    ours.write_all(b"still").unwrap();
    assert_eq!(guest.receive().unwrap().1, b"still");
}
