//! The smoltcp interface, connected to the guest's virtio-net port.
//!
//! smoltcp searches a whole socket set for each packet, so every connection has a set of its own,
//! and the gateway picks the right one.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use devices::net::{MAX_FRAME, PartialChecksum, Port};
use smoltcp::iface::{Config, Interface, PollResult, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp;
use smoltcp::wire::{ETHERNET_HEADER_LEN, EthernetProtocol, HardwareAddress, IPV4_HEADER_LEN};
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, checksum};

use super::frames::Framer;
use crate::link::Ends;
use crate::{GUEST, MTU};

/// TCP's checksum, in a frame whose IP header has no options.
const TCP_CHECKSUM: PartialChecksum = PartialChecksum { start: 34, offset: 16 };

pub struct Stack {
    pub framer: Framer,
    interface: Interface,
    epoch: Instant,
    frame: Vec<u8>,
}

/// The `phy::Device` that smoltcp is given for the length of one call.
struct PhyDevice<'a, 'p, 'c> {
    incoming: Option<&'a [u8]>,
    outgoing: Option<Outgoing<'a, 'p, 'c>>,
}

struct Outgoing<'a, 'p, 'c> {
    port: &'a mut Port<'p, 'c>,
    framer: &'a Framer,
    frame: &'a mut [u8],
}

struct Incoming<'a>(&'a [u8]);

impl Stack {
    pub fn new() -> Self {
        let config = Config::new(HardwareAddress::Ip);
        let mut device = PhyDevice { incoming: None, outgoing: None };
        let mut interface = Interface::new(config, &mut device, smoltcp::time::Instant::ZERO);
        interface.set_any_ip(true);
        Self { framer: Framer::new(), interface, epoch: Instant::now(), frame: vec![0; MAX_FRAME] }
    }

    fn now(&self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + self.epoch.elapsed().into()
    }

    /// A segment that no socket takes is answered with a reset.
    pub fn receive(&mut self, packet: &[u8], sockets: &mut SocketSet<'_>, port: &mut Port<'_, '_>) {
        let now = self.now();
        let outgoing = Some(Outgoing { port, framer: &self.framer, frame: &mut self.frame });
        self.interface.poll_ingress_single(now, &mut PhyDevice { incoming: Some(packet), outgoing }, sockets);
    }

    pub fn refuse(&mut self, packet: &[u8], port: &mut Port<'_, '_>) {
        self.receive(packet, &mut SocketSet::new(Vec::new()), port);
    }

    /// Sends all that the sockets have queued, until the port is congested. Returns the delay until the next
    /// poll.
    pub fn transmit(&mut self, sockets: &mut SocketSet<'_>, port: &mut Port<'_, '_>) -> Option<Duration> {
        let now = self.now();
        let outgoing = Some(Outgoing { port, framer: &self.framer, frame: &mut self.frame });
        let mut device = PhyDevice { incoming: None, outgoing };
        while self.interface.poll_egress(now, &mut device, sockets) != PollResult::None {}
        self.interface.poll_delay(now, sockets).map(Into::into)
    }

    /// Sends the guest one SYN.
    pub fn send_syn(&mut self, ends: Ends, port: &mut Port<'_, '_>) {
        let buffer = || tcp::SocketBuffer::new(Vec::new());
        let mut socket = tcp::Socket::new(buffer(), buffer());
        let mut sockets = SocketSet::new(Vec::new());
        self.connect(&mut socket, ends);
        sockets.add(socket);
        self.transmit(&mut sockets, port);
    }

    /// Starts a connection to the guest.
    pub fn connect(&mut self, socket: &mut tcp::Socket<'_>, ends: Ends) {
        // A socket that cannot connect stays closed, which reads as a reset.
        let _ =
            socket.connect(self.interface.context(), SocketAddrV4::new(GUEST, ends.guest_port), ends.peer);
    }
}

impl<'a, 'p, 'c> phy::Device for PhyDevice<'a, 'p, 'c> {
    type RxToken<'t>
        = Incoming<'a>
    where
        Self: 't;
    type TxToken<'t>
        = &'t mut Outgoing<'a, 'p, 'c>
    where
        Self: 't;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        Some((Incoming(self.incoming.take()?), self.outgoing.as_mut()?))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<Self::TxToken<'_>> {
        self.outgoing.as_mut().filter(|outgoing| !outgoing.port.is_congested())
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut Outgoing<'_, '_, '_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let (frame, _) = self.frame.split_at_mut(ETHERNET_HEADER_LEN + len);
        let packet = self.framer.write_header(frame, EthernetProtocol::Ipv4);
        let written = write(packet);

        let mut packet = Ipv4Packet::new_unchecked(packet);
        let source = packet.src_addr();
        let partial = self.port.takes_partial_checksums().then_some(TCP_CHECKSUM);
        let mut segment = TcpPacket::new_unchecked(packet.payload_mut());
        let segment_len = u32::try_from(len - IPV4_HEADER_LEN).unwrap_or_default();
        match partial {
            Some(_) => segment.set_checksum(checksum::pseudo_header_v4(
                &source,
                &GUEST,
                IpProtocol::Tcp,
                segment_len,
            )),
            None => segment.fill_checksum(&source.into(), &GUEST.into()),
        }
        self.port.send(frame, partial);
        written
    }
}
