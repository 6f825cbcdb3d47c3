//! Sniffs the first bytes of a connection for its protocol, and for its TLS server name or HTTP Host.

use std::io::{self, Cursor};
use std::time::Duration;

use hyper::http::uri::Authority;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::copy::Stream;
use super::http::{MAX_HEAD, MAX_HEADERS};
use crate::rules::Claim;

/// A stream counts as neither TLS nor HTTP if its first message takes more reads than this, or is longer than
/// `MAX_HEAD`.
const MAX_READS: usize = 64;

/// How long to wait for the rest of a message that is clearly TLS or HTTP.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for the rest of a message that only might be HTTP.
const AMBIGUOUS_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Tls,
    Http,
    /// HTTP that asks a proxy for a tunnel.
    Connect,
    Other,
}

pub type Sniffed = (Protocol, Claim);

pub const UNKNOWN: Sniffed = (Protocol::Other, Claim::Nameless);

#[derive(Default)]
pub struct Sniffer {
    bytes: Vec<u8>,
    reads: usize,
}

impl Sniffer {
    /// Waits for the first bytes. If `thorough`, it reads on until they can be recognised. It is cancel-safe.
    pub async fn read(
        &mut self,
        guest: &mut (impl AsyncRead + Unpin),
        thorough: bool,
    ) -> io::Result<Sniffed> {
        loop {
            let timeout = match recognise(&self.bytes) {
                _ if self.bytes.is_empty() => Duration::MAX,
                Ok(sniffed) => return Ok(sniffed),
                Err(_) if !thorough || self.bytes.len() >= MAX_HEAD || self.reads >= MAX_READS => {
                    return Ok(UNKNOWN);
                }
                Err(timeout) => timeout,
            };
            self.bytes.reserve(4096);
            match tokio::time::timeout(timeout, guest.read_buf(&mut self.bytes)).await.unwrap_or(Ok(0))? {
                0 => return Ok(UNKNOWN),
                _ => self.reads += 1,
            }
        }
    }

    /// `guest`, with what was read from it put back.
    pub fn rewind<S: Stream>(self, guest: S) -> impl Stream + use<S> {
        let (rest, writer) = tokio::io::split(guest);
        tokio::io::join(Cursor::new(self.bytes).chain(rest), writer)
    }
}

/// Recognises the protocol and the server name. If `bytes` is incomplete, the error is how long to wait for
/// more.
fn recognise(mut bytes: &[u8]) -> Result<Sniffed, Duration> {
    const HANDSHAKE_RECORD: u8 = 22;
    if bytes.first() == Some(&HANDSHAKE_RECORD) {
        let mut acceptor = Acceptor::default();
        while let Ok(1..) = acceptor.read_tls(&mut bytes) {
            match acceptor.accept() {
                Ok(Some(accepted)) => {
                    return Ok((Protocol::Tls, claim_of(accepted.client_hello().server_name())));
                }
                Ok(None) => {}
                Err(_) => return Ok(UNKNOWN),
            }
        }
        return Err(TIMEOUT);
    }
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(bytes) {
        Ok(httparse::Status::Complete(_)) => {
            let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"));
            let host = host.and_then(|host| Authority::try_from(host.value).ok());
            let protocol = if request.method == Some("CONNECT") { Protocol::Connect } else { Protocol::Http };
            Ok((protocol, claim_of(host.as_ref().map(Authority::host))))
        }
        Ok(httparse::Status::Partial) => {
            Err(if request.version.is_some() { TIMEOUT } else { AMBIGUOUS_TIMEOUT })
        }
        Err(_) => Ok(UNKNOWN),
    }
}

pub fn claim_of(host: Option<&str>) -> Claim {
    host.and_then(|host| host.parse().ok()).map_or(Claim::Nameless, Claim::Name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_only_once_the_first_message_is_complete() {
        let provider = outbound::tls::cryptography();
        let config =
            rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config =
            config.unwrap().with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        let mut hello = Vec::new();
        rustls::ClientConnection::new(config.into(), "a.com".try_into().unwrap())
            .unwrap()
            .write_tls(&mut hello)
            .unwrap();
        let split = |bytes: &[u8]| [&[22, 3, 1, 0, bytes.len().try_into().unwrap()], bytes].concat();
        let in_small_records = hello[5..].chunks(40).flat_map(split).collect::<Vec<_>>();

        for (bytes, protocol) in [
            (&hello[..], Protocol::Tls),
            (&in_small_records, Protocol::Tls),
            (b"\r\nGET / HTTP/1.1\nhOsT:  A.com.:8080\n\n", Protocol::Http),
            (b"CONNECT a.com:443 HTTP/1.1\r\nHost: a.com:443\r\n\r\n", Protocol::Connect),
        ] {
            assert_eq!(recognise(bytes), Ok((protocol, claim_of(Some("a.com")))));
            assert!((1..bytes.len()).all(|len| recognise(&bytes[..len]).is_err()));
        }
        assert_eq!(
            recognise(b"GET / HTTP/1.1\r\nHost: 1.2.3.4\r\n\r\n"),
            Ok((Protocol::Http, Claim::Nameless))
        );
        assert_eq!(
            [&b"SSH-2.0-x\r\n"[..], b"\x16\x00\x00\x00\x01x"].map(recognise),
            [Ok(UNKNOWN), Ok(UNKNOWN)]
        );
    }
}
