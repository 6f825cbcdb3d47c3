//! The HTTP server's listening socket.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use microagent::{Error, ErrorKind, Result};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;

use crate::invalid;

pub enum Listener {
    Tcp(TcpListener, SocketAddr),
    Unix(UnixListener, PathBuf),
}

/// The address that `host` stands for, if that is loopback.
pub fn loopback(host: &str) -> Option<IpAddr> {
    if host.eq_ignore_ascii_case("localhost") {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    host.trim_matches(['[', ']']).parse().ok().filter(IpAddr::is_loopback)
}

fn cannot_listen(place: impl std::fmt::Display, error: io::Error) -> Error {
    let action = format!("cannot listen on {place}");
    match error.kind() {
        io::ErrorKind::AddrInUse => Error::new(
            ErrorKind::Conflict,
            format!("{action}: it is in use"),
            "Give another --port or --socket.",
        ),
        io::ErrorKind::InvalidInput => invalid(format!("{action}: {error}"), "Give a shorter path."),
        _ => Error::io(action, &error),
    }
}

/// Binds a Unix socket that only its owner can use. A stale socket that a killed server left is replaced.
fn bind_socket(path: &Path) -> io::Result<UnixListener> {
    let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
    let is_stale = || {
        std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    if is_socket && is_stale() {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    Ok(listener)
}

impl Listener {
    pub fn on_socket(path: &Path) -> Result<Self> {
        let bound =
            bind_socket(path).and_then(|listener| Ok(Self::Unix(listener, std::path::absolute(path)?)));
        bound.map_err(|error| cannot_listen(path.display(), error))
    }

    pub async fn on_port(host: &str, port: u16) -> Result<Self> {
        let address = loopback(host.trim()).ok_or_else(|| {
            let remedy =
                "Give 127.0.0.1 or ::1. Reach it from elsewhere through SSH, or a proxy that adds TLS.";
            invalid(format!("--host {host:.100} is not a loopback address"), remedy)
        })?;
        let address = SocketAddr::new(address, port);
        let failed = |error| cannot_listen(address, error);
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let bound_address = listener.local_addr().map_err(failed)?;
        Ok(Self::Tcp(listener, bound_address))
    }

    pub fn url(&self) -> String {
        match self {
            Self::Tcp(_, address) => format!("http://{address}"),
            Self::Unix(_, path) => format!("unix:{}", path.display()),
        }
    }

    /// Accepts through axum, which retries after a failure such as running out of file descriptors.
    pub async fn accept(&mut self) -> Either<TcpStream, UnixStream> {
        match self {
            Self::Tcp(listener, _) => {
                let (stream, _) = axum::serve::Listener::accept(listener).await;
                let _ = stream.set_nodelay(true);
                Either::Left(stream)
            }
            Self::Unix(listener, _) => Either::Right(axum::serve::Listener::accept(listener).await.0),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = fs::remove_file(path);
        }
    }
}
