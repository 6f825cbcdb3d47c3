//! Carries a WebSocket from a secret's host. Its frames are masked one by one (RFC 6455, section
//! 5.2), so that the end of one never waits for the next.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::http::Upgrade;
use super::pump;
use crate::secrets::Masks;

pub async fn carry(Upgrade { guest, far }: Upgrade, masks: &Masks) -> io::Result<()> {
    let ((mut from_guest, mut to_guest), (from_far, mut to_far)) =
        (tokio::io::split(guest), tokio::io::split(far));
    let up = async {
        tokio::io::copy(&mut from_guest, &mut to_far).await?;
        to_far.shutdown().await
    };
    let down = async {
        let (mut from_far, mut start) = (BufReader::new(from_far), [0; 2]);
        while from_far.read_exact(&mut start).await.is_ok() {
            pass_frame(start, &mut from_far, &mut to_guest, masks).await?;
        }
        to_guest.shutdown().await
    };
    tokio::try_join!(up, down).map(drop)
}

async fn pass_frame(
    start: [u8; 2],
    source: &mut (impl AsyncRead + Unpin),
    sink: &mut (impl AsyncWrite + Unpin),
    masks: &Masks,
) -> io::Result<()> {
    let mut ready = start.to_vec();
    let len = match start[1] {
        126 => source.read_u16().await.inspect(|len| ready.extend(len.to_be_bytes()))?.into(),
        127 => source.read_u64().await.inspect(|len| ready.extend(len.to_be_bytes()))?,
        // A server may not scramble its frames with a key.
        128.. => return Err(io::ErrorKind::InvalidData.into()),
        len => len.into(),
    };
    let (mut payload, mut masker) = (source.take(len), masks.masker());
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
    pump::write(sink, &ready).await
}
