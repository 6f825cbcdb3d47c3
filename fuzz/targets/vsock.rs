//! Whatever the guest and the host's sockets do, each stream stays in order and within its credit.

#![no_main]

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use arbitrary::Arbitrary;
use devices::mock::{MockDriver, QUEUE_SIZE};
use devices::vsock::{Muxer, Ports, Vsock};
use microagent_fuzz::driver::Mischief;
use microagent_fuzz::input::{Follower, Number, stream};
use microagent_fuzz::{ignore_broken_pipes, narrow_pair};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const RX: usize = 0;
const TX: usize = 1;

const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const DATA: u16 = 5;

/// The host listens on this port. It makes offers on this one and the next.
const LISTENING: u32 = 0;

/// `virtio_vsock_hdr`, with the source first in each pair.
#[derive(Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Header {
    cids: [u64; 2],
    ports: [u32; 2],
    len: u32,
    kind: u16,
    op: u16,
    flags: u32,
    buffer: u32,
    forwarded: u32,
}

#[derive(Debug, Arbitrary)]
struct Packet {
    link: u8,
    op: u8,
    flags: u8,
    len: Number,
    buffer: Number,
    /// How much of what the guest has received it claims not to have read.
    unread: Number,
    /// A length other than that of its data.
    claim: Option<Number>,
}

impl Packet {
    fn plain(link: u8, op: u16, len: Number, buffer: Number) -> Self {
        Self { link, op: op as u8, flags: 0, len, buffer, unread: Number::Small(0), claim: None }
    }
}

#[derive(Debug, Arbitrary)]
enum Step {
    Send(Packet),
    /// The guest connects on one of its links to a fresh offer, with a buffer of this size.
    Connect(u8, Number),
    /// The guest sends so many packets of this much data on a link.
    Data(u8, u8, Number),
    /// So many packets to an address that does not exist.
    Flood(u16),
    /// So many receive buffers, with room for so much data.
    Receive(u8, u16),
    Call(bool),
    Offer(bool),
    Answer(bool),
    Write(u8, Number),
    Read(u8),
    ShutDown(u8, bool),
    Close(u8),
    /// The new device has an offer on this port.
    Snapshot(bool),
}

/// The guest's end of a connection.
#[derive(Default)]
struct Link {
    sent: usize,
    received: u32,
    follower: Follower,
    /// The buffer and the count of bytes read that the device was last told of.
    credit: Option<(u32, u32)>,
}

/// The host's end of a connection.
struct Socket {
    stream: UnixStream,
    sent: usize,
    follower: Follower,
}

struct Host {
    muxer: Muxer,
    calls: mpsc::Receiver<Ports>,
    sockets: Vec<Socket>,
}

impl Host {
    fn new() -> (Self, Vsock) {
        let ((device, muxer), (operator, calls)) = (Vsock::new().unwrap(), mpsc::channel());
        muxer.listen(LISTENING, move |ports| _ = operator.send(ports));
        (Self { muxer, calls, sockets: Vec::new() }, device)
    }

    fn pair(&mut self) -> UnixStream {
        let (stream, theirs) = narrow_pair();
        self.sockets.push(Socket { stream, sent: 0, follower: Follower::default() });
        theirs
    }

    fn offer(&mut self, port: u32) {
        let stream = self.pair();
        self.muxer.accept_once(port, stream).unwrap();
    }

    fn play(&mut self, step: &Step) -> Option<()> {
        let newest = self.sockets.len().checked_sub(1);
        let pick = |back: u8| newest?.checked_sub(usize::from(back % 4));
        match *step {
            Step::Offer(port) => self.offer(port.into()),
            Step::Call(port) => {
                let stream = self.pair();
                self.muxer.connect(port.into(), stream).unwrap();
            }
            Step::Answer(accepts) => {
                let (call, stream) = (self.calls.try_recv().ok()?, accepts.then(|| self.pair()));
                self.muxer.answer(call, stream);
            }
            Step::Write(back, len) => {
                let socket = &mut self.sockets[pick(back)?];
                socket.sent += socket.stream.write(&stream(socket.sent, len.up_to(1 << 17))).ok()?;
            }
            Step::Read(back) => {
                let (socket, mut bytes) = (&mut self.sockets[pick(back)?], Vec::new());
                let _ = socket.stream.read_to_end(&mut bytes);
                socket.follower.follow(&bytes);
            }
            Step::ShutDown(back, reading) => {
                let half = if reading { Shutdown::Read } else { Shutdown::Write };
                self.sockets[pick(back)?].stream.shutdown(half).ok()?;
            }
            Step::Close(back) => drop(self.sockets.remove(pick(back)?)),
            _ => {}
        }
        None
    }
}

struct Guest {
    driver: MockDriver,
    offered: u16,
    /// The connections that it can name, and those among them that it has heard or spoken of.
    ports: Vec<Ports>,
    links: HashMap<Ports, Link>,
}

impl Guest {
    fn new(driver: MockDriver) -> Self {
        let ports = Vec::from_iter((0..4).map(|number| Ports { host: number % 2, guest: number / 2 }));
        Self { driver, offered: 0, ports, links: HashMap::new() }
    }

    fn send(&mut self, packet: &Packet) {
        let ports = self.ports[usize::from(packet.link) % self.ports.len()];
        let (link, op) = (self.links.entry(ports).or_default(), u16::from(packet.op % 9));
        let data = stream(link.sent, packet.len.up_to(1 << 17));
        let len = packet.claim.map_or(data.len() as u32, Number::word);
        let (buffer, forwarded) = (packet.buffer.word(), link.received.wrapping_sub(packet.unread.word()));
        link.sent += if op == DATA { len as usize } else { 0 };
        link.credit = Some((buffer, forwarded));
        let (ports, flags) = ([ports.guest, ports.host], packet.flags.into());
        let header = Header { cids: [3, 2], ports, len, kind: 1, op, flags, buffer, forwarded };
        self.driver.request(TX, &[header.as_bytes(), &data].concat(), 0);
    }

    /// The device stops listening when it has too many refusals to deliver, and must start again.
    fn flood(&mut self, count: u16) {
        for _ in 0..count {
            self.driver.submit(TX, Header::default().as_bytes(), 0);
            self.receive(0, 0);
            if self.driver.collect(TX).is_none() {
                self.receive(u8::MAX, 1000);
                self.driver.collect(TX).expect("the device has stalled");
            }
        }
        (0..3).for_each(|_| _ = self.receive(u8::MAX, 1000));
    }

    /// Returns the operations of the packets that came.
    fn receive(&mut self, buffers: u8, room: u16) -> Vec<u16> {
        for _ in 0..(QUEUE_SIZE / 2 - self.offered).min(buffers.into()) {
            self.driver.submit(RX, &[], size_of::<Header>() as u32 + u32::from(room) + 1);
            self.offered += 1;
        }
        self.driver.run().unwrap();
        assert!(!self.driver.needs_reset());
        Vec::from_iter(std::iter::from_fn(|| self.driver.collect(RX).map(|packet| self.check(&packet))))
    }

    fn check(&mut self, packet: &[u8]) -> u16 {
        let (Header { cids, ports: [host, guest], len, op, .. }, data) =
            Header::read_from_prefix(packet).unwrap();
        assert!(len as usize == data.len() && data.is_empty() == (op != DATA));
        assert!(cids == [2, 3] || op == RESET);
        self.offered -= 1;
        let ports = Ports { host, guest };
        self.ports.extend((op == REQUEST).then_some(ports));
        let link = self.links.entry(ports).or_default();
        if op == REQUEST || op == RESPONSE {
            *link = Link::default();
        } else if op == DATA {
            link.follower.follow(data);
            if let Some((buffer, forwarded)) = link.credit {
                let credit = buffer.saturating_sub(link.received.wrapping_sub(forwarded));
                assert!(len <= credit, "the device sent more than its credit");
            }
            link.received += len;
        }
        op
    }
}

libfuzzer_sys::fuzz_target!(init: ignore_broken_pipes(), |input: (Vec<Step>, Mischief)| {
    let (mut host, device) = Host::new();
    let (mut guest, mut has_flooded) = (Guest::new(MockDriver::new(device)), false);
    for step in input.0.iter().take(100) {
        match *step {
            Step::Send(ref packet) => guest.send(packet),
            Step::Connect(link, buffer) => {
                host.offer(u32::from(link % 2));
                guest.send(&Packet::plain(link % 4, REQUEST, Number::Small(0), buffer));
                guest.receive(2, u16::MAX);
            }
            Step::Data(link, count, len) => {
                (0..=count % 5)
                    .for_each(|_| guest.send(&Packet::plain(link, DATA, len, Number::Edge(18, 0))));
            }
            Step::Flood(count) if !std::mem::replace(&mut has_flooded, true) => guest.flood(count % 300),
            Step::Receive(buffers, room) => _ = guest.receive(buffers % 8 + 1, room),
            Step::Snapshot(port) => {
                let device;
                (host, device) = Host::new();
                host.offer(port.into());
                guest.driver = guest.driver.moved_to(device).unwrap();
                guest.links.values_mut().for_each(|link| link.follower = Follower::default());
            }
            _ => _ = host.play(step),
        }
        guest.receive(0, 0);
    }
    input.1.play(&mut guest.driver, 3);
    host.play(&Step::Call(true));
    assert!(Guest::new(guest.driver).receive(1, 0) == [REQUEST]);
});
