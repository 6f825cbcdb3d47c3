//! Reads a tar stream one entry at a time, in bounded memory.
//!
//! tar-core does the parsing. The `tar` crate cannot read an attribute that holds a newline, as
//! some capabilities do, nor sparse files in PAX form.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;

use tar_core::parse::{Limits, ParseError, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, HEADER_SIZE, PAX_MTIME, PaxExtensions};

use crate::Error;
use crate::limits::{MAX_HEADER_BYTES, MAX_SPARSE_PIECES};

/// An entry's headers, merged.
pub struct Entry {
    pub kind: EntryType,
    pub path: String,
    /// What a link refers to.
    pub target: String,
    pub mode: u32,
    pub owner: [u64; 2],
    /// Seconds and nanoseconds.
    pub mtime: (i64, u32),
    pub device: [u32; 2],
    pub xattrs: Vec<(String, Vec<u8>)>,
    /// The length of the file, holes included.
    pub len: u64,
    /// For a sparse file, where its stored bytes belong: in order, and within `len`.
    pub pieces: Option<Vec<Range<u64>>>,
}

/// A tar reader. Its `Read` gives the stored bytes of the entry that `next` last returned.
pub struct Archive<R> {
    source: R,
    parser: Parser,
    /// Bytes taken from the source and not yet used.
    buffered: Vec<u8>,
    /// What is left of the entry's contents, and the padding after them.
    remaining: u64,
    padding: u64,
}

fn into_io_error(error: Error) -> io::Error {
    io::Error::other(error)
}

fn header_too_long() -> io::Error {
    into_io_error(Error::TooLarge(format!(
        "one entry has more than {} MiB of names and attributes",
        MAX_HEADER_BYTES >> 20
    )))
}

impl<R: Read> Archive<R> {
    pub fn new(source: R) -> Self {
        let limits = Limits {
            max_metadata_size: MAX_HEADER_BYTES as u32,
            max_sparse_entries: MAX_SPARSE_PIECES,
            ..Limits::new()
        };
        let mut parser = Parser::new(limits);
        // Otherwise a time before 1970 is an error.
        parser.set_ignore_pax_errors(true);
        Self { source, parser, buffered: Vec::new(), remaining: 0, padding: 0 }
    }

    pub fn next(&mut self) -> io::Result<Option<Entry>> {
        io::copy(self, &mut io::sink())?;
        // Some writers leave out the last padding, and the blocks that mark the end.
        self.fill(self.padding as usize)?;
        self.buffered.drain(..self.buffered.len().min(std::mem::take(&mut self.padding) as usize));

        loop {
            let (consumed, entry) = match self.parser.parse(&self.buffered) {
                Ok(ParseEvent::NeedData { min_bytes }) => {
                    // A sparse map is parsed again from its start each time, so the buffer grows by doubling.
                    let had = self.buffered.len();
                    let growth = if had >= 4 * HEADER_SIZE { 2 } else { 1 };
                    self.fill(min_bytes.max(growth * had).max(had + 1))?;
                    match self.buffered.len() {
                        len if len as u64 > 4 * MAX_HEADER_BYTES => return Err(header_too_long()),
                        len if len > had => continue,
                        _ if self.buffered.iter().all(|byte| *byte == 0) => return Ok(None),
                        _ => return Err(ErrorKind::UnexpectedEof.into()),
                    }
                }
                Ok(ParseEvent::End { .. }) => return Ok(None),
                Ok(ParseEvent::GlobalExtensions { consumed, .. }) => (consumed, None),
                Ok(ParseEvent::Entry { consumed, entry }) => (consumed, Some(Entry::new(entry)?)),
                Ok(ParseEvent::SparseEntry { consumed, entry, sparse_map, real_size }) => {
                    let pieces = sparse_map
                        .iter()
                        .map(|piece| piece.offset..piece.offset.saturating_add(piece.length));
                    (consumed, Some(Entry::new(entry)?.with_holes(pieces.collect(), real_size)?))
                }
                Err(ParseError::MetadataTooLarge { .. }) => return Err(header_too_long()),
                Err(ParseError::TooManySparseEntries { limit, .. }) => {
                    return Err(into_io_error(Error::TooLarge(format!(
                        "a sparse file has more than {limit} pieces"
                    ))));
                }
                Err(error) => return Err(io::Error::new(ErrorKind::InvalidData, error)),
            };
            self.buffered.drain(..consumed);
            if let Some(entry) = entry {
                self.remaining = entry.stored_len();
                self.padding = self.remaining.wrapping_neg() % HEADER_SIZE as u64;
                return Ok(Some(entry));
            }
        }
    }

    /// Reads ahead to `len` bytes, or to the end.
    fn fill(&mut self, len: usize) -> io::Result<()> {
        let wanted = len.saturating_sub(self.buffered.len());
        self.buffered.reserve(wanted);
        self.source.by_ref().take(wanted as u64).read_to_end(&mut self.buffered).map(drop)
    }

    pub fn into_source(self) -> R {
        self.source
    }
}

impl<R: Read + Seek> Archive<R> {
    /// Skips the entry's contents without reading them, and returns where they start.
    pub fn seek_past_contents(&mut self) -> io::Result<u64> {
        let start = self.source.stream_position()? - self.buffered.len() as u64;
        self.source.seek(SeekFrom::Start(start.saturating_add(std::mem::take(&mut self.remaining))))?;
        self.buffered.clear();
        Ok(start)
    }
}

impl<R: Read> Read for Archive<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let len = self.buffered.as_slice().chain(&mut self.source).take(self.remaining).read(buffer)?;
        self.buffered.drain(..len.min(self.buffered.len()));
        self.remaining -= len as u64;
        if len == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(len) }
    }
}

fn text(bytes: &[u8]) -> io::Result<String> {
    let not_text =
        |_| into_io_error(Error::Unsupported(format!("the name \"{}\" is not UTF-8", bytes.escape_ascii())));
    str::from_utf8(bytes).map(str::to_owned).map_err(not_text)
}

/// A PAX time: decimal seconds, perhaps negative, perhaps with a fraction.
fn parse_pax_time(text: &str) -> Option<(i64, u32)> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let (whole, nanos): (i64, u32) = (seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
    Some(if text.starts_with('-') && nanos > 0 {
        (whole.checked_sub(1)?, 1_000_000_000 - nanos)
    } else {
        (whole, nanos)
    })
}

impl Entry {
    fn new(parsed: ParsedEntry<'_>) -> io::Result<Self> {
        use EntryType::*;
        let mut pax = PaxExtensions::new(parsed.pax.unwrap_or_default()).map_while(Result::ok);
        let mtime = pax
            .find(|record| record.key() == Ok(PAX_MTIME))
            .and_then(|record| parse_pax_time(record.value().ok()?));
        let has_contents = !matches!(parsed.entry_type, Link | Symlink | Char | Block | Directory | Fifo);
        let xattrs = parsed.xattrs.iter().map(|(name, value)| Ok((text(name)?, value.to_vec())));
        Ok(Self {
            kind: parsed.entry_type,
            path: text(&parsed.path)?,
            target: text(parsed.link_target.as_deref().unwrap_or_default())?,
            mode: parsed.mode,
            owner: [parsed.uid, parsed.gid],
            mtime: mtime.unwrap_or((parsed.mtime as i64, 0)),
            device: [parsed.dev_major.unwrap_or(0), parsed.dev_minor.unwrap_or(0)],
            xattrs: xattrs.collect::<io::Result<_>>()?,
            len: if has_contents { parsed.size } else { 0 },
            pieces: None,
        })
    }

    fn with_holes(self, pieces: Vec<Range<u64>>, len: u64) -> io::Result<Self> {
        let in_order = pieces.iter().flat_map(|piece| [piece.start, piece.end]).chain([len]).is_sorted();
        let stored = self.len;
        let sparse = Self { pieces: Some(pieces), len, ..self };
        if !in_order || sparse.stored_len() != stored {
            return Err(into_io_error(Error::Corrupt(format!(
                "the sparse file {:?} has an impossible map",
                sparse.path
            ))));
        }
        Ok(sparse)
    }

    /// Its length without its holes.
    pub fn stored_len(&self) -> u64 {
        self.pieces
            .as_ref()
            .map_or(self.len, |pieces| pieces.iter().map(|piece| piece.end - piece.start).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pax_times_keep_their_fractions_and_signs() {
        let times = ["12", "12.5", "12.0000000019", "-1.25", "soon"].map(parse_pax_time);
        assert_eq!(
            times,
            [Some((12, 0)), Some((12, 500_000_000)), Some((12, 1)), Some((-2, 750_000_000)), None]
        );
    }
}
