//! TCP sockets with their buffers, of which only so many are large.

use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Duration;

use crate::ROOMY_CONNECTIONS;

/// The size of each of a socket's two buffers.
const ROOMY: usize = 256 << 10;
const TIGHT: usize = 16 << 10;

/// Clearing new buffers costs more than all the rest of a short connection.
const MAX_SPARE: usize = 8;

/// A guest forgets some connections without a word. It answers a probe of one with a reset.
const PROBE_AFTER: Duration = Duration::from_secs(75);

#[derive(Default)]
pub struct Buffers {
    spare: Vec<Socket<'static>>,
    roomy_in_use: usize,
}

impl Buffers {
    /// A closed socket.
    pub fn take(&mut self) -> Socket<'static> {
        if self.roomy_in_use == ROOMY_CONNECTIONS {
            return new_socket(TIGHT);
        }
        self.roomy_in_use += 1;
        self.spare.pop().unwrap_or_else(|| new_socket(ROOMY))
    }

    pub fn give_back(&mut self, mut socket: Socket<'static>) {
        if socket.recv_capacity() == ROOMY {
            self.roomy_in_use -= 1;
            socket.abort();
            self.spare.extend((self.spare.len() < MAX_SPARE).then_some(socket));
        }
    }
}

fn new_socket(len: usize) -> Socket<'static> {
    let mut socket = Socket::new(SocketBuffer::new(vec![0; len]), SocketBuffer::new(vec![0; len]));
    // The real ends have done their own batching, and any more would only add delay.
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    socket.set_keep_alive(Some(PROBE_AFTER));
    socket
}
