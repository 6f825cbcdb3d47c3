//! Relays a WebSocket to a secret's host. Secrets are hidden in each frame (RFC 6455, section 5.2)
//! separately, so that the end of one frame never waits for the next.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::copy;
use super::http::Upgrade;
use crate::secrets::Masks;

pub async fn serve(Upgrade { guest, remote }: Upgrade, masks: &Masks) -> io::Result<()> {
    let (mut from_guest, mut to_guest) = tokio::io::split(guest);
    let (from_remote, mut to_remote) = tokio::io::split(remote);

    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_remote).await?;
        to_remote.shutdown().await
    };
    let down = async {
        let mut from_remote = BufReader::new(from_remote);
        let mut start = [0; 2];
        while from_remote.read_exact(&mut start).await.is_ok() {
            relay_frame(start, &mut from_remote, &mut to_guest, masks).await?;
        }
        to_guest.shutdown().await
    };
    tokio::try_join!(up, down).map(drop)
}

async fn relay_frame(
    start: [u8; 2],
    source: &mut (impl AsyncRead + Unpin),
    sink: &mut (impl AsyncWrite + Unpin),
    masks: &Masks,
) -> io::Result<()> {
    let mut ready = start.to_vec();
    let len = match start[1] {
        126 => source.read_u16().await.inspect(|len| ready.extend(len.to_be_bytes()))?.into(),
        127 => source.read_u64().await.inspect(|len| ready.extend(len.to_be_bytes()))?,
        // A server must not set the MASK bit.
        128.. => return Err(io::ErrorKind::InvalidData.into()),
        len => len.into(),
    };

    let mut payload = source.take(len);
    let mut masker = masks.masker();
    while payload.limit() > 0 {
        let mut piece = Vec::with_capacity(16 << 10);
        if payload.read_buf(&mut piece).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        ready.extend_from_slice(&masker.pass(piece.into()));
        if payload.limit() > 0 {
            sink.write_all(&std::mem::take(&mut ready)).await?;
        }
    }
    ready.extend_from_slice(&masker.finish());
    copy::write(sink, &ready).await
}
