//! Copies bytes both ways between two streams, and passes on each half-close.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A stream of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// How much a connection may hold in each direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Roomy,
    Tight,
}

impl Size {
    pub fn bytes(self) -> usize {
        match self {
            Self::Roomy => 120 << 10,
            Self::Tight => 8 << 10,
        }
    }
}

/// An error means that both should be reset.
pub async fn both_ways(guest: impl Stream, far: impl Stream, size: Size) -> io::Result<()> {
    let ((from_guest, to_guest), (from_far, to_far)) = (tokio::io::split(guest), tokio::io::split(far));
    let (up, down) = tokio::try_join!(one_way(from_guest, to_far, size), one_way(from_far, to_guest, size))?;
    up.and(down)
}

/// The outer error is the source's, and ends both directions. The inner one is the sink's, whose own
/// last words may still be on their way.
pub async fn one_way(
    mut source: impl AsyncRead + Unpin,
    mut sink: impl AsyncWrite + Unpin,
    size: Size,
) -> io::Result<io::Result<()>> {
    let mut bytes = Vec::with_capacity(size.bytes());
    while source.read_buf(&mut bytes).await? > 0 {
        if let Err(error) = write(&mut sink, &bytes).await {
            return Ok(Err(error));
        }
        bytes.clear();
    }
    Ok(sink.shutdown().await)
}

/// A TLS stream keeps what it could not send until it is flushed.
pub async fn write(sink: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    sink.write_all(bytes).await?;
    sink.flush().await
}
