//! virtio-blk: a [`Disk`], as the guest sees it (virtio 1.2, section 5.2).
//!
//! Whatever the host can do from memory is done at once. A flush, or a read that must wait for the host's disk, goes to
//! a thread of its own, and other requests pass it.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::disk::Disk;
use crate::workers::Workers;
use crate::{Context, Description, Device, Fault, Reader, Request, Token, Writer, json};

const WORKERS: Token = 0;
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
    geometry_and_topology: [u8; 18],
    num_queues: U16,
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
    queues: u16,
    last_queue: u16,
    workers: Workers<(Job, io::Result<()>)>,
    is_watching_workers: bool,
}

/// A request whose header has been read.
struct Job {
    request: Request,
    kind: u32,
    sector: u64,
    /// The reply is this data, if any, and then one byte of status.
    data: Writer,
    bytes: usize,
}

/// What is left of a request, which would wait for the host's disk.
enum Wait {
    /// The rest of the data is at this offset.
    Read(u64),
    Flush,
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
        let workers = Workers::new()?;
        Ok(Self {
            disk,
            len,
            serial: serial.to_owned(),
            access,
            queues: 1,
            last_queue: 0,
            workers,
            is_watching_workers: false,
        })
    }

    /// Gives the device this many queues, so that each vCPU can have its own.
    pub fn queues(self, queues: u16) -> Self {
        Self { queues: queues.max(1), ..self }
    }

    /// Does as much of `job` as needs no wait.
    fn begin(&self, job: &mut Job, driver_flushes: bool) -> io::Result<Option<Wait>> {
        let (input, output) = (&mut job.request.input, &mut job.data);
        let flush = (self.access == Access::Durable).then_some(Wait::Flush);
        match job.kind {
            VIRTIO_BLK_T_IN => {
                let start = self.locate(job.sector, output.remaining() as u64)?;
                let end = start + output.remaining() as u64;
                match self.disk.read_cached(start, output) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        Ok(Some(Wait::Read(end - output.remaining() as u64)))
                    }
                    read => read.map(|()| None),
                }
            }
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD if self.access == Access::ReadOnly => {
                Err(ErrorKind::ReadOnlyFilesystem.into())
            }
            VIRTIO_BLK_T_OUT => {
                self.disk.write(self.locate(job.sector, input.remaining() as u64)?, input)?;
                // A driver that cannot flush takes every completed write to be stable (section 5.2.6.2).
                Ok(flush.filter(|_| !driver_flushes))
            }
            VIRTIO_BLK_T_FLUSH => Ok(flush),
            VIRTIO_BLK_T_DISCARD => self.discard(input).map(|()| None),
            VIRTIO_BLK_T_GET_ID => {
                let padded = format!("{:\0<SERIAL_LEN$}", self.serial);
                output
                    .put(padded.as_bytes().get(..SERIAL_LEN).unwrap_or_default())
                    .map_err(io::Error::other)?;
                Ok(None)
            }
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    fn continue_on_worker(&mut self, mut job: Job, wait: Wait) {
        let disk = self.disk.clone();
        self.workers.start(move || {
            let result = match wait {
                Wait::Read(offset) => disk.read(offset, &mut job.data),
                Wait::Flush => disk.flush(),
            };
            (job, result)
        });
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
            num_queues: if self.queues > 1 { self.queues } else { 0 }.into(),
            max_discard_sectors: u32::MAX.into(),
            max_discard_seg: 1.into(),
            discard_sector_alignment: 8.into(),
            ..Config::new_zeroed()
        };
        let disk = Description::new(format!("block:{}", self.serial), VIRTIO_ID_BLOCK)
            .queues(self.queues.into())
            .config(config.as_bytes())
            .feature(VIRTIO_BLK_F_SEG_MAX);
        let disk = if self.queues > 1 { disk.feature(VIRTIO_BLK_F_MQ) } else { disk };
        match self.access {
            Access::ReadOnly => disk.feature(VIRTIO_BLK_F_RO),
            // Both offer the same features, so a guest saved with one can be restored with the other.
            Access::Durable | Access::Throwaway => {
                disk.feature(VIRTIO_BLK_F_DISCARD).feature(VIRTIO_BLK_F_FLUSH)
            }
        }
    }

    fn serve(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        while let Some((job, result)) = self.workers.take(false) {
            job.complete(result, context)?;
        }

        // The queues take turns, so that one cannot keep all the workers to itself.
        let mut empty_queues = 0;
        while empty_queues < self.queues && self.workers.has_room() {
            self.last_queue = (self.last_queue + 1) % self.queues;
            let Some(request) = context.take(self.last_queue.into())? else {
                empty_queues += 1;
                continue;
            };
            empty_queues = 0;

            let mut job = Job::parse(request)?;
            match self.begin(&mut job, context.negotiated(VIRTIO_BLK_F_FLUSH)) {
                Ok(Some(wait)) => {
                    if !std::mem::replace(&mut self.is_watching_workers, true) {
                        context.watch(&self.workers, WORKERS)?;
                    }
                    self.continue_on_worker(job, wait);
                }
                result => job.complete(result.map(drop), context)?,
            }
        }
        Ok(())
    }

    fn finish_requests(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        // After a fault the rest must still be waited for, since they write to the guest's memory.
        let finished = std::iter::from_fn(|| self.workers.take(true));
        Vec::from_iter(finished).into_iter().try_for_each(|(job, result)| job.complete(result, context))
    }
}

impl Job {
    fn parse(mut request: Request) -> Result<Self, Fault> {
        let header: Header = request.input.get()?;
        let data_len =
            request.reply.remaining().checked_sub(1).ok_or(Fault::Driver("no room for a status"))?;
        let data = request.reply.reserve(data_len);
        let bytes = data_len + request.input.remaining();
        Ok(Self { request, kind: header.kind.get(), sector: header.sector.get(), data, bytes })
    }

    fn complete(self, result: io::Result<()>, context: &mut Context<'_>) -> Result<(), Fault> {
        let Self { mut request, kind, sector, bytes, .. } = self;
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
        context.trace(name_of(kind), || json!({ "sector": sector, "bytes": bytes, "status": status }));
        request.reply.put(&status.to_le_bytes()[0])?;
        context.complete(request)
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
