//! The vsock wire format (virtio 1.2, section 5.10.6).

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;

/// Each guest has its own device and sees no other, so all can have the same address.
pub const GUEST_CID: u64 = 3;

pub const TYPE_STREAM: u16 = 1;

pub const OP_REQUEST: u16 = 1;
pub const OP_RESPONSE: u16 = 2;
pub const OP_RST: u16 = 3;
pub const OP_SHUTDOWN: u16 = 4;
pub const OP_RW: u16 = 5;
pub const OP_CREDIT_UPDATE: u16 = 6;
pub const OP_CREDIT_REQUEST: u16 = 7;

pub const SHUTDOWN_RECEIVE: u32 = 1;
pub const SHUTDOWN_SEND: u32 = 2;
pub const SHUTDOWN_BOTH: u32 = SHUTDOWN_RECEIVE | SHUTDOWN_SEND;

/// The two ends of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ports {
    /// The host's port.
    pub host: u32,
    /// The guest's port.
    pub guest: u32,
}

/// `virtio_vsock_hdr`.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub src_cid: U64,
    pub dst_cid: U64,
    pub src_port: U32,
    pub dst_port: U32,
    pub len: U32,
    pub kind: U16,
    pub op: U16,
    pub flags: U32,
    pub buf_alloc: U32,
    pub fwd_cnt: U32,
}

impl Header {
    pub fn to_guest(ports: Ports, op: u16) -> Self {
        Self {
            src_cid: HOST_CID.into(),
            dst_cid: GUEST_CID.into(),
            src_port: ports.host.into(),
            dst_port: ports.guest.into(),
            kind: TYPE_STREAM.into(),
            op: op.into(),
            ..Self::new_zeroed()
        }
    }

    /// The reset that answers this packet, from whichever address it was sent to.
    pub fn refusal(&self) -> Self {
        let ports = Ports { host: self.dst_port.get(), guest: self.src_port.get() };
        Self { src_cid: self.dst_cid, kind: self.kind, ..Self::to_guest(ports, OP_RST) }
    }

    pub fn ports_to_guest(&self) -> Ports {
        Ports { host: self.src_port.get(), guest: self.dst_port.get() }
    }

    /// The connection that a packet from the guest belongs to, unless its addresses or type are not this device's.
    pub fn ports_from_guest(&self) -> Option<Ports> {
        (self.src_cid == GUEST_CID && self.dst_cid == HOST_CID && self.kind == TYPE_STREAM)
            .then(|| Ports { host: self.dst_port.get(), guest: self.src_port.get() })
    }

    pub fn to_json(self) -> serde_json::Value {
        let names = [
            "invalid",
            "request",
            "response",
            "reset",
            "shutdown",
            "data",
            "credit_update",
            "credit_request",
        ];
        serde_json::json!({
            "op": names.get(usize::from(self.op.get())).unwrap_or(&"invalid"),
            "from_port": self.src_port.get(),
            "to_port": self.dst_port.get(),
            "bytes": self.len.get(),
            "flags": self.flags.get(),
        })
    }
}
