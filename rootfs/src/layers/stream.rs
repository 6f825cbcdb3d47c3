//! A layer's bytes: decompressed, and held to the limits.

use std::io::{self, BufRead, Read};
use std::sync::atomic::{AtomicU64, Ordering};

use flate2::bufread::MultiGzDecoder;

use crate::Error;
use crate::limits::MAX_EXPANDED_BYTES;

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

/// Fails if `bytes` is more than an image may expand to.
pub fn check_expanded(bytes: u64) -> Result<(), Error> {
    if bytes > MAX_EXPANDED_BYTES {
        return Err(Error::TooLarge(format!("it expands to more than {} GiB", MAX_EXPANDED_BYTES >> 30)));
    }
    Ok(())
}

/// A reader that adds to a count, and fails when that passes the limit on expanded size.
pub struct Limited<'a, R>(pub R, pub &'a AtomicU64);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        check_expanded(self.1.fetch_add(len as u64, Ordering::Relaxed)).map_err(io::Error::other)?;
        Ok(len)
    }
}
