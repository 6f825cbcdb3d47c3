//! The two sockets of a relayed connection. Neither lets a stream that was cut short pass for a whole one.
//!
//! A clone is the same socket, so whoever made it can still reset it after lending it out.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::watch;

use super::hub::Hub;

/// Probes keep an idle connection in the tables of the routers on its way.
const PROBE_AFTER: Duration = Duration::from_secs(60);

/// How long nothing must be written before it is taken that nothing more will be.
const QUIET: Duration = Duration::from_millis(250);

/// What has become of the stream that the guest sends.
#[derive(Default, Clone, Copy)]
pub struct Progress {
    /// The guest has ended it in good order.
    pub has_finished: bool,
    pub was_reset: bool,
    /// All of it has been read.
    pub is_drained: bool,
}

/// The socket towards the gateway. Its end is an error, unless the guest itself sent that end.
#[derive(Clone)]
pub struct Guest {
    stream: Arc<Mutex<UnixStream>>,
    hub: Arc<Hub>,
    progress: watch::Sender<Progress>,
}

impl Guest {
    pub fn new(stream: UnixStream, hub: Arc<Hub>, progress: watch::Sender<Progress>) -> Self {
        Self { stream: Arc::new(Mutex::new(stream)), hub, progress }
    }

    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.stream.lock().as_fd().try_clone_to_owned()
    }

    /// Passes the guest's end on to `far`, for a reader that will not come to it while it waits for a
    /// reply. That is how a server learns that a request was given up.
    pub async fn pass_end_on(&self, mut far: Far) {
        let _ = self.progress.subscribe().wait_for(|progress| progress.has_finished).await;
        far.until_quiet().await;
        let _ = far.shutdown().await;
        self.progress.send_modify(|progress| progress.is_drained = true);
    }
}

impl AsyncRead for Guest {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        ready!(Pin::new(&mut *self.stream.lock()).poll_read(cx, buffer))?;
        if buffer.remaining() < room || room == 0 {
            return Poll::Ready(Ok(()));
        }
        // The gateway says so before it shuts its socket, so the word has come or is waiting.
        if self.progress.borrow().has_finished {
            self.progress.send_modify(|progress| progress.is_drained = true);
            Poll::Ready(Ok(()))
        } else if !self.progress.borrow().was_reset && self.hub.has_mail() {
            cx.waker().wake_by_ref();
            Poll::Pending
        } else {
            Poll::Ready(Err(ErrorKind::ConnectionReset.into()))
        }
    }
}

impl AsyncWrite for Guest {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.stream.lock()).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream.lock()).poll_shutdown(cx)
    }
}

/// The socket towards a server or a caller. Until it is shut down, closing it resets it, even if
/// that is because this process was killed.
#[derive(Clone)]
pub struct Far(Arc<Mutex<Wire>>);

struct Wire {
    stream: TcpStream,
    has_read_all: bool,
    write_failure: Option<ErrorKind>,
    is_blocked: bool,
    has_written: bool,
}

impl Far {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, PROBE_AFTER)?;
        let wire =
            Wire { stream, has_read_all: false, write_failure: None, is_blocked: false, has_written: false };
        let far = Self(Arc::new(Mutex::new(wire)));
        far.reset_on_close(true);
        Ok(far)
    }

    pub fn reset_on_close(&self, resets: bool) {
        let _ = sockopt::set_socket_linger(&self.0.lock().stream, resets.then_some(Duration::ZERO));
    }

    /// Returns when it has something to read, or has ended.
    pub async fn until_heard(&self) -> io::Result<usize> {
        std::future::poll_fn(|cx| self.0.lock().stream.poll_peek(cx, &mut ReadBuf::new(&mut [0]))).await
    }

    async fn until_quiet(&self) {
        loop {
            tokio::time::sleep(QUIET).await;
            let mut wire = self.0.lock();
            if !std::mem::take(&mut wire.has_written) && !wire.is_blocked {
                return;
            }
        }
    }
}

impl AsyncRead for Far {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (mut wire, room) = (self.0.lock(), buffer.remaining());
        let read = ready!(Pin::new(&mut wire.stream).poll_read(cx, buffer));
        wire.has_read_all |= buffer.remaining() == room && room > 0;
        // A socket tells of a reset only once, and it may have told the writer.
        let failure = wire.write_failure.filter(|kind| wire.has_read_all && *kind != ErrorKind::BrokenPipe);
        Poll::Ready(failure.map_or(read, |kind| Err(kind.into())))
    }
}

impl AsyncWrite for Far {
    /// A server may reply and close before it has read a request's body, so a failure waits until
    /// that reply has been read.
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut wire = self.0.lock();
        let written = Pin::new(&mut wire.stream).poll_write(cx, bytes);
        (wire.is_blocked, wire.has_written) = (written.is_pending(), true);
        match written {
            Poll::Ready(Err(error)) if !wire.has_read_all => {
                wire.write_failure.get_or_insert(error.kind());
                Poll::Ready(Ok(bytes.len()))
            }
            written => written,
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.reset_on_close(false);
        Pin::new(&mut self.0.lock().stream).poll_shutdown(cx)
    }
}
