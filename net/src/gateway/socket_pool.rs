//! A pool of smoltcp sockets, of which a limited number have large buffers.

use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Duration;

use crate::LARGE_BUFFER_CONNECTIONS;

/// The size of each of a socket's two buffers.
const LARGE_BUFFER: usize = 256 << 10;
const SMALL_BUFFER: usize = 16 << 10;

/// How many sockets are kept for reuse. Zeroing new buffers costs more than all the rest of a short
/// connection.
const MAX_SPARE: usize = 8;

/// A guest drops some connections silently. It answers a keepalive probe on one with a reset.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(75);

#[derive(Default)]
pub struct SocketPool {
    spare: Vec<Socket<'static>>,
    large_in_use: usize,
}

impl SocketPool {
    /// Returns a socket in the closed state.
    pub fn take(&mut self) -> Socket<'static> {
        if self.large_in_use == LARGE_BUFFER_CONNECTIONS {
            return new_socket(SMALL_BUFFER);
        }
        self.large_in_use += 1;
        self.spare.pop().unwrap_or_else(|| new_socket(LARGE_BUFFER))
    }

    pub fn release(&mut self, mut socket: Socket<'static>) {
        if socket.recv_capacity() == LARGE_BUFFER {
            self.large_in_use -= 1;
            socket.abort();
            if self.spare.len() < MAX_SPARE {
                self.spare.push(socket);
            }
        }
    }
}

fn new_socket(len: usize) -> Socket<'static> {
    let mut socket = Socket::new(SocketBuffer::new(vec![0; len]), SocketBuffer::new(vec![0; len]));
    // The real endpoints have done their own batching, and any more would only add delay.
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    socket.set_keep_alive(Some(KEEPALIVE_IDLE));
    socket
}
