//! Parses the guest's Ethernet frames, and builds the ARP, ICMP and UDP frames that go back to it.

use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

use crate::link::Ends;
use crate::{GATEWAY, GUEST};

const GATEWAY_MAC: EthernetAddress = EthernetAddress([0x02, 0, 0, 0, 0, 0x01]);

/// What a frame from the guest asks for.
pub enum GuestFrame<'a> {
    /// An IP packet that holds a segment.
    Tcp {
        ends: Ends,
        is_syn: bool,
        packet: &'a [u8],
    },
    Udp(Ends, &'a [u8]),
    /// A request that is answered here, with this frame.
    Reply(Vec<u8>),
}

/// Reads and builds the frames of one link.
pub struct Framer {
    guest_mac: EthernetAddress,
}

impl Framer {
    pub fn new() -> Self {
        Self { guest_mac: EthernetAddress(devices::net::GUEST_MAC) }
    }

    /// Returns `None` for a frame that is malformed, fragmented, not IPv4 or not from the guest's address.
    pub fn read<'a>(&mut self, frame: &'a [u8]) -> Option<GuestFrame<'a>> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        self.guest_mac = frame.src_addr();
        match frame.ethertype() {
            EthernetProtocol::Arp => self.answer_arp(frame.payload()).map(GuestFrame::Reply),
            EthernetProtocol::Ipv4 => self.read_ip(frame.payload()),
            _ => None,
        }
    }

    fn read_ip<'a>(&self, packet: &'a [u8]) -> Option<GuestFrame<'a>> {
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        let checksums = ChecksumCapabilities::default();
        let header = Ipv4Repr::parse(&ip, &checksums).ok().filter(|header| header.src_addr == GUEST)?;
        let ends = |guest_port: u16, port: u16| {
            let peer = SocketAddrV4::new(header.dst_addr, port);
            (guest_port != 0 && port != 0 && !peer.ip().is_unspecified()).then_some(Ends { guest_port, peer })
        };

        match header.next_header {
            IpProtocol::Tcp => {
                let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
                let is_syn = tcp.syn() && !(tcp.ack() || tcp.rst() || tcp.fin());
                Some(GuestFrame::Tcp { ends: ends(tcp.src_port(), tcp.dst_port())?, is_syn, packet })
            }
            IpProtocol::Udp => {
                let udp = UdpPacket::new_checked(ip.payload()).ok()?;
                Some(GuestFrame::Udp(ends(udp.src_port(), udp.dst_port())?, udp.payload()))
            }
            IpProtocol::Icmp => {
                let request =
                    Icmpv4Repr::parse(&Icmpv4Packet::new_checked(ip.payload()).ok()?, &checksums).ok()?;
                let Icmpv4Repr::EchoRequest { ident, seq_no, data } = request else { return None };
                Some(GuestFrame::Reply(match header.dst_addr {
                    GATEWAY => self.icmp(&Icmpv4Repr::EchoReply { ident, seq_no, data }),
                    _ => {
                        self.unreachable(Icmpv4DstUnreachable::CommProhibited, header, ip.payload().get(..8)?)
                    }
                }))
            }
            _ => None,
        }
    }

    fn answer_arp(&self, packet: &[u8]) -> Option<Vec<u8>> {
        let ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            target_protocol_addr: GATEWAY,
            ..
        } = ArpRepr::parse(&ArpPacket::new_checked(packet).ok()?).ok()?
        else {
            return None;
        };
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: GATEWAY_MAC,
            source_protocol_addr: GATEWAY,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        };
        let mut frame = vec![0; ETHERNET_HEADER_LEN + reply.buffer_len()];
        reply.emit(&mut ArpPacket::new_unchecked(self.write_header(&mut frame, EthernetProtocol::Arp)));
        Some(frame)
    }

    /// Writes the Ethernet header, and returns what follows it.
    pub fn write_header<'a>(&self, frame: &'a mut [u8], ethertype: EthernetProtocol) -> &'a mut [u8] {
        let (header, payload) = frame.split_at_mut(ETHERNET_HEADER_LEN);
        EthernetRepr { src_addr: GATEWAY_MAC, dst_addr: self.guest_mac, ethertype }
            .emit(&mut EthernetFrame::new_unchecked(header));
        payload
    }

    /// `payload` must fit a datagram.
    pub fn datagram(&self, ends: Ends, payload: &[u8]) -> Vec<u8> {
        let source = *ends.peer.ip();
        let udp = UdpRepr { src_port: ends.peer.port(), dst_port: ends.guest_port };
        self.packet(source, IpProtocol::Udp, UDP_HEADER_LEN + payload.len(), |buffer| {
            let mut packet = UdpPacket::new_unchecked(buffer);
            let fill = |buffer: &mut [u8]| buffer.copy_from_slice(payload);
            // In IPv4, a UDP checksum of zero means that there is none.
            udp.emit(
                &mut packet,
                &source.into(),
                &GUEST.into(),
                payload.len(),
                fill,
                &ChecksumCapabilities::ignored(),
            );
        })
    }

    /// Tells the guest that a datagram it sent has nowhere to go.
    pub fn port_unreachable(&self, ends: Ends) -> Vec<u8> {
        let quoted = [ends.guest_port, ends.peer.port(), 8, 0].map(u16::to_be_bytes);
        let header = ip_header(GUEST, *ends.peer.ip(), IpProtocol::Udp, UDP_HEADER_LEN);
        self.unreachable(Icmpv4DstUnreachable::PortUnreachable, header, quoted.as_flattened())
    }

    fn unreachable(&self, reason: Icmpv4DstUnreachable, header: Ipv4Repr, data: &[u8]) -> Vec<u8> {
        self.icmp(&Icmpv4Repr::DstUnreachable { reason, header, data })
    }

    fn icmp(&self, message: &Icmpv4Repr<'_>) -> Vec<u8> {
        self.packet(GATEWAY, IpProtocol::Icmp, message.buffer_len(), |buffer| {
            message.emit(&mut Icmpv4Packet::new_unchecked(buffer), &ChecksumCapabilities::default())
        })
    }

    fn packet(
        &self,
        source: Ipv4Addr,
        protocol: IpProtocol,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Vec<u8> {
        let mut frame = vec![0; ETHERNET_HEADER_LEN + IPV4_HEADER_LEN + len];
        let mut packet = Ipv4Packet::new_unchecked(self.write_header(&mut frame, EthernetProtocol::Ipv4));
        ip_header(source, GUEST, protocol, len).emit(&mut packet, &ChecksumCapabilities::default());
        fill(packet.payload_mut());
        frame
    }
}

fn ip_header(
    src_addr: Ipv4Addr,
    dst_addr: Ipv4Addr,
    next_header: IpProtocol,
    payload_len: usize,
) -> Ipv4Repr {
    Ipv4Repr { src_addr, dst_addr, next_header, payload_len, hop_limit: 64 }
}
