//! Servers that speak no protocol.
//!
//! Port 7 echoes, over TCP and UDP. Port 9 reads nothing. Port 19 sends without end. Port 25 speaks
//! first. Port 99 answers and then resets.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::time::Duration;

use super::{Notes, PRIVATE, WEB};

pub fn serve(notes: &Notes) {
    let ends = notes.clone();
    notes.serve("[::]:7", move |stream| {
        echo(stream).inspect_err(|error| ends.add(format!("echo {}", error.kind())))
    });
    notes.serve("[::]:9", |stream| {
        let closed = rustix::event::PollFd::new(&stream, rustix::event::PollFlags::RDHUP);
        Ok(rustix::event::poll(&mut [closed], None).map(drop)?)
    });
    notes.serve("[::]:19", |mut stream| {
        loop {
            stream.write_all(&[b'x'; 16 << 10])?;
        }
    });
    notes.serve("[::]:25", |mut stream| stream.write_all(b"220 ready\n").and_then(|()| echo(stream)));
    notes.serve("[::]:99", |mut stream| {
        stream.read_exact(&mut [0])?;
        stream.write_all(b"last words")?;
        Ok(rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?)
    });
    for address in [WEB, PRIVATE] {
        let (socket, notes) = (UdpSocket::bind((address, 7)).unwrap(), notes.clone());
        std::thread::spawn(move || {
            let mut payload = vec![0; 1 << 16];
            while let Ok((len, sender)) = socket.recv_from(&mut payload) {
                notes.add(format!("udp {address} 7"));
                let _ = socket.send_to(&payload[..len], sender);
            }
        });
    }
}

/// It says `bye` after the other side has finished, which shows that a half-close is only half.
pub fn echo(stream: TcpStream) -> io::Result<()> {
    copy(&stream, &stream)?;
    (&stream).write_all(b"bye").and_then(|()| stream.shutdown(Shutdown::Write))
}

/// `io::copy` would splice, and take two more descriptors for each connection.
pub fn copy(mut source: impl Read, mut sink: impl Write) -> io::Result<()> {
    let mut bytes = [0; 16 << 10];
    while let len @ 1.. = source.read(&mut bytes)? {
        sink.write_all(&bytes[..len])?;
    }
    Ok(())
}
