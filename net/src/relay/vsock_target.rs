//! The server that a vsock port is forwarded to. The user chose it, so no egress rule, proxy or synthetic
//! address applies.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::pin::pin;
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::copy::{self, BufferSize, Stream};
use super::unless_cut;
use crate::Malformed;
use crate::rules::{Name, split_port};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// How often to check that a guest that has half-closed its stream is still reading.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// A server on the host, or one that the host can reach. It reads from `HOST:PORT` or `unix:PATH`.
/// This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A name or an address, and a port.
    Tcp(String, u16),
    /// A stream socket.
    Unix(PathBuf),
}

impl FromStr for Target {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        if let Some(path) = text.trim().strip_prefix("unix:").filter(|path| !path.is_empty()) {
            return Ok(Self::Unix(path.into()));
        }
        match split_port(text.trim()) {
            Ok((host, Some(port)))
                if host.parse::<std::net::IpAddr>().is_ok() || host.parse::<Name>().is_ok() =>
            {
                Ok(Self::Tcp(host.into(), port))
            }
            _ => Err(Malformed("its target is not HOST:PORT or unix:PATH")),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl Target {
    /// Checks that the target accepts connections. It blocks while it connects, and then closes the
    /// connection.
    pub fn probe(&self) -> io::Result<()> {
        let probe = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let connected = runtime.block_on(self.connect()).map(drop);
            runtime.shutdown_background();
            connected
        };
        // The caller's thread may have a runtime of its own.
        std::thread::scope(|scope| {
            std::thread::Builder::new()
                .spawn_scoped(scope, probe)?
                .join()
                .unwrap_or(Err(io::ErrorKind::Other.into()))
        })
    }

    async fn connect(&self) -> io::Result<Box<dyn Stream>> {
        let connecting = async {
            Ok::<Box<dyn Stream>, _>(match self {
                Self::Tcp(host, port) => {
                    let stream = tokio::net::TcpStream::connect((host.as_str(), *port)).await?;
                    stream.set_nodelay(true).map(|()| Box::new(stream))?
                }
                Self::Unix(path) => Box::new(tokio::net::UnixStream::connect(path).await?),
            })
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connecting).await?
    }

    pub(super) async fn serve(
        self,
        answer: impl FnOnce(Option<UnixStream>),
        is_cut: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let opened = unless_cut(is_cut.clone(), self.connect()).await.and_then(|remote| {
            let (ours, theirs) = tokio::net::UnixStream::pair()?;
            Ok((theirs.into_std()?, (ours, remote)))
        });
        let (theirs, streams) = opened.ok().unzip();
        answer(theirs);
        let (guest, remote) = streams.ok_or(io::ErrorKind::NotConnected)?;
        unless_cut(is_cut, relay(guest, remote)).await
    }
}

/// Copies both ways. It stops once the guest has gone, so that a server that never closes cannot use up one
/// of the guest's vsock connections for ever.
async fn relay(guest: tokio::net::UnixStream, remote: impl Stream) -> io::Result<()> {
    let (mut from_guest, to_guest) = guest.into_split();
    let (from_remote, to_remote) = tokio::io::split(remote);
    let mut down = pin!(copy::one_way(from_remote, to_guest, BufferSize::Large));
    {
        let mut up = pin!(copy::one_way(&mut from_guest, to_remote, BufferSize::Large));
        tokio::select! {
            sent = &mut up => drop(sent?),
            received = &mut down => return received?.and(up.await?),
        }
    }

    while rustix::net::send(from_guest.as_ref(), &[], base::os::sockets::NO_SIGNAL).is_ok() {
        if let Ok(received) = tokio::time::timeout(PROBE_INTERVAL, &mut down).await {
            return received?;
        }
    }
    Ok(())
}
