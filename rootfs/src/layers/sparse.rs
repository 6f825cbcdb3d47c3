//! Sparse files. Tar records a file's holes to the byte, and ext4 only to the block.

use std::io::{self, Read};
use std::ops::Range;

use mkext4::SparseSeg;

use crate::limits::BLOCK_SIZE;

/// A file's layout on the disk.
pub enum Shape {
    Whole(u64),
    Sparse(Box<[SparseSeg]>),
}

/// The runs of whole blocks that `pieces` touch, in a file of `len` bytes.
fn blocks(pieces: &[Range<u64>], len: u64) -> Vec<Range<u64>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
        let run = piece.start / BLOCK_SIZE * BLOCK_SIZE..piece.end.next_multiple_of(BLOCK_SIZE).min(len);
        match runs.last_mut() {
            Some(last) if last.end >= run.start => last.end = run.end,
            _ => runs.push(run),
        }
    }
    runs
}

impl Shape {
    pub fn new(pieces: Option<&[Range<u64>]>, len: u64) -> Self {
        let Some(pieces) = pieces else { return Self::Whole(len) };
        let (mut segments, mut at) = (Vec::new(), 0);
        for run in blocks(pieces, len).into_iter().chain(std::iter::once(len..len)) {
            if run.start > at {
                segments.push(SparseSeg::Hole(run.start - at));
            }
            if !run.is_empty() {
                segments.push(SparseSeg::Data(run.end - run.start));
            }
            at = run.end;
        }
        Self::Sparse(segments.into())
    }

    /// Its length without its holes.
    pub fn stored_len(&self) -> u64 {
        match self {
            Self::Whole(len) => *len,
            Self::Sparse(segments) => {
                segments.iter().map(|part| if let SparseSeg::Data(len) = part { *len } else { 0 }).sum()
            }
        }
    }

    /// Room enough for the extent tree that its holes call for.
    pub fn index_len(&self) -> u64 {
        if let Self::Sparse(segments) = self { BLOCK_SIZE + 16 * segments.len() as u64 } else { 0 }
    }
}

/// The contents of the file's blocks: the `stored` pieces, with zeros to round them out.
pub fn whole_blocks(pieces: &[Range<u64>], len: u64, stored: impl Read) -> impl Read {
    let mut parts = Vec::new();
    let mut remaining = pieces.iter().filter(|piece| !piece.is_empty()).peekable();
    for run in blocks(pieces, len) {
        let mut at = run.start;
        while let Some(piece) = remaining.next_if(|piece| piece.start < run.end) {
            parts.extend([Part::Zeros(piece.start - at), Part::Stored(piece.end - piece.start)]);
            at = piece.end;
        }
        parts.push(Part::Zeros(run.end - at));
    }
    parts.reverse();
    Padded { parts, stored }
}

enum Part {
    Zeros(u64),
    Stored(u64),
}

struct Padded<R> {
    /// The remaining parts, in reverse order.
    parts: Vec<Part>,
    stored: R,
}

impl<R: Read> Read for Padded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.parts.pop_if(|part| matches!(part, Part::Zeros(0) | Part::Stored(0))).is_some() {}
        let (len, left) = match self.parts.last_mut() {
            Some(Part::Zeros(left)) => (io::repeat(0).take(*left).read(buffer)?, left),
            Some(Part::Stored(left)) => (self.stored.by_ref().take(*left).read(buffer)?, left),
            None => return Ok(0),
        };
        *left -= len as u64;
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_rounded_out_to_blocks() {
        let (pieces, len) = ([1..2, 4095..4097, 20_000..20_001, 20_002..20_002], 20_002);
        let Shape::Sparse(segments) = Shape::new(Some(&pieces), len) else { panic!() };
        assert!(matches!(*segments, [SparseSeg::Data(8192), SparseSeg::Hole(8192), SparseSeg::Data(3618)]));
        let mut contents = Vec::new();
        whole_blocks(&pieces, len, &b"abcd"[..]).read_to_end(&mut contents).unwrap();
        let marks: Vec<_> =
            contents.iter().enumerate().filter(|(_, byte)| **byte != 0).map(|(at, _)| at).collect();
        assert_eq!((contents.len(), marks), (8192 + 3618, vec![1, 4095, 4096, 8192 + 3616]));
    }
}
