//! The newest part of a job's output, with both streams in the order that they came.

use std::collections::VecDeque;

use protocol::frame::Stream;

/// Output is dropped a whole piece at a time.
pub const PIECE_LEN: usize = 16 << 10;

/// What a piece costs besides its bytes. Streams that take turns byte by byte make many.
const PIECE_OVERHEAD: usize = 64;

#[derive(Default)]
pub struct JobLog {
    pieces: VecDeque<(Stream, Vec<u8>)>,
    /// The offset of the first byte that is kept.
    start: u64,
    len: usize,
}

impl JobLog {
    /// The offset after the last byte.
    pub fn end(&self) -> u64 {
        self.start + self.len as u64
    }

    pub fn memory(&self) -> usize {
        self.len + self.pieces.len() * PIECE_OVERHEAD
    }

    pub fn push(&mut self, stream: Stream, bytes: &[u8]) {
        self.len += bytes.len();
        match self.pieces.back_mut() {
            Some((last, piece)) if *last == stream && piece.len() + bytes.len() <= PIECE_LEN => {
                piece.extend(bytes)
            }
            _ => self.pieces.push_back((stream, bytes.into())),
        }
    }

    /// The offset after the piece that would be dropped next.
    pub fn end_of_oldest(&self) -> Option<u64> {
        self.pieces.front().map(|(_, piece)| self.start + piece.len() as u64)
    }

    pub fn drop_oldest(&mut self) {
        if let Some((_, piece)) = self.pieces.pop_front() {
            self.start += piece.len() as u64;
            self.len -= piece.len();
        }
    }

    /// Up to `limit` bytes from `offset` on, or from the oldest that is kept. Returns the offset of the first too.
    pub fn read(&self, offset: u64, mut limit: usize) -> (u64, Vec<(Stream, Vec<u8>)>) {
        let offset = offset.clamp(self.start, self.end());
        let mut to_skip = (offset - self.start) as usize;
        let mut pieces = Vec::new();
        for (stream, piece) in &self.pieces {
            let rest = piece.get(to_skip..).unwrap_or_default();
            let part = &rest[..rest.len().min(limit)];
            to_skip = to_skip.saturating_sub(piece.len());
            limit -= part.len();
            if !part.is_empty() {
                pieces.push((*stream, part.into()));
            }
        }
        (offset, pieces)
    }
}

#[cfg(test)]
mod tests {
    use Stream::{Stderr, Stdout};

    use super::*;

    #[test]
    fn offsets_count_both_streams_and_outlast_the_bytes() {
        let mut log = JobLog::default();
        for (stream, text) in [(Stdout, "ab"), (Stdout, "c"), (Stderr, "de"), (Stdout, "f")] {
            log.push(stream, text.as_bytes());
        }
        assert_eq!(log.read(1, 3), (1, vec![(Stdout, b"bc".into()), (Stderr, b"d".into())]));

        log.drop_oldest();
        assert_eq!(log.read(0, 9), (3, vec![(Stderr, b"de".into()), (Stdout, b"f".into())]));
        assert_eq!(log.read(u64::MAX, 9), (6, vec![]));
    }
}
