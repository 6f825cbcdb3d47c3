//! The two sockets of a relayed TCP connection. Both report a truncated stream as an error, never as EOF.
//!
//! Clones share one socket, so the owner can still reset it after handing a clone to another task.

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

use super::dispatcher::Dispatcher;

/// Keepalive probes keep an idle connection in the tables of the routers along its path.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

/// After this long without a write, no more writes are expected.
const WRITE_IDLE: Duration = Duration::from_millis(250);

/// The state of the stream that the guest sends.
#[derive(Default, Clone, Copy)]
pub struct StreamState {
    /// The guest has accepted it, if it is inbound.
    pub was_accepted: bool,
    /// The guest has closed it with a FIN.
    pub has_finished: bool,
    pub was_reset: bool,
    /// All of it has been read.
    pub is_drained: bool,
}

/// The socket to the gateway. EOF on it is an error, unless the guest sent a FIN.
#[derive(Clone)]
pub struct GuestStream {
    stream: Arc<Mutex<UnixStream>>,
    dispatcher: Arc<Dispatcher>,
    stream_state: watch::Sender<StreamState>,
}

impl GuestStream {
    pub fn new(
        stream: UnixStream,
        dispatcher: Arc<Dispatcher>,
        stream_state: watch::Sender<StreamState>,
    ) -> Self {
        Self { stream: Arc::new(Mutex::new(stream)), dispatcher, stream_state }
    }

    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.stream.lock().as_fd().try_clone_to_owned()
    }

    /// Forwards the guest's EOF to `remote`. The HTTP relay does not read that EOF while it waits for a reply,
    /// and the server needs it to learn that the request was abandoned.
    pub async fn forward_eof(&self, mut remote: RemoteStream) {
        let _ = self.stream_state.subscribe().wait_for(|stream_state| stream_state.has_finished).await;
        remote.until_write_idle().await;
        let _ = remote.shutdown().await;
        self.stream_state.send_modify(|stream_state| stream_state.is_drained = true);
    }
}

impl AsyncRead for GuestStream {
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
        // The gateway sends `Finished` before it shuts the socket down, so that message has been handled or
        // is still queued on the link.
        if self.stream_state.borrow().has_finished {
            self.stream_state.send_modify(|stream_state| stream_state.is_drained = true);
            Poll::Ready(Ok(()))
        } else if !self.stream_state.borrow().was_reset && self.dispatcher.has_unread_message() {
            cx.waker().wake_by_ref();
            Poll::Pending
        } else {
            Poll::Ready(Err(ErrorKind::ConnectionReset.into()))
        }
    }
}

impl AsyncWrite for GuestStream {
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

/// The socket to a server, or to a client of a published port. Until it is shut down, closing it sends a
/// reset, even if this process is killed.
#[derive(Clone)]
pub struct RemoteStream(Arc<Mutex<RemoteSocket>>);

struct RemoteSocket {
    stream: TcpStream,
    has_read_all: bool,
    write_failure: Option<ErrorKind>,
    is_blocked: bool,
    has_written: bool,
}

impl RemoteStream {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_IDLE)?;
        let socket = RemoteSocket {
            stream,
            has_read_all: false,
            write_failure: None,
            is_blocked: false,
            has_written: false,
        };
        let remote = Self(Arc::new(Mutex::new(socket)));
        remote.reset_on_close(true);
        Ok(remote)
    }

    pub fn reset_on_close(&self, resets: bool) {
        let _ = sockopt::set_socket_linger(&self.0.lock().stream, resets.then_some(Duration::ZERO));
    }

    /// Waits until there is data to read, or EOF.
    pub async fn until_readable(&self) -> io::Result<usize> {
        std::future::poll_fn(|cx| self.0.lock().stream.poll_peek(cx, &mut ReadBuf::new(&mut [0]))).await
    }

    async fn until_write_idle(&self) {
        loop {
            tokio::time::sleep(WRITE_IDLE).await;
            let mut socket = self.0.lock();
            if !std::mem::take(&mut socket.has_written) && !socket.is_blocked {
                return;
            }
        }
    }
}

impl AsyncRead for RemoteStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut socket = self.0.lock();
        let room = buffer.remaining();
        let read = ready!(Pin::new(&mut socket.stream).poll_read(cx, buffer));
        socket.has_read_all |= buffer.remaining() == room && room > 0;
        // A socket reports a reset only once, and a write may already have consumed that error.
        let failure =
            socket.write_failure.filter(|kind| socket.has_read_all && *kind != ErrorKind::BrokenPipe);
        Poll::Ready(failure.map_or(read, |kind| Err(kind.into())))
    }
}

impl AsyncWrite for RemoteStream {
    /// A server may reply and close before it has read a request's body, so a write error is deferred until
    /// that reply has been read.
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut socket = self.0.lock();
        let written = Pin::new(&mut socket.stream).poll_write(cx, bytes);
        socket.is_blocked = written.is_pending();
        socket.has_written = true;
        match written {
            Poll::Ready(Err(error)) if !socket.has_read_all => {
                socket.write_failure.get_or_insert(error.kind());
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
