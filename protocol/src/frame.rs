//! Framing: a tag byte, a 32-bit little-endian length, and that many bytes.
//!
//! Tag 0 holds a postcard-encoded message. The other tags hold the raw bytes of a [`Stream`].

use std::io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The size of a frame's tag and length.
pub const HEADER_LEN: usize = 5;

/// The longest payload. It leaves room for the 2 MiB of arguments that Linux lets a program take.
pub const MAX_PAYLOAD: usize = 4 << 20;

/// The most stream data that senders put in one frame.
pub const CHUNK: usize = 256 << 10;

const MESSAGE_TAG: u8 = 0;

/// One of a command's standard streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard input.
    Stdin = 1,
    /// Standard output.
    Stdout = 2,
    /// Standard error.
    Stderr = 3,
}

/// What a frame held.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame<M> {
    /// A decoded message.
    Message(M),
    /// Stream data, available from [`Receiver::data`].
    Data(Stream),
}

fn header(tag: u8, len: usize) -> io::Result<[u8; HEADER_LEN]> {
    let [a, b, c, d] = (check_len(len)? as u32).to_le_bytes();
    Ok([tag, a, b, c, d])
}

fn check_len(len: usize) -> io::Result<usize> {
    if len > MAX_PAYLOAD {
        return Err(invalid(format!("a message of {len} bytes is over the limit of {MAX_PAYLOAD}")));
    }
    Ok(len)
}

fn invalid(reason: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.to_string())
}

/// The header to send before `len` bytes of `stream`.
pub fn data_header(stream: Stream, len: usize) -> io::Result<[u8; HEADER_LEN]> {
    header(stream as u8, len)
}

/// Sends `message` as one frame, in one write.
pub fn send(mut sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER_LEN]).map_err(invalid)?;
    let header = header(MESSAGE_TAG, frame.len() - HEADER_LEN)?;
    frame[..HEADER_LEN].copy_from_slice(&header);
    sink.write_all(&frame)
}

/// Sends `data` as one frame, without copying it.
pub fn send_data(mut sink: impl Write, stream: Stream, data: &[u8]) -> io::Result<()> {
    let header = data_header(stream, data.len())?;
    let mut parts = &mut [IoSlice::new(&header), IoSlice::new(data)][..];
    while !parts.is_empty() {
        match sink.write_vectored(parts) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(len) => IoSlice::advance_slices(&mut parts, len),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Reads frames from an untrusted peer.
#[derive(Debug)]
pub struct Receiver<R> {
    source: BufReader<R>,
    payload: Vec<u8>,
    len: usize,
}

impl<R: Read> Receiver<R> {
    /// Reads from `source`.
    pub fn new(source: R) -> Self {
        Self { source: BufReader::with_capacity(1024, source), payload: Vec::new(), len: 0 }
    }

    /// Blocks for the next frame. Returns `None` if the peer closed between frames.
    pub fn receive<M: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<M>>> {
        let mut header = [0; HEADER_LEN];
        match self.source.read_exact(&mut header[..1]) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            result => result?,
        }
        self.source.read_exact(&mut header[1..])?;

        let [tag, len @ ..] = header;
        self.len = check_len(u32::from_le_bytes(len) as usize)?;
        if self.payload.len() < self.len {
            self.payload.resize(self.len, 0);
        }
        self.source.read_exact(&mut self.payload[..self.len])?;

        if tag == MESSAGE_TAG {
            return Ok(Some(Frame::Message(postcard::from_bytes(self.data()).map_err(invalid)?)));
        }
        let stream = [Stream::Stdin, Stream::Stdout, Stream::Stderr].into_iter().find(|s| *s as u8 == tag);
        Ok(Some(Frame::Data(stream.ok_or_else(|| invalid(format!("unknown frame tag {tag}")))?)))
    }

    /// Blocks for the next frame, which must be a message.
    pub fn message<M: DeserializeOwned>(&mut self) -> io::Result<M> {
        match self.receive()? {
            Some(Frame::Message(message)) => Ok(message),
            Some(Frame::Data(_)) => Err(invalid("expected a message, but got stream data")),
            None => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    /// The payload of the last frame.
    pub fn data(&self) -> &[u8] {
        &self.payload[..self.len]
    }

    /// What the frames are read from.
    pub fn source(&self) -> &R {
        self.source.get_ref()
    }

    /// The same, to change its settings. Reading from it would lose frames.
    pub fn source_mut(&mut self) -> &mut R {
        self.source.get_mut()
    }

    /// Whether part of the next frame has been read ahead, so that polling the source would miss it.
    pub fn has_read_ahead(&self) -> bool {
        !self.source.buffer().is_empty()
    }

    /// Discards input until the peer closes.
    pub fn drain(&mut self) -> io::Result<()> {
        while let len @ 1.. = self.source.fill_buf()?.len() {
            self.source.consume(len);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_and_data_arrive_in_order() {
        let mut wire = Vec::new();
        send(&mut wire, &"first").unwrap();
        send_data(&mut wire, Stream::Stderr, b"\0\xff\n").unwrap();
        let mut receiver = Receiver::new(wire.as_slice());
        assert_eq!(receiver.message::<String>().unwrap(), "first");
        assert_eq!(receiver.receive::<String>().unwrap(), Some(Frame::Data(Stream::Stderr)));
        assert_eq!(receiver.data(), b"\0\xff\n");
        assert_eq!(receiver.receive::<String>().unwrap(), None);
    }

    #[test]
    fn malformed_frames_are_refused() {
        for (wire, kind) in [
            (&[2, 0xff, 0xff, 0xff, 0xff][..], ErrorKind::InvalidData),
            (&[9, 0, 0, 0, 0], ErrorKind::InvalidData),
            (&[0, 1, 0, 0, 0, 0x80], ErrorKind::InvalidData),
            (&[2, 4, 0], ErrorKind::UnexpectedEof),
            (&[2, 4, 0, 0, 0, 1], ErrorKind::UnexpectedEof),
        ] {
            assert_eq!(Receiver::new(wire).receive::<String>().unwrap_err().kind(), kind, "{wire:?}");
        }
    }

    #[test]
    fn hello_keeps_its_encoding() {
        let mut wire = Vec::new();
        send(&mut wire, &crate::control::Hello { version: 7 }).unwrap();
        assert_eq!(wire, [0, 1, 0, 0, 0, 7]);
    }
}
