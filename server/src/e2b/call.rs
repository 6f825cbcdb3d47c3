//! One request, as a handler sees it. Handlers block, so each has a thread of its own.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use microagent::Cancel;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::error::{ApiError, Result};
use crate::http::{blocking_reader, body_chunks, header_text};
use crate::request_size::{MAX_REQUEST_LEN, check_value_count};
use crate::service::{CancelOnDrop, Service};

/// How long a caller may take over each piece of a body that it is not still making.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Call {
    pub head: Parts,
    pub query: HashMap<String, String>,
    pub body: Body,
    /// Cancelled when the caller leaves.
    pub cancel: Cancel,
    responder: Option<oneshot::Sender<(Response, Option<Chunks>)>>,
}

type Chunks = mpsc::Receiver<io::Result<Bytes>>;

/// The body of a response that is still being made.
pub struct Output(mpsc::Sender<io::Result<Bytes>>);

/// Runs `handler`, which must either answer its call or fail.
pub async fn run(
    service: &Arc<Service>,
    request: Request,
    handler: impl FnOnce(&mut Call) -> Result<()> + Send + 'static,
) -> Result<Response> {
    let path = request.uri().path();
    let ends_work = request.method() == Method::DELETE
        || ["/pause", "/timeout", "/SendSignal"].iter().any(|end| path.ends_with(end));
    let permit = if ends_work { service.admit_from_reserve() } else { service.admit() }?;
    let (head, body) = request.into_parts();
    let query =
        form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let (responder, response) = oneshot::channel();
    let cancel = Cancel::default();
    let caller = CancelOnDrop(cancel.clone());

    let mut call = Call { head, query, body, cancel: cancel.clone(), responder: Some(responder) };
    let worker = service.spawn(permit, cancel, move || handler(&mut call));
    match response.await {
        Ok((response, None)) => Ok(response),
        Ok((response, Some(chunks))) => {
            let next =
                async |(mut chunks, caller): (Chunks, _)| Some((chunks.recv().await?, (chunks, caller)));
            Ok(response.map(|_| Body::from_stream(stream::unfold((chunks, caller), next))))
        }
        Err(_) => match worker.await.map_err(microagent::Error::from)? {
            Err(error) => Err(error),
            Ok(()) => Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request got no answer")),
        },
    }
}

/// Has whatever is left unread of `body` read and discarded. Otherwise an early answer would close the connection, and
/// a caller that is still sending would see that instead of the error.
pub fn draining(body: Body) -> Body {
    struct Draining(BodyDataStream, Handle);

    impl Drop for Draining {
        fn drop(&mut self) {
            let mut rest = std::mem::replace(&mut self.0, Body::empty().into_data_stream());
            let discard = async move { while let Some(Ok(_)) = rest.next().await {} };
            self.1.spawn(async { tokio::time::timeout(READ_TIMEOUT, discard).await });
        }
    }

    if body.is_end_stream() {
        return body;
    }
    let next = async |mut body: Draining| Some((body.0.next().await?, body));
    Body::from_stream(stream::unfold(Draining(body.into_data_stream(), Handle::current()), next))
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    check_value_count(json)?;
    let json = if matches!(json.trim_ascii(), b"" | b"null") { b"{}" } else { json };
    serde_json::from_slice(json)
        .map_err(|error| ApiError::invalid(format_args!("the request is not valid: {error}")))
}

pub fn unreadable(error: impl std::fmt::Display) -> ApiError {
    ApiError::invalid(format_args!("the request cannot be read: {error}"))
}

pub fn too_large() -> ApiError {
    ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format_args!("the request is over {} MiB", MAX_REQUEST_LEN >> 20),
    )
}

impl Call {
    pub fn header(&self, name: &str) -> Option<&str> {
        header_text(&self.head.headers, name)
    }

    /// An empty value counts as none.
    pub fn query(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn query_number(&self, name: &str) -> Result<Option<u64>> {
        let number = |text: &str| {
            text.parse().map_err(|_| ApiError::invalid(format_args!("{name} is not a whole number")))
        };
        self.query(name).map(number).transpose()
    }

    /// Every value of a list in the query, whether it is repeated or has commas.
    pub fn query_list(&self, name: &str) -> Vec<String> {
        let pairs = form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes());
        let split =
            |(_, value): (_, std::borrow::Cow<str>)| value.split(',').map(str::to_owned).collect::<Vec<_>>();
        pairs.filter(|(key, _)| key == name).flat_map(split).collect()
    }

    /// The body. A read fails once the caller has sent nothing for `timeout`.
    pub fn reader(&mut self, timeout: Duration) -> Box<dyn Read + Send> {
        blocking_reader(body_chunks(std::mem::take(&mut self.body), timeout))
    }

    pub fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut json = Vec::new();
        self.reader(READ_TIMEOUT)
            .take(MAX_REQUEST_LEN as u64 + 1)
            .read_to_end(&mut json)
            .map_err(unreadable)?;
        if json.len() > MAX_REQUEST_LEN { Err(too_large()) } else { parse(&json) }
    }

    pub fn respond(&mut self, response: impl IntoResponse) -> Result<()> {
        self.send(response.into_response(), None);
        Ok(())
    }

    pub fn respond_json(&mut self, status: StatusCode, document: Value) -> Result<()> {
        self.respond((status, Json(document)))
    }

    /// Sends a 200 now, and its body as that is written.
    pub fn stream(&mut self, content_type: &'static str) -> Output {
        let (sender, chunks) = mpsc::channel(4);
        let headers = [(header::CONTENT_TYPE, content_type), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
        self.send(headers.into_response(), Some(chunks));
        Output(sender)
    }

    fn send(&mut self, response: Response, chunks: Option<Chunks>) {
        if let Some(responder) = self.responder.take() {
            let _ = responder.send((response, chunks));
        }
    }
}

impl Output {
    /// It blocks while the caller is slow, and fails once the caller has gone.
    pub fn send(&self, bytes: impl Into<Bytes>) -> Result<()> {
        self.0.blocking_send(Ok(bytes.into())).map_err(|_| ApiError::invalid("the caller has gone"))
    }

    pub fn has_lost_its_caller(&self) -> bool {
        self.0.is_closed()
    }

    /// Breaks the connection, so that the caller cannot mistake a part for the whole.
    pub fn abort(self) {
        let _ = self.0.blocking_send(Err(io::ErrorKind::ConnectionAborted.into()));
    }
}

/// A response that begins at its first byte, so that an earlier error still gets its own status.
pub struct Download<'a> {
    pub call: &'a mut Call,
    pub output: Option<Output>,
}

impl Write for Download<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let output = self.output.get_or_insert_with(|| self.call.stream("application/octet-stream"));
        output.send(bytes.to_vec()).map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
