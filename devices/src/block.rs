//! virtio-blk: a [`Disk`], as the guest sees it (virtio 1.2, section 5.2).

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::disk::Disk;
use crate::{Context, Description, Device, Fault, Reader, Writer, json};

const REQUEST_QUEUE: usize = 0;
const SECTOR: u64 = 512;
const SERIAL_LEN: usize = VIRTIO_BLK_ID_BYTES as usize;

/// A request with this many segments, a header and a status fits a queue of 256 descriptors.
const MAX_SEGMENTS: u32 = 254;

/// `virtio_blk_config`, up to the last field that the offered features use.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Config {
    capacity: U64,
    size_max: U32,
    seg_max: U32,
    geometry_and_topology: [u8; 20],
    max_discard_sectors: U32,
    max_discard_seg: U32,
    discard_sector_alignment: U32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: U32,
    reserved: U32,
    sector: U64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct DiscardRange {
    sector: U64,
    sectors: U32,
    flags: U32,
}

/// What a guest may do to a disk, and what its flushes mean.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Access {
    /// Writes are refused.
    ReadOnly,
    /// A flush reaches the host's storage.
    Durable,
    /// Nothing is ever flushed, because the file will not outlive the guest.
    Throwaway,
}

/// The block device.
#[derive(Debug)]
pub struct Block {
    disk: Disk,
    len: u64,
    serial: String,
    access: Access,
}

impl Block {
    /// A device with the whole sectors of `disk`. The guest can find it by `serial`, which has at
    /// most 20 bytes.
    pub fn new(disk: Disk, serial: &str, access: Access) -> io::Result<Self> {
        if serial.len() > SERIAL_LEN {
            let reason = format!("the disk serial {serial:?} is longer than {SERIAL_LEN} bytes");
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        let len = disk.size() / SECTOR * SECTOR;
        Ok(Self { disk, len, serial: serial.to_owned(), access })
    }

    fn execute(&self, header: &Header, input: &mut Reader, output: &mut Writer) -> io::Result<()> {
        let sector = header.sector.get();
        match header.kind.get() {
            VIRTIO_BLK_T_IN => self.disk.read(self.locate(sector, output.remaining() as u64)?, output),
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD if self.access == Access::ReadOnly => {
                Err(ErrorKind::ReadOnlyFilesystem.into())
            }
            VIRTIO_BLK_T_OUT => self.disk.write(self.locate(sector, input.remaining() as u64)?, input),
            VIRTIO_BLK_T_FLUSH => self.flush(),
            VIRTIO_BLK_T_DISCARD => self.discard(input),
            VIRTIO_BLK_T_GET_ID => {
                let padded = format!("{:\0<SERIAL_LEN$}", self.serial);
                output.put(padded.as_bytes().get(..SERIAL_LEN).unwrap_or_default()).map_err(io::Error::other)
            }
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    /// The offset of `sector`, if `len` bytes from there are whole sectors of this disk.
    fn locate(&self, sector: u64, len: u64) -> io::Result<u64> {
        let start = sector.checked_mul(SECTOR).ok_or(ErrorKind::InvalidInput)?;
        let fits = start.checked_add(len).is_some_and(|end| end <= self.len);
        if !fits || !len.is_multiple_of(SECTOR) {
            return Err(ErrorKind::InvalidInput.into());
        }
        Ok(start)
    }

    fn flush(&self) -> io::Result<()> {
        if self.access == Access::Durable { self.disk.flush() } else { Ok(()) }
    }

    fn discard(&self, input: &mut Reader) -> io::Result<()> {
        let range: DiscardRange = input.get().map_err(io::Error::other)?;
        if range.flags.get() != 0 || input.remaining() != 0 {
            return Err(ErrorKind::Unsupported.into());
        }
        let len = u64::from(range.sectors.get()) * SECTOR;
        self.disk.discard(self.locate(range.sector.get(), len)?, len)
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let config = Config {
            capacity: (self.len / SECTOR).into(),
            seg_max: MAX_SEGMENTS.into(),
            max_discard_sectors: u32::MAX.into(),
            max_discard_seg: 1.into(),
            discard_sector_alignment: 8.into(),
            ..Config::new_zeroed()
        };
        let disk = Description::new(format!("block:{}", self.serial), VIRTIO_ID_BLOCK)
            .queues(1)
            .config(config.as_bytes())
            .feature(VIRTIO_BLK_F_SEG_MAX);
        match self.access {
            Access::ReadOnly => disk.feature(VIRTIO_BLK_F_RO),
            // Both offer the same features, so a guest saved with one can be restored with the other.
            Access::Durable | Access::Throwaway => {
                disk.feature(VIRTIO_BLK_F_DISCARD).feature(VIRTIO_BLK_F_FLUSH)
            }
        }
    }

    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while let Some(mut request) = context.take(REQUEST_QUEUE)? {
            let header: Header = request.input.get()?;
            // The reply is the data, if any, and then one byte of status.
            let data_len =
                request.reply.remaining().checked_sub(1).ok_or(Fault::Driver("no room for a status"))?;
            let mut data = request.reply.reserve(data_len);
            let bytes = data_len + request.input.remaining();

            let mut result = self.execute(&header, &mut request.input, &mut data);
            // A driver that cannot flush takes every completed write to be stable (section 5.2.6.2).
            if header.kind.get() == VIRTIO_BLK_T_OUT && !context.negotiated(VIRTIO_BLK_F_FLUSH) {
                result = result.and_then(|()| self.flush());
            }
            let status = match result {
                Ok(()) => VIRTIO_BLK_S_OK,
                Err(error) => match error.kind() {
                    // The guest believes that this space is its own, and would carry on with a
                    // damaged filesystem. Stopping is a power cut, which its journal survives.
                    ErrorKind::StorageFull | ErrorKind::QuotaExceeded => return Err(error.into()),
                    ErrorKind::Unsupported => VIRTIO_BLK_S_UNSUPP,
                    _ => VIRTIO_BLK_S_IOERR,
                },
            };

            let (kind, sector) = (header.kind.get(), header.sector.get());
            context.trace(name_of(kind), || json!({ "sector": sector, "bytes": bytes, "status": status }));
            request.reply.put(&status.to_le_bytes()[0])?;
            context.complete(request)?;
        }
        Ok(())
    }
}

fn name_of(kind: u32) -> &'static str {
    match kind {
        VIRTIO_BLK_T_IN => "read",
        VIRTIO_BLK_T_OUT => "write",
        VIRTIO_BLK_T_FLUSH => "flush",
        VIRTIO_BLK_T_DISCARD => "discard",
        VIRTIO_BLK_T_GET_ID => "get_id",
        _ => "unknown",
    }
}
