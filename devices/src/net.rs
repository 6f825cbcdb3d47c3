//! virtio-net: Ethernet frames between the guest and a [`Peer`] (virtio 1.2, section 5.1).
//!
//! Frames of up to 64 KiB pass unsegmented, and neither side has to compute a checksum.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{Context, Description, Device, Fault, Readiness, Request, Saved, Token, json};

/// The guest's hardware address. Each guest is alone on its link, so all can have the same one.
pub const GUEST_MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0x02];

/// An Ethernet header, and the largest IP packet.
pub const MAX_FRAME: usize = 14 + 65535;

const RX_QUEUE: usize = 0;
const TX_QUEUE: usize = 1;

/// Frames that wait for the driver to give buffers. Past either limit, new ones are dropped.
const MAX_BACKLOG_FRAMES: usize = 4096;
const MAX_BACKLOG_BYTES: usize = 1 << 20;

/// A frame that needs more receive buffers than this is dropped.
const MAX_BUFFERS: u16 = 256;

/// `virtio_net_hdr_v1`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    flags: u8,
    segmentation: [u8; 5],
    checksum_start: U16,
    checksum_offset: U16,
    buffers: U16,
}

/// The back end of the guest's network link. Its methods run on the device's thread.
pub trait Peer: Send {
    /// Takes a frame from the guest. Its TCP or UDP checksum may be unfinished.
    fn receive(&mut self, frame: &[u8], port: &mut Port<'_, '_>) -> io::Result<()>;

    /// Does all the work that can be done now, as in [`Device::serve`].
    fn serve(&mut self, port: &mut Port<'_, '_>) -> io::Result<()>;

    /// See [`Device::ready`].
    fn ready(&mut self, _token: Token, _readiness: Readiness) {}

    /// See [`Device::save`]. Frames in flight are lost, as on any network.
    fn save(&self) -> Saved {
        Saved::Null
    }

    /// See [`Device::restore`].
    fn restore(&mut self, _saved: Saved) -> io::Result<()> {
        Ok(())
    }
}

/// Where a frame's checksum is left for the guest to finish, if it ever needs it (section 5.1.6.2).
#[derive(Debug, Clone, Copy)]
pub struct PartialChecksum {
    /// The offset in the frame at which checksumming starts.
    pub start: u16,
    /// The offset of the checksum field from `start`. The field holds the pseudo-header's sum.
    pub offset: u16,
}

/// The handle through which a [`Peer`] sends frames to the guest.
pub struct Port<'a, 'c> {
    /// For watching descriptors, and tracing.
    pub context: &'a mut Context<'c>,
    backlog: &'a mut Backlog,
    fault: Option<Fault>,
}

#[derive(Default)]
struct Backlog {
    frames: VecDeque<(Header, Vec<u8>)>,
    bytes: usize,
}

impl Port<'_, '_> {
    /// Whether the guest is out of buffers. [`Peer::serve`] is called when it may have more.
    pub fn is_congested(&self) -> bool {
        !self.backlog.frames.is_empty() || self.fault.is_some()
    }

    /// Whether frames may have a [`PartialChecksum`].
    pub fn takes_partial_checksums(&self) -> bool {
        self.context.negotiated(VIRTIO_NET_F_GUEST_CSUM)
    }

    /// Sends a frame to the guest. While the port is congested, frames queue up to a limit and are then dropped.
    pub fn send(&mut self, frame: &[u8], partial: Option<PartialChecksum>) {
        let mut header = Header::new_zeroed();
        if let Some(PartialChecksum { start, offset }) = partial {
            header.flags = VIRTIO_NET_HDR_F_NEEDS_CSUM.to_le_bytes()[0];
            header.checksum_start = start.into();
            header.checksum_offset = offset.into();
        }

        if !self.is_congested() {
            match deliver(self.context, header, frame) {
                Ok(true) => return,
                outcome => self.fault = outcome.err(),
            }
        }

        if self.backlog.frames.len() < MAX_BACKLOG_FRAMES && self.backlog.bytes < MAX_BACKLOG_BYTES {
            self.backlog.bytes += frame.len();
            self.backlog.frames.push_back((header, frame.to_vec()));
        } else {
            self.context.trace("dropped", || json!({ "bytes": frame.len() }));
        }
    }
}

/// Spreads a frame over the driver's buffers. Returns false if it has too few for now.
fn deliver(context: &mut Context<'_>, mut header: Header, mut frame: &[u8]) -> Result<bool, Fault> {
    let max_buffers = if context.negotiated(VIRTIO_NET_F_MRG_RXBUF) { MAX_BUFFERS } else { 1 };
    let mut buffers = Vec::<Request>::new();
    let mut room = 0;
    while room < size_of::<Header>() + frame.len() {
        let never_fits = header.buffers.get() == max_buffers;
        let Some(buffer) = (if never_fits { None } else { context.take(RX_QUEUE)? }) else {
            buffers.into_iter().for_each(|buffer| context.put_back(buffer));
            return Ok(never_fits);
        };
        room += buffer.reply.remaining();
        header.buffers += 1;
        buffers.push(buffer);
    }

    context.trace("to_guest", || json!({ "bytes": frame.len() }));
    if let Some(first) = buffers.first_mut() {
        first.reply.put(&header)?;
    }
    for buffer in &mut buffers {
        let written = buffer.reply.write(frame)?;
        frame = frame.get(written..).unwrap_or_default();
    }
    context.complete_together(buffers)?;
    Ok(true)
}

/// The network device.
pub struct Net<P> {
    peer: P,
    backlog: Backlog,
    frame: Vec<u8>,
}

impl<P: Peer> Net<P> {
    /// Creates a device that exchanges frames with `peer`.
    pub fn new(peer: P) -> Self {
        Self { peer, backlog: Backlog::default(), frame: vec![0; MAX_FRAME] }
    }
}

impl<P: Peer> Device for Net<P> {
    fn describe(&self) -> Description {
        let features = [VIRTIO_NET_F_MAC, VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MRG_RXBUF];
        let net = Description::new("net", VIRTIO_ID_NET).queues(2).config(GUEST_MAC);
        features.into_iter().fold(net, Description::feature)
    }

    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while let Some((header, frame)) = self.backlog.frames.front()
            && deliver(context, *header, frame)?
        {
            self.backlog.bytes -= frame.len();
            self.backlog.frames.pop_front();
        }

        let mut port = Port { context, backlog: &mut self.backlog, fault: None };
        while let Some(mut request) = port.context.take(TX_QUEUE)? {
            let _: Header = request.input.get()?;
            let mut frame = self.frame.get_mut(..request.input.remaining());
            if let Some(frame) = &mut frame {
                request.input.read_exact(frame)?;
            }
            port.context.complete(request)?;
            if let Some(frame) = frame {
                self.peer.receive(frame, &mut port)?;
            }
        }

        self.peer.serve(&mut port)?;
        port.fault.map_or(Ok(()), Err)
    }

    fn ready(&mut self, token: Token, readiness: Readiness) {
        self.peer.ready(token, readiness);
    }

    /// The peer's connections survive a reset, as they would an unplugged cable.
    fn reset(&mut self, _: &mut Context<'_>) {
        self.backlog = Backlog::default();
    }

    fn save(&self) -> Saved {
        self.peer.save()
    }

    fn restore(&mut self, saved: Saved) -> io::Result<()> {
        self.peer.restore(saved)
    }
}
