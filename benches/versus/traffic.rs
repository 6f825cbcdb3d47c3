//! TCP between a guest and a server on the nested host. Both tools' guests run this same client, which
//! times itself, so that neither is charged for its `exec`.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use microagent_tests::packages::output_of;

pub const PORT: u16 = 7000;

const PIECE: usize = 64 << 10;
const PIECES: usize = 128;
const CONNECTIONS: usize = 200;

/// The first byte of a connection says what the client wants.
pub fn serve() -> Result<()> {
    // microsandbox gives its guests IPv4 only on a host with a default route.
    output_of(
        Command::new("sh").args(["-ec", "ip addr add 192.0.2.1/24 dev lo; ip route add default dev lo"]),
    )?;
    let (listener, mut piece) = (TcpListener::bind(("127.0.0.1", PORT))?, vec![0x5a; PIECE]);
    let mut answer = move |mut client: TcpStream| {
        client.read_exact(&mut piece[..1])?;
        match piece[0] {
            b'd' => (0..PIECES).try_for_each(|_| client.write_all(&piece)),
            b'u' => {
                drain(&client, &mut piece).and_then(|len| client.write_all(&[(len == PIECE * PIECES).into()]))
            }
            _ => client.write_all(&[1]),
        }
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = answer(client)));
    Ok(())
}

/// Prints the milliseconds that `work` took.
pub fn client(work: &str, host: &str) -> Result<()> {
    let server =
        (host, PORT).to_socket_addrs()?.find(|address| address.is_ipv4()).context("it has no address")?;
    let open = |wish: &[u8]| {
        TcpStream::connect(server).and_then(|mut stream| stream.write_all(wish).map(|()| stream))
    };
    let (mut piece, started) = (vec![0x5a; PIECE], Instant::now());
    match work {
        "down" => ensure!(drain(&open(b"d")?, &mut piece)? == PIECE * PIECES, "some of it was lost"),
        "up" => {
            let mut stream = open(b"u")?;
            (0..PIECES).try_for_each(|_| stream.write_all(&piece))?;
            stream.shutdown(Shutdown::Write).and_then(|()| stream.read_exact(&mut piece[..1]))?;
            ensure!(piece[0] == 1, "some of it was lost");
        }
        _ => (0..CONNECTIONS).try_for_each(|_| open(b"c")?.read_exact(&mut piece[..1]))?,
    }
    println!("{}", started.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

fn drain(mut stream: &TcpStream, piece: &mut [u8]) -> io::Result<usize> {
    let mut total = 0;
    while let len @ 1.. = stream.read(piece)? {
        total += len;
    }
    Ok(total)
}
