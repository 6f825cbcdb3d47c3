//! Connections through a proxy: HTTP's CONNECT (RFC 9110, section 9.3.6), SOCKS4 and SOCKS5.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_socks::tcp::{Socks4Stream, Socks5Stream};

use super::{Protocol, Proxy, ProxyError, ProxyFault};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// This covers the proxy's own lookup and connection.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

const MAX_REPLY: usize = 16 << 10;

impl Proxy {
    /// Connects to the proxy itself.
    pub async fn connect(&self) -> Result<TcpStream, ProxyError> {
        if self.protocol == Protocol::HttpOverTls {
            return Err(self.error(ProxyFault::NeedsTls));
        }
        let host = self.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let port = self.url.port_or_known_default().unwrap_or_default();

        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect((host, port))).await;
        let connected = connected.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        connected.map_err(|error| self.error(ProxyFault::Unreachable(error)))
    }

    /// Connects through it to `host`, which is a name or an address.
    pub async fn tunnel(&self, host: &str, port: u16) -> Result<TcpStream, ProxyError> {
        let host = host.trim_matches(['[', ']']);
        let target = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let mut stream = self.connect().await?;

        let handshake = async {
            match self.speaks_http() {
                true => self.http_handshake(&mut stream, &target).await,
                false => self
                    .socks_handshake(&mut stream, (host, port))
                    .await
                    .map_err(|e| self.socks_fault(e, &target)),
            }
        };
        match timeout(HANDSHAKE_TIMEOUT, handshake).await {
            Ok(Ok(())) => Ok(stream),
            Ok(Err(fault)) => Err(self.error(fault)),
            Err(_) => Err(self.error(ProxyFault::Silent(target))),
        }
    }

    /// Tries a tunnel, blocking, and returns the error if it fails. This is for an HTTP client whose own
    /// errors do not say what the proxy answered.
    pub fn diagnose(&self, host: &str, port: u16) -> Option<ProxyError> {
        let attempt = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
            let failure = runtime.block_on(self.tunnel(host, port)).err();
            runtime.shutdown_background();
            failure
        };
        // The caller's thread may have a runtime of its own.
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, attempt).ok()?.join().ok()?
        })
    }

    /// Why it answered with status 407, given the values of its `Proxy-Authenticate` headers.
    pub fn login_fault<'a>(&self, challenges: impl Iterator<Item = &'a [u8]>) -> ProxyFault {
        let challenges: Vec<_> =
            challenges.map(|value| String::from_utf8_lossy(value).to_lowercase()).collect();
        let mut schemes = challenges.iter().flat_map(|value| value.split(','));
        if challenges.is_empty() || schemes.any(|scheme| scheme.trim_start().starts_with("basic")) {
            self.password_fault()
        } else {
            ProxyFault::LoginUnsupported
        }
    }

    fn password_fault(&self) -> ProxyFault {
        if self.login().is_some() { ProxyFault::LoginRefused } else { ProxyFault::LoginNeeded }
    }

    async fn http_handshake(&self, stream: &mut TcpStream, target: &str) -> Result<(), ProxyFault> {
        let not_http = || ProxyFault::WrongProtocol("HTTP");
        let login = self.basic_credentials().map(|text| format!("Proxy-Authorization: Basic {text}\r\n"));
        let request =
            format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", login.unwrap_or_default());
        stream.write_all(request.as_bytes()).await.map_err(|_| not_http())?;

        // Read one byte at a time, since what follows the reply belongs to the tunnel.
        let mut reply = Vec::new();
        while !(reply.ends_with(b"\n\r\n") || reply.ends_with(b"\n\n")) && reply.len() < MAX_REPLY {
            reply.push(stream.read_u8().await.map_err(|_| not_http())?);
        }

        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut response = httparse::Response::new(&mut headers);
        let status = response.parse(&reply).ok().filter(httparse::Status::is_complete).and(response.code);
        match status.ok_or_else(not_http)? {
            200..300 => Ok(()),
            407 => {
                let named =
                    response.headers.iter().filter(|one| one.name.eq_ignore_ascii_case("proxy-authenticate"));
                Err(self.login_fault(named.map(|header| header.value)))
            }
            // A filter may redirect to a page that explains the refusal.
            code @ (300..=499 | 501) => Err(ProxyFault::Forbidden(target.into(), format!("status {code}"))),
            code => Err(ProxyFault::Failed(target.into(), format!("status {code}"))),
        }
    }

    async fn socks_handshake(
        &self,
        stream: &mut TcpStream,
        to: (&str, u16),
    ) -> Result<(), tokio_socks::Error> {
        match (self.protocol, self.login()) {
            (Protocol::Socks4, None) => Socks4Stream::connect_with_socket(stream, to).await.map(drop),
            (Protocol::Socks4, Some((user, _))) => {
                Socks4Stream::connect_with_userid_and_socket(stream, to, &user).await.map(drop)
            }
            (_, None) => Socks5Stream::connect_with_socket(stream, to).await.map(drop),
            (_, Some((user, password))) => {
                Socks5Stream::connect_with_password_and_socket(stream, to, &user, &password).await.map(drop)
            }
        }
    }

    fn socks_fault(&self, error: tokio_socks::Error, target: &str) -> ProxyFault {
        use tokio_socks::Error::*;
        match error {
            Io(_) | InvalidResponseVersion | InvalidReservedByte | UnknownAddressType => {
                ProxyFault::WrongProtocol(if self.protocol == Protocol::Socks4 { "SOCKS4" } else { "SOCKS5" })
            }
            NoAcceptableAuthMethods
            | AuthorizationRequired
            | PasswordAuthFailure(_)
            | InvalidAuthValues(_)
            | IdentdAuthFailure
            | InvalidUserIdAuthFailure => self.password_fault(),
            UnknownAuthMethod => ProxyFault::LoginUnsupported,
            ConnectionNotAllowedByRuleset => ProxyFault::Forbidden(target.into(), "by its rules".into()),
            other => ProxyFault::Failed(target.into(), other.to_string().to_lowercase()),
        }
    }
}
