//! Copies bytes both ways between two streams, and passes on each half-close.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// A stream of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// How much a connection may hold in each direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BufferSize {
    Large,
    Small,
}

impl BufferSize {
    pub fn bytes(self) -> usize {
        match self {
            Self::Large => 120 << 10,
            Self::Small => 8 << 10,
        }
    }
}

/// Copies until both directions reach EOF. After an error, the caller should reset both streams.
pub async fn bidirectional(
    guest: impl Stream,
    remote: impl Stream,
    buffer_size: BufferSize,
) -> io::Result<()> {
    let (from_guest, to_guest) = tokio::io::split(guest);
    let (from_remote, to_remote) = tokio::io::split(remote);
    let (up, down) = tokio::try_join!(
        one_way(from_guest, to_remote, buffer_size),
        one_way(from_remote, to_guest, buffer_size)
    )?;
    up.and(down)
}

/// Copies until EOF. The outer error is a read error, and ends both directions. The inner one is a write
/// error, which lets the other direction finish, since the sink's last data may still be in flight.
pub async fn one_way(
    mut source: impl AsyncRead + Unpin,
    mut sink: impl AsyncWrite + Unpin,
    buffer_size: BufferSize,
) -> io::Result<io::Result<()>> {
    let mut bytes = Vec::with_capacity(buffer_size.bytes());
    while source.read_buf(&mut bytes).await? > 0 {
        if let Err(error) = write(&mut sink, &bytes).await {
            return Ok(Err(error));
        }
        bytes.clear();
    }
    Ok(sink.shutdown().await)
}

/// Writes and flushes, since a TLS stream buffers what it could not send until it is flushed.
pub async fn write(sink: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    sink.write_all(bytes).await?;
    sink.flush().await
}
