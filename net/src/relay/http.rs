//! Relays HTTP/1 one request at a time, so that each can be checked and each reply masked.
//!
//! Messages in both directions are parsed and serialized again, so a server never sees a request that was not
//! checked.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONTENT_LENGTH, HOST, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::http::uri::Authority;
use hyper::upgrade::Upgraded;
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;

use super::copy::Stream;
use super::sniffer::claim_of;
use crate::rules::Claim;
use crate::secrets::{Masker, Masks};

/// The most that is buffered on each side, and so the longest head of a request or a reply.
pub const MAX_HEAD: usize = 64 << 10;
pub const MAX_HEADERS: usize = 256;

pub type Request = hyper::Request<Incoming>;

/// A connection that has become a WebSocket or a tunnel.
pub struct Upgrade {
    pub guest: TokioIo<Upgraded>,
    pub remote: TokioIo<Upgraded>,
}

/// `check` is called with each request and the host that it names. An error from it ends the connection.
/// `unreadable` builds the error for a message that cannot be parsed.
pub async fn relay(
    guest: impl Stream + 'static,
    remote: impl Stream + 'static,
    check: impl Fn(&mut Request, Claim) -> io::Result<()> + Sync,
    unreadable: impl Fn(String) -> io::Error + Sync,
    masks: &Masks,
) -> io::Result<Option<Upgrade>> {
    let failure = |what: &str, error: hyper::Error| match error.is_parse() {
        true => unreadable(format!("{what} cannot be: {error}")),
        false => io::Error::other(error),
    };

    let mut client = hyper::client::conn::http1::Builder::new();
    client.preserve_header_case(true).max_buf_size(MAX_HEAD).max_headers(MAX_HEADERS);
    client.allow_obsolete_multiline_headers_in_responses(true).ignore_invalid_headers_in_responses(true);
    client.allow_spaces_after_header_name_in_responses(true);
    let (sender, upstream) = client.handshake(TokioIo::new(remote)).await.map_err(io::Error::other)?;
    // This is locked from a request's start until its reply's head.
    let exchange = tokio::sync::Mutex::new((sender, None));

    let respond = async |mut request: Request| {
        let claim = claim(&request).ok_or_else(|| unreadable("a request does not name one host".into()))?;
        check(&mut request, claim)?;
        // An upgrade to any other protocol, such as h2c, would carry requests that are never checked.
        let is_websocket = |name: &HeaderValue| name.as_bytes().eq_ignore_ascii_case(b"websocket");
        if !request.headers().get_all(UPGRADE).iter().all(is_websocket) {
            request.headers_mut().remove(UPGRADE);
        }

        let is_connect = request.method() == Method::CONNECT;
        let guest = hyper::upgrade::on(&mut request);
        let (sender, upgrade) = &mut *exchange.lock().await;
        sender.ready().await.map_err(io::Error::other)?;
        let mut reply = sender.send_request(request).await.map_err(|error| failure("a reply", error))?;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS || is_connect && reply.status().is_success() {
            *upgrade = Some((guest, hyper::upgrade::on(&mut reply)));
        }

        reply.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        masks.hide_in_headers(reply.headers_mut());
        let is_framed =
            [CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|name| reply.headers().contains_key(name));
        Ok::<_, io::Error>(reply.map(|body| MaskedBody {
            body,
            is_framed,
            masker: masks.masker(),
            last: None,
        }))
    };

    {
        let mut server = hyper::server::conn::http1::Builder::new();
        server.half_close(true).preserve_header_case(true).auto_date_header(false);
        server.max_buf_size(MAX_HEAD).max_headers(MAX_HEADERS);
        let service = hyper::service::service_fn(&respond);
        let mut downstream = pin!(server.serve_connection(TokioIo::new(guest), service).with_upgrades());
        let server_closed = async {
            // This also drops what is left of a request's body, which the guest may still be sending.
            let _ = upstream.with_upgrades().await;
            if exchange.lock().await.1.is_some() {
                std::future::pending().await
            }
        };
        let mut server_closed = pin!(server_closed);
        tokio::select! {
            biased;
            () = &mut server_closed => {
                downstream.as_mut().graceful_shutdown();
                downstream.await
            }
            ended = downstream.as_mut() => ended,
        }
        .map_err(|error| failure("a request", error))?;
    }

    let Some((guest, remote)) = exchange.into_inner().1 else { return Ok(None) };
    let (guest, remote) = tokio::try_join!(guest, remote).map_err(io::Error::other)?;
    Ok(Some(Upgrade { guest: TokioIo::new(guest), remote: TokioIo::new(remote) }))
}

/// The host that a request names. Servers disagree on which of two different names wins, so such a request
/// gives `None`.
fn claim(request: &Request) -> Option<Claim> {
    let hosts = request.headers().get_all(HOST).iter().map(|host| Authority::try_from(host.as_bytes()).ok());
    let names = hosts.chain(request.uri().authority().cloned().map(Some)).map(|authority| {
        let plain = authority.filter(|authority| !authority.as_str().contains('@'));
        plain.map(|authority| claim_of(Some(authority.host())))
    });
    let agreed = names.reduce(|one, other| one.filter(|one| Some(one) == other.as_ref()));
    agreed.unwrap_or(Some(Claim::Nameless))
}

/// A reply body with its secrets masked. Its length does not change.
struct MaskedBody {
    body: Incoming,
    /// Whether it has a `Content-Length` or a `Transfer-Encoding`. If not, it ends when the connection does.
    is_framed: bool,
    masker: Masker,
    /// Once the data has ended: the trailers, if they are still to be sent.
    last: Option<Option<Frame<Bytes>>>,
}

impl Body for MaskedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        loop {
            if let Some(last) = &mut self.last {
                return Poll::Ready(last.take().map(Ok));
            }
            let next = ready!(Pin::new(&mut self.body).poll_frame(context));
            let next = next.filter(|next| self.is_framed || !next.as_ref().is_err_and(is_unclean_tls_close));
            let data = match next.transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.masker.pass(data),
                end => {
                    let mut trailers = end.and_then(|frame| frame.err()?.into_trailers().ok());
                    if let Some(trailers) = &mut trailers {
                        self.masker.masks().hide_in_headers(trailers);
                    }
                    self.last = Some(trailers.map(Frame::trailers));
                    self.masker.finish()
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && self.masker.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        if self.masker.is_empty() { self.body.size_hint() } else { SizeHint::default() }
    }
}

/// Many servers close without a TLS `close_notify`, and clients treat that as EOF.
fn is_unclean_tls_close(error: &hyper::Error) -> bool {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof)
}
