//! The gateway between a guest and a relay that both do as they please. Every frame that it sends is
//! well formed, and every TCP stream crosses it in order.

#![no_main]

#[path = "../../net/src/link.rs"]
#[expect(dead_code, reason = "only the relay's half is used")]
mod link;

use std::collections::{HashMap, VecDeque};
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddrV4};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixStream};

use arbitrary::Arbitrary;
use devices::mock::MockDriver;
use devices::net::{GUEST_MAC, MAX_FRAME, Net};
use link::{Ends, Id, ToGateway, ToRelay};
use microagent_fuzz::driver::Declined;
use microagent_fuzz::input::{Follower, Number, stream};
use microagent_fuzz::narrow_pair;
use net::gateway::Gateway;
use net::{GATEWAY, GUEST};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

const RX: usize = 0;
const TX: usize = 1;
const VIRTIO_HEADER_LEN: usize = 12;
const PEER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 51, 100, 10), 80);

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

#[derive(Debug, Default, Clone, Copy, Arbitrary)]
enum Flags {
    #[default]
    Ack,
    Fin,
    Syn,
    SynAck,
    Reset,
    Any(u8),
}

/// With every default it is an acknowledgement of all that has come, with a wide window.
#[derive(Debug, Default, Arbitrary)]
struct Segment {
    flags: Flags,
    len: Option<Number>,
    /// How far its sequence number is from the one that is due.
    skip: Option<(i16, bool)>,
    unacknowledged: Option<Number>,
    window: Option<u16>,
    options: Vec<TcpOptions>,
}

#[derive(Debug, Arbitrary)]
enum TcpOptions {
    SegmentSize(u16),
    WindowScale(u8),
    SelectiveAcks,
    Raw([u8; 4]),
}

/// Connections are named by how many came after them.
#[derive(Debug, Arbitrary)]
enum Step {
    /// The guest sends a SYN to this address, from this sequence number.
    Open(Option<[u8; 4]>, Number, Vec<TcpOptions>),
    /// As that, with the relay's consent and the rest of the handshake.
    Establish(Number, Vec<TcpOptions>),
    Segment(u8, Segment),
    /// The guest fills a window with so many large segments.
    Burst(u8, u8),
    /// Both ends close, the guest first or last.
    HangUp(u8, bool),
    /// A well-formed frame, with some of its bytes then replaced, and some lost from its end.
    Frame(Frame, Vec<(u8, u8)>, Option<u8>),
    /// The guest stops or starts giving receive buffers.
    Stall(bool),
    Snapshot,
    Relay(Order),
}

#[derive(Debug, Arbitrary)]
enum Frame {
    Arp,
    /// To the gateway or elsewhere, with so many bytes.
    Ping(bool, Number),
    Datagram(Number),
    Syn,
}

fn ethernet(kind: EthernetProtocol, payload: &[u8]) -> Vec<u8> {
    [&[0; 6][..], &GUEST_MAC, &u16::from(kind).to_be_bytes(), payload].concat()
}

/// It has no checksums yet.
fn ip(dst_addr: Ipv4Addr, next_header: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let payload_len = payload.len().min(usize::from(u16::MAX) - IPV4_HEADER_LEN);
    let mut packet = Ipv4Packet::new_unchecked([&[0; IPV4_HEADER_LEN], &payload[..payload_len]].concat());
    let header = Ipv4Repr { src_addr: GUEST, dst_addr, next_header, payload_len, hop_limit: 64 };
    header.emit(&mut packet, &ChecksumCapabilities::ignored());
    ethernet(EthernetProtocol::Ipv4, &packet.into_inner())
}

impl Frame {
    fn bytes(&self) -> Vec<u8> {
        let data = |len: Number| stream(0, len.up_to(link::MAX_DATAGRAM));
        match *self {
            Self::Arp => {
                let asker = [&[0, 1, 8, 0, 6, 4, 0, 1][..], &GUEST_MAC, &GUEST.octets()].concat();
                ethernet(EthernetProtocol::Arp, &[&asker[..], &[0; 6], &GATEWAY.octets()].concat())
            }
            Self::Ping(is_far, len) => {
                let to = if is_far { *PEER.ip() } else { GATEWAY };
                ip(to, IpProtocol::Icmp, &[&[8, 0, 0, 0, 0, 1, 0, 1], &data(len)[..]].concat())
            }
            Self::Datagram(len) => {
                let header = [1000, 53, 8 + data(len).len() as u16, 0].map(u16::to_be_bytes);
                ip(GATEWAY, IpProtocol::Udp, &[header.as_flattened(), &data(len)].concat())
            }
            Self::Syn => {
                let header = [1000, PEER.port(), 0, 0, 0, 0, 0x5002, 1000, 0, 0].map(u16::to_be_bytes);
                ip(*PEER.ip(), IpProtocol::Tcp, header.as_flattened())
            }
        }
    }
}

#[derive(Debug, Arbitrary)]
enum Order {
    Connect,
    /// A connection with this ID and guest port, which may lack its socket.
    Call(Number, u16, bool),
    Break(u8),
    Datagram([u8; 4], [u16; 2], Number),
    Unreachable([u8; 4], [u16; 2]),
    Garbage(Vec<u8>),
    Write(u8, Number),
    Read(u8),
    ShutDown(u8),
    Close(u8),
}

struct Relay {
    link: UnixDatagram,
    message: Vec<u8>,
    asked: VecDeque<Id>,
    /// Each with the count of bytes written to it.
    sockets: Vec<(Id, UnixStream, usize, Follower)>,
    has_lied: bool,
    /// A spoiled frame could have put any bytes into a stream.
    expects_noise: bool,
}

impl Relay {
    fn new() -> (Self, Net<Gateway>) {
        let ((link, theirs), message) = (link::pair().unwrap(), vec![0; link::MAX_LEN]);
        let (asked, sockets, has_lied, expects_noise) = Default::default();
        let relay = Self { link, message, asked, sockets, has_lied, expects_noise };
        (relay, Net::new(Gateway::new(theirs).unwrap()))
    }

    fn listen(&mut self) {
        while let Ok((len, _)) = link::receive(&self.link, &mut self.message) {
            match link::decode(&self.message, len).unwrap() {
                (ToRelay::Connect(id, _), []) => self.asked.push_back(id),
                (ToRelay::Datagram(_), payload) => assert!(payload.len() <= link::MAX_DATAGRAM),
                (_, payload) => assert!(payload.is_empty()),
            }
        }
    }

    fn tell(&self, message: ToGateway, payload: &[u8]) {
        link::send(&self.link, &message, payload, None).unwrap();
    }

    fn give_socket(&mut self, id: Id, message: ToGateway) {
        let (ours, theirs) = narrow_pair();
        link::send(&self.link, &message, &[], Some(theirs.as_fd())).unwrap();
        self.sockets.push((id, ours, 0, Follower::default()));
    }

    fn obey(&mut self, order: &Order) -> Option<()> {
        let count = self.sockets.len();
        let pick = |back: u8| count.checked_sub(usize::from(back % 4) + 1);
        let ends = |address: [u8; 4], [guest_port, port]: [u16; 2]| Ends {
            guest_port,
            peer: SocketAddrV4::new(address.into(), port),
        };
        match *order {
            Order::Connect => {
                self.asked.pop_front().map(|id| self.give_socket(id, ToGateway::Connected(id)))?
            }
            Order::Call(id, port, true) => self.tell(ToGateway::Incoming(id.word(), port), &[]),
            Order::Call(id, port, false) => self.give_socket(id.word(), ToGateway::Incoming(id.word(), port)),
            Order::Break(back) => {
                let id = pick(back).map(|index| self.sockets[index].0).or(self.asked.front().copied())?;
                self.tell(ToGateway::Broken(id), &[]);
            }
            Order::Datagram(address, ports, len) => {
                self.tell(ToGateway::Datagram(ends(address, ports)), &stream(0, len.up_to(link::MAX_LEN)));
            }
            Order::Unreachable(address, ports) => {
                self.tell(ToGateway::Unreachable(ends(address, ports)), &[])
            }
            Order::Garbage(ref bytes) => self.has_lied |= self.link.send(bytes).is_ok(),
            Order::Write(back, len) => {
                let (_, socket, sent, _) = &mut self.sockets[pick(back)?];
                *sent += socket.write(&stream(*sent, len.up_to(1 << 18))).ok()?;
            }
            Order::Read(back) => {
                let ((_, socket, _, follower), mut bytes) = (&mut self.sockets[pick(back)?], Vec::new());
                let _ = socket.read_to_end(&mut bytes);
                follower.follow(if self.expects_noise { &[] } else { &bytes });
            }
            Order::ShutDown(back) => self.sockets[pick(back)?].1.shutdown(Shutdown::Write).ok()?,
            Order::Close(back) => drop(self.sockets.remove(pick(back)?)),
        }
        None
    }
}

/// The guest's end of a connection.
#[derive(Default)]
struct Tcp {
    /// Its stream's bytes are numbered from far before this.
    first: u32,
    /// The sequence numbers that the gateway expects, and has reached.
    due: u32,
    heard: u32,
    /// The sequence number and value of one byte from the gateway, from which all the rest follow.
    landmark: Option<(u32, u8)>,
}

/// A place in a [`stream`] that is `sequence - origin` bytes past a multiple of its period.
fn place(sequence: u32, origin: u32) -> usize {
    sequence.wrapping_sub(origin).wrapping_add(251 << 23) as usize
}

struct Guest {
    driver: MockDriver,
    is_stalled: bool,
    has_offered: bool,
    connections: HashMap<Ends, Tcp>,
    order: Vec<Ends>,
}

impl Guest {
    fn send(&mut self, mut frame: Vec<u8>) {
        let payload = frame.get_mut(ETHERNET_HEADER_LEN..).unwrap_or_default();
        if let Ok(mut packet) = Ipv4Packet::new_checked(payload) {
            packet.fill_checksum();
            if packet.next_header() == IpProtocol::Icmp && packet.payload_mut().len() >= 4 {
                Icmpv4Packet::new_unchecked(packet.payload_mut()).fill_checksum();
            }
        }
        self.driver.request(TX, &[&[0; VIRTIO_HEADER_LEN], &frame[..]].concat(), 0);
    }

    fn open(&mut self, peer: SocketAddrV4, first: u32, options: &[TcpOptions]) {
        let ends = Ends { guest_port: 1000 + self.order.len() as u16, peer };
        self.order.push(ends);
        self.connections.insert(ends, Tcp { first, due: first, ..Tcp::default() });
        self.send_segment(0, &Segment { flags: Flags::Syn, ..Segment::default() }, options);
    }

    fn establish(&mut self, relay: &mut Relay, first: u32, options: &[TcpOptions]) {
        self.open(PEER, first, options);
        relay.listen();
        relay.obey(&Order::Connect);
        self.receive().unwrap();
        self.send_segment(0, &Segment::default(), &[]);
    }

    fn send_segment(&mut self, back: u8, segment: &Segment, options: &[TcpOptions]) {
        let Some(&ends) = self.order.iter().nth_back(usize::from(back % 4)) else { return };
        let tcp = &self.connections[&ends];
        let flags = match segment.flags {
            Flags::Ack => ACK,
            Flags::Fin => FIN | ACK,
            Flags::Syn => SYN,
            Flags::SynAck => SYN | ACK,
            Flags::Reset => RST,
            Flags::Any(flags) => flags,
        };
        let skip = segment.skip.map_or(0, |(skip, is_far)| i32::from(skip) << if is_far { 4 } else { 0 });
        let sequence = tcp.due.wrapping_add_signed(skip);
        let options = Vec::from_iter(options.iter().take(10).flat_map(|option| match *option {
            TcpOptions::SegmentSize(size) => [2, 4, (size >> 8) as u8, size as u8],
            TcpOptions::WindowScale(shift) => [1, 3, 3, shift],
            TcpOptions::SelectiveAcks => [1, 1, 4, 2],
            TcpOptions::Raw(bytes) => bytes,
        }));
        let start = place(sequence, tcp.first) + usize::from(flags & SYN != 0);
        let bytes = [
            &ends.guest_port.to_be_bytes()[..],
            &ends.peer.port().to_be_bytes(),
            &sequence.to_be_bytes(),
            &tcp.heard.wrapping_sub(segment.unacknowledged.map_or(0, Number::word)).to_be_bytes(),
            &[(5 + options.len() as u8 / 4) << 4, flags],
            &segment.window.unwrap_or(u16::MAX).to_be_bytes(),
            &[0; 4],
            &options,
            &stream(start, segment.len.map_or(0, |len| len.up_to(u16::MAX.into()))),
        ];
        self.send(ip(*ends.peer.ip(), IpProtocol::Tcp, &bytes.concat()));
    }

    fn receive(&mut self) -> std::io::Result<()> {
        // With a tiny segment size, one write of the host's is a great many frames.
        for _ in 0..64 {
            if !self.is_stalled && !std::mem::replace(&mut self.has_offered, true) {
                self.driver.submit(RX, &[], (VIRTIO_HEADER_LEN + MAX_FRAME) as u32);
            }
            self.driver.run()?;
            let Some(frame) = self.driver.collect(RX) else { break };
            self.has_offered = false;
            self.check(frame[0] != 0, EthernetFrame::new_checked(&frame[VIRTIO_HEADER_LEN..]).unwrap());
        }
        Ok(())
    }

    fn check(&mut self, is_partial: bool, frame: EthernetFrame<&[u8]>) {
        if frame.ethertype() == EthernetProtocol::Arp {
            return assert_eq!(
                ArpPacket::new_checked(frame.payload()).unwrap().operation(),
                ArpOperation::Reply
            );
        }
        let ip = Ipv4Packet::new_checked(frame.payload()).unwrap();
        assert!(ip.verify_checksum() && ip.dst_addr() == GUEST);
        assert_eq!(usize::from(ip.total_len()), frame.payload().len());
        match ip.next_header() {
            IpProtocol::Icmp => assert!(Icmpv4Packet::new_checked(ip.payload()).unwrap().verify_checksum()),
            IpProtocol::Udp => _ = UdpPacket::new_checked(ip.payload()).unwrap(),
            other => {
                let segment = TcpPacket::new_checked(ip.payload()).unwrap();
                assert_eq!(other, IpProtocol::Tcp);
                assert!(is_partial || segment.verify_checksum(&ip.src_addr().into(), &GUEST.into()));
                let peer = SocketAddrV4::new(ip.src_addr(), segment.src_port());
                self.hear(Ends { guest_port: segment.dst_port(), peer }, segment);
            }
        }
    }

    fn hear(&mut self, ends: Ends, segment: TcpPacket<&[u8]>) {
        if segment.rst() {
            return;
        }
        self.order.extend((!self.connections.contains_key(&ends)).then_some(ends));
        let (tcp, sequence) = (self.connections.entry(ends).or_default(), segment.seq_number().0 as u32);
        tcp.heard = sequence.wrapping_add(segment.segment_len() as u32);
        tcp.due = if segment.ack() { segment.ack_number().0 as u32 } else { tcp.due };
        tcp.landmark.take_if(|_| segment.syn());
        if let data @ [first, ..] = segment.payload() {
            let (origin, value) = *tcp.landmark.get_or_insert((sequence, *first));
            assert!(data == stream(place(sequence, origin) + usize::from(value), data.len()));
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (Declined, u8, Vec<Step>)| {
    let (declined, crowding, steps) = input;
    let (mut relay, device) = Relay::new();
    let (is_stalled, has_offered, connections, order) = Default::default();
    let driver = MockDriver::unstarted(device);
    let mut guest = Guest { driver, is_stalled, has_offered, connections, order };
    declined.start(&mut guest.driver);
    // It is slow to use up the large buffers, so that is seldom done.
    (0..if crowding == 64 { 65 } else { 1 }).for_each(|_| guest.establish(&mut relay, 0, &[]));
    for step in steps.iter().take(64) {
        match *step {
            Step::Open(to, first, ref options) => {
                guest.open(to.map_or(PEER, |to| SocketAddrV4::new(to.into(), 80)), first.word(), options);
            }
            Step::Establish(first, ref options) => guest.establish(&mut relay, first.word(), options),
            Step::Segment(back, ref segment) => guest.send_segment(back, segment, &segment.options),
            Step::Burst(back, count) => {
                let large = Segment { len: Some(Number::Medium(65_000)), ..Segment::default() };
                for _ in 0..count % 10 {
                    guest.send_segment(back, &large, &[]);
                    guest.receive().unwrap();
                }
            }
            Step::HangUp(back, is_first) => {
                let [fin, ack] =
                    [Flags::Fin, Flags::Ack].map(|flags| Segment { flags, ..Segment::default() });
                guest.send_segment(back, if is_first { &fin } else { &ack }, &[]);
                relay.obey(&Order::ShutDown(back));
                guest.receive().unwrap();
                guest.send_segment(back, if is_first { &ack } else { &fin }, &[]);
            }
            Step::Frame(ref frame, ref pokes, lost) => {
                let (mut bytes, len) = (frame.bytes(), frame.bytes().len());
                pokes.iter().for_each(|(at, byte)| bytes[usize::from(at % 64) % len] = *byte);
                relay.expects_noise |= IpProtocol::from(bytes[ETHERNET_HEADER_LEN + 9]) == IpProtocol::Tcp;
                bytes.truncate(len.saturating_sub(lost.unwrap_or(0).into()));
                guest.send(bytes);
            }
            Step::Stall(is_stalled) => guest.is_stalled = is_stalled,
            Step::Snapshot => {
                let device;
                (relay, device) = Relay::new();
                guest.driver = guest.driver.moved_to(device).unwrap();
            }
            Step::Relay(ref order) => _ = relay.obey(order),
        }
        // Only nonsense from the relay may stop the machine.
        if let Err(error) = guest.receive() {
            let is_about_nonsense = matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof);
            return assert!(relay.has_lied && is_about_nonsense, "{error}");
        }
        relay.listen();
    }
    (0..4).for_each(|back| _ = relay.obey(&Order::Read(back)));
});
