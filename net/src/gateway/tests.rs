//! The gateway behind a mock driver, with the test as both the guest and the relay.

use std::io::{Read, Write};
use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use devices::mock::MockDriver;
use devices::net::{GUEST_MAC, Net};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

use super::*;
use crate::link::Id;
use crate::{GUEST, MAX_CONNECTIONS};

const PEER: SocketAddrV4 = SocketAddrV4::new(Ipv4Address::new(198, 51, 100, 10), 80);
const GUEST_CSUM: u64 = 1 << 1;

struct Fixture {
    driver: MockDriver,
    relay: UnixDatagram,
    offered: bool,
}

/// A segment's control flag, sequence number, acknowledgement and payload.
type Segment = (TcpControl, i32, Option<i32>, Vec<u8>);

fn frame(port: u16, window_len: u16, (control, seq, ack, payload): &Segment) -> Vec<u8> {
    let tcp = TcpRepr {
        src_port: port,
        dst_port: PEER.port(),
        control: *control,
        seq_number: TcpSeqNumber(*seq),
        ack_number: ack.map(TcpSeqNumber),
        window_len,
        window_scale: (*control == TcpControl::Syn).then_some(2),
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload,
    };
    let (next_header, payload_len) = (IpProtocol::Tcp, tcp.buffer_len());
    let ip = Ipv4Repr { src_addr: GUEST, dst_addr: *PEER.ip(), next_header, payload_len, hop_limit: 64 };
    let mut packet = Ipv4Packet::new_unchecked(vec![0; IPV4_HEADER_LEN + payload_len]);
    ip.emit(&mut packet, &ChecksumCapabilities::default());
    let mut segment = TcpPacket::new_unchecked(packet.payload_mut());
    tcp.emit(&mut segment, &GUEST.into(), &ip.dst_addr.into(), &ChecksumCapabilities::ignored());
    [&[0; 6][..], &GUEST_MAC, &[8, 0], &packet.into_inner()].concat()
}

impl Fixture {
    /// The driver takes no partial checksum, so each segment's can be checked.
    fn new() -> Self {
        let (relay, link) = UnixDatagram::pair().unwrap();
        let mut driver = MockDriver::unstarted(Net::new(Gateway::new(link).unwrap()));
        driver.start(!GUEST_CSUM);
        Self { driver, relay, offered: false }
    }

    fn send_frame(&mut self, frame: &[u8]) {
        self.driver.request(1, &[&[0; 12], frame].concat(), 0);
    }

    fn send(&mut self, port: u16, control: TcpControl, seq: i32, ack: Option<i32>, payload: &[u8]) {
        self.send_frame(&frame(port, u16::MAX, &(control, seq, ack, payload.into())));
    }

    fn receive(&mut self) -> Option<Segment> {
        if !self.offered {
            self.driver.submit(0, &[], 1 << 17);
        }
        self.driver.run().unwrap();
        let frame = self.driver.collect(0);
        self.offered = frame.is_none();
        let frame = frame?;
        let ip = Ipv4Packet::new_checked(&frame[12 + ETHERNET_HEADER_LEN..]).unwrap();
        let (packet, from) = (TcpPacket::new_checked(ip.payload()).unwrap(), ip.src_addr().into());
        let tcp = TcpRepr::parse(&packet, &from, &GUEST.into(), &ChecksumCapabilities::default()).unwrap();
        Some((tcp.control, tcp.seq_number.0, tcp.ack_number.map(|ack| ack.0), tcp.payload.into()))
    }

    fn relay_receive(&self) -> Option<ToRelay> {
        let mut message = vec![0; link::MAX_LEN];
        let (len, _) = link::receive(&self.relay, &mut message).ok()?;
        Some(link::decode(&message, len).unwrap().0)
    }

    fn relay_send(&self, message: &ToGateway, stream: Option<UnixStream>) {
        link::send(&self.relay, message, &[], stream.as_ref().map(AsFd::as_fd)).unwrap();
    }

    /// The guest's next sequence number is then 1. Returns the gateway's too.
    fn connect(&mut self, port: u16) -> (Id, UnixStream, i32) {
        self.send(port, TcpControl::Syn, 0, None, &[]);
        let Some(ToRelay::Connect(id, PEER)) = self.relay_receive() else {
            panic!("the relay was not asked")
        };
        let (ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        self.relay_send(&ToGateway::Connected(id), Some(theirs));
        let (TcpControl::Syn, seq, Some(1), _) = self.receive().unwrap() else { panic!("no SYN-ACK came") };
        self.send(port, TcpControl::None, 1, Some(seq.wrapping_add(1)), &[]);
        (id, ours, seq.wrapping_add(1))
    }
}

#[test]
fn a_syn_waits_for_the_relay_which_is_asked_once() {
    let mut fixture = Fixture::new();
    (0..2).for_each(|_| fixture.send(1000, TcpControl::Syn, 7, None, &[]));
    let (Some(ToRelay::Connect(id, PEER)), None, None) =
        (fixture.relay_receive(), fixture.relay_receive(), fixture.receive())
    else {
        panic!()
    };
    fixture.relay_send(&ToGateway::Broken(id), None);
    assert_eq!(fixture.receive(), Some((TcpControl::Rst, 0, Some(8), Vec::new())));
}

#[test]
fn a_reset_follows_the_pending_data_and_is_never_a_clean_end() {
    let mut fixture = Fixture::new();
    let (id, mut stream, seq) = fixture.connect(1000);
    stream.write_all(b"bye").unwrap();
    fixture.relay_send(&ToGateway::Broken(id), Some(stream));
    assert_eq!(
        (fixture.receive(), fixture.receive()),
        (Some((TcpControl::Psh, seq, Some(1), b"bye".into())), None)
    );
    fixture.send(1000, TcpControl::None, 1, Some(seq.wrapping_add(3)), &[]);
    assert_eq!(fixture.receive().unwrap().0, TcpControl::Rst);
}

#[test]
fn what_the_guest_sent_waits_for_a_slow_relay_after_both_have_closed() {
    let mut fixture = Fixture::new();
    let (id, mut stream, seq) = fixture.connect(1000);
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(fixture.receive().unwrap().0, TcpControl::Fin);
    for piece in 0..7 {
        fixture.send(1000, TcpControl::None, 1 + piece * 50_000, Some(seq.wrapping_add(1)), &[7; 50_000]);
        while fixture.receive().is_some() {}
    }
    fixture.send(1000, TcpControl::Fin, 350_001, Some(seq.wrapping_add(1)), &[]);
    stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let reader = std::thread::spawn(move || stream.read_to_end(&mut Vec::new()).unwrap());
    while !reader.is_finished() {
        fixture.receive();
    }
    assert_eq!((reader.join().unwrap(), fixture.relay_receive()), (350_000, Some(ToRelay::Finished(id))));
}

#[test]
fn a_reset_just_after_both_have_closed_loses_nothing() {
    let mut fixture = Fixture::new();
    let (id, mut stream, seq) = fixture.connect(1000);
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(fixture.receive().unwrap().0, TcpControl::Fin);

    // A guest that has forgotten the connection answers a late ACK with a reset. On another CPU, that can be
    // in the same batch.
    let last: Segment = (TcpControl::Fin, 1, Some(seq.wrapping_add(1)), b"whole".into());
    for segment in [last, (TcpControl::Rst, 7, None, Vec::new())] {
        fixture.driver.submit(1, &[&[0; 12][..], &frame(1000, u16::MAX, &segment)].concat(), 0);
    }
    while fixture.receive().is_some() {}
    assert_eq!(std::io::read_to_string(&mut stream).unwrap(), "whole");
    assert_eq!((fixture.relay_receive(), fixture.relay_receive()), (Some(ToRelay::Finished(id)), None));
}

#[test]
fn a_fin_counts_only_if_all_the_bytes_before_it_were_taken() {
    let mut fixture = Fixture::new();
    let ((_, mut stream, seq), mut sent) = (fixture.connect(1000), 0);
    let mut send = |fixture: &mut Fixture, control, from: i32| {
        fixture.send(1000, control, from + 1, Some(seq), &[7; 50_000]);
        sent = std::iter::from_fn(|| fixture.receive())
            .last()
            .and_then(|segment| segment.2)
            .map_or(sent, |ack| ack - 1);
        sent
    };
    let mut whole = 0;
    while send(&mut fixture, TcpControl::None, whole) == whole + 50_000 {
        whole += 50_000;
    }
    send(&mut fixture, TcpControl::Fin, whole);
    stream.set_nonblocking(true).unwrap();
    let mut read = Vec::new();
    for _ in 0..20 {
        assert!(stream.read_to_end(&mut read).is_err(), "it ended after {} bytes", read.len());
        while fixture.receive().is_some() {}
    }
    assert_eq!(send(&mut fixture, TcpControl::Fin, whole), whole + 50_001);
    assert_eq!(
        stream.read_to_end(&mut read).map(|_| read.len()).unwrap(),
        usize::try_from(whole).unwrap() + 50_000
    );
}

#[test]
fn a_window_update_from_just_past_a_shut_window_is_heard() {
    let mut fixture = Fixture::new();
    let ((_, mut stream, seq), mut next) = (fixture.connect(1000), 1);
    for _ in 0..20 {
        fixture.send_frame(&frame(1000, 0, &(TcpControl::None, next, Some(seq), vec![7; 50_000])));
        next = std::iter::from_fn(|| fixture.receive()).last().and_then(|segment| segment.2).unwrap_or(next);
    }
    stream.write_all(b"reply").unwrap();
    assert_eq!(fixture.receive(), None);
    fixture.send(1000, TcpControl::None, next + 3, Some(seq), &[]);
    assert_eq!(fixture.receive().unwrap().3, b"reply");
}

#[test]
fn bytes_far_past_the_first_window_are_dropped() {
    let mut fixture = Fixture::new();
    let (_, mut stream, seq) = fixture.connect(1000);
    fixture.send(1000, TcpControl::None, 300_000, Some(seq), b"lost");
    fixture.send(1000, TcpControl::Fin, 1, Some(seq), b"whole");
    assert_eq!(std::io::read_to_string(&mut stream).unwrap(), "whole");
}

#[test]
fn past_the_limit_a_syn_is_refused_and_the_relay_is_told() {
    let mut fixture = Fixture::new();
    for port in 1..=u16::try_from(MAX_CONNECTIONS).unwrap() {
        fixture.send(port, TcpControl::Syn, 0, None, &[]);
        assert!(fixture.relay_receive().is_some());
    }
    fixture.send(60_000, TcpControl::Syn, 0, None, &[]);
    assert_eq!(
        (fixture.relay_receive(), fixture.receive().unwrap().0),
        (Some(ToRelay::Crowded(PEER)), TcpControl::Rst)
    );
}

#[test]
fn a_packet_from_another_address_or_with_a_bad_header_is_dropped() {
    let (mut fixture, syn) = (Fixture::new(), frame(1000, 100, &(TcpControl::Syn, 0, None, Vec::new())));
    let changed = |change: fn(&mut Ipv4Packet<&mut [u8]>), is_summed| {
        let mut frame = syn.clone();
        let mut packet = Ipv4Packet::new_unchecked(&mut frame[ETHERNET_HEADER_LEN..]);
        change(&mut packet);
        if is_summed {
            packet.fill_checksum();
        }
        frame
    };
    fixture.send_frame(&changed(|packet| packet.set_src_addr(crate::GATEWAY), true));
    fixture.send_frame(&changed(|packet| packet.set_more_frags(true), true));
    fixture.send_frame(&changed(|packet| packet.set_hop_limit(1), false));
    (0..syn.len()).for_each(|len| fixture.send_frame(&syn[..len]));
    assert_eq!((fixture.relay_receive(), fixture.receive()), (None, None));
}

#[test]
fn a_datagram_that_no_packet_can_carry_is_dropped() {
    let (mut fixture, ends) = (Fixture::new(), link::Ends { guest_port: 1000, peer: PEER });
    fixture.driver.submit(0, &[], 1 << 17);
    for len in [link::MAX_DATAGRAM + 1, link::MAX_DATAGRAM] {
        link::send(&fixture.relay, &ToGateway::Datagram(ends), &vec![7; len], None).unwrap();
        fixture.driver.run().unwrap();
    }
    assert_eq!(fixture.driver.collect(0).unwrap().len(), 12 + devices::net::MAX_FRAME);
}

#[test]
fn a_saved_port_must_be_a_port() {
    let mut gateway = Gateway::new(UnixDatagram::pair().unwrap().0).unwrap();
    let mut restore = |port: u32| gateway.restore(devices::json!({ "last_port": port, "connections": [] }));
    assert!(restore(65_535).is_ok() && restore(u32::MAX).is_err());
}

fn offset() -> impl Strategy<Value = i32> {
    prop_oneof![4 => Just(0), 4 => -3..300, 1 => -300_000..300_000, 1 => any::<i32>()]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_damaged_frame_harms_it(damage in vec((0..3u8, vec((0..64usize, any::<u8>()), 0..4)), 1..20)) {
        let mut fixture = Fixture::new();
        for (protocol, changes) in damage {
            let mut frame = frame(1000, 100, &(TcpControl::Syn, 0, None, vec![0; 20]));
            frame[23] = [1, 6, 17][usize::from(protocol)];
            changes.into_iter().for_each(|(at, byte)| frame[at] = byte);
            let mut packet = Ipv4Packet::new_unchecked(&mut frame[ETHERNET_HEADER_LEN..]);
            packet.fill_checksum();
            fixture.send_frame(&frame);
            fixture.relay_receive();
        }
        fixture.send(2000, TcpControl::Syn, 0, None, &[]);
        prop_assert!(std::iter::from_fn(|| fixture.relay_receive()).any(|message| matches!(message, ToRelay::Connect(_, PEER))));
    }

    #[test]
    fn no_sequence_of_segments_harms_another_connection(
        segments in vec((0..12usize, offset(), offset(), prop_oneof![Just(0), any::<u16>()], 0..200usize), 1..30),
    ) {
        let mut fixture = Fixture::new();
        let ((_, mut victim, mut ack), (_, mut other, others_seq), mut seq) = (fixture.connect(1000), fixture.connect(1001), 1i32);
        for (kind, seq_offset, ack_offset, window, len) in segments {
            let control = [TcpControl::Syn, TcpControl::Fin, TcpControl::Rst].get(kind).copied().unwrap_or(TcpControl::None);
            let _ = victim.write(&vec![0; len]);
            let segment = (control, seq.wrapping_add(seq_offset), Some(ack.wrapping_add(ack_offset)), vec![0; len]);
            fixture.send_frame(&frame(1000, window, &segment));
            while let Some((_, theirs, acknowledged, _)) = fixture.receive() {
                (seq, ack) = (acknowledged.unwrap_or(seq), theirs);
            }
            fixture.relay_receive();
        }
        fixture.send(1001, TcpControl::Fin, 1, Some(others_seq), b"whole");
        prop_assert_eq!(std::io::read_to_string(&mut other).unwrap(), "whole");
    }
}
