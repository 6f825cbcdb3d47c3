//! A layer's bytes: decompressed, and held to the limits.

use std::cell::Cell;
use std::io::{self, BufRead, Read, Seek, SeekFrom};

use flate2::bufread::MultiGzDecoder;

use crate::Error;
use crate::limits::{MAX_EXPANDED_BYTES, MAX_HEADER_BYTES};

#[derive(Debug, Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    /// Media types are often wrong about this, so it is told from the first bytes, as Docker does.
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            // A frame, or a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }
}

pub fn decompress<'a>(mut source: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match Compression::of(source.fill_buf()?) {
        Some(Compression::Gzip) => Box::new(MultiGzDecoder::new(source)),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::with_buffer(source)?),
        None => Box::new(source),
    })
}

/// Counts the bytes of an image's tar streams, and fails a read that passes a limit.
#[derive(Debug, Default)]
pub struct Meter {
    read: Cell<u64>,
    /// The count at which the header being read becomes too long.
    header_end: Cell<Option<u64>>,
}

impl Meter {
    pub fn reader<R>(&self, source: R) -> Metered<'_, R> {
        Metered(source, self)
    }

    /// Bounds `read`, because the tar crate takes long names and attributes whole into memory.
    pub fn header<T>(&self, read: impl FnOnce() -> T) -> T {
        self.header_end.set(Some(self.read.get() + MAX_HEADER_BYTES));
        let header = read();
        self.header_end.set(None);
        header
    }

    /// Fails now if `len` more bytes would pass a limit.
    pub fn expect(&self, len: u64) -> io::Result<()> {
        let total = self.read.get().saturating_add(len);
        let excess = if total > MAX_EXPANDED_BYTES {
            format!("it expands to more than {} GiB", MAX_EXPANDED_BYTES >> 30)
        } else if self.header_end.get().is_some_and(|end| total > end) {
            format!("one entry has more than {} MiB of names and attributes", MAX_HEADER_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(io::Error::other(Error::TooLarge(excess)))
    }
}

pub struct Metered<'a, R>(R, &'a Meter);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        self.1.expect(len as u64)?;
        self.1.read.update(|read| read + len as u64);
        Ok(len)
    }
}

impl<R: Seek> Seek for Metered<'_, R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.0.seek(position)
    }
}
