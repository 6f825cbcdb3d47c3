//! Reading a request's body, within limits of time and size.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use microagent::frontend::Object;
use microagent::{Error, ErrorKind};
use tokio::time::timeout;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::READ_TIMEOUT;
use super::error_response::ErrorResponse;
use crate::invalid;
use crate::request_size::{MAX_REQUEST_LEN, check_value_count, too_large};

pub fn too_slow() -> ErrorResponse {
    let message = format!("the body did not arrive within {} s", READ_TIMEOUT.as_secs());
    ErrorResponse::new(
        StatusCode::REQUEST_TIMEOUT,
        Error::new(ErrorKind::Transient, message, "Send it again."),
    )
}

pub fn blocking_reader(
    chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Box<dyn io::Read + Send> {
    Box::new(SyncIoBridge::new(StreamReader::new(Box::pin(chunks))))
}

/// It fails with `TimedOut` if a chunk does not arrive within `limit`.
pub fn body_chunks(body: Body, limit: Duration) -> impl Stream<Item = io::Result<Bytes>> + Send {
    let chunks = body.into_data_stream().map_err(io::Error::other);
    let chunks = stream::unfold(chunks, move |mut chunks| async move {
        let chunk =
            timeout(limit, chunks.next()).await.unwrap_or(Some(Err(io::ErrorKind::TimedOut.into())))?;
        Some((chunk, chunks))
    });
    chunks.fuse()
}

fn not_an_object(fault: impl std::fmt::Display) -> ErrorResponse {
    invalid(format!("the body is not a JSON object: {fault:.300}"), "Correct it.").into()
}

pub async fn read_json(body: Body) -> Result<Object, ErrorResponse> {
    match read_json_text(body).await?.trim() {
        "" => Ok(Object::new()),
        text => serde_json::from_str(text).map_err(not_an_object),
    }
}

/// The body, once it is known to be text that is safe to parse.
pub async fn read_json_text(body: Body) -> Result<String, ErrorResponse> {
    let is_too_large = |len: u64| len > MAX_REQUEST_LEN as u64;
    let mut bytes = Vec::new();
    // The length that the client declared, and then the length that has been read.
    let mut len = axum::body::HttpBody::size_hint(&body).lower();
    let read = async {
        let mut chunks = body.into_data_stream();
        while !is_too_large(len)
            && let Some(chunk) = chunks.try_next().await?
        {
            bytes.extend_from_slice(&chunk);
            len = bytes.len() as u64;
        }
        Ok::<_, axum::Error>(())
    };
    let read = timeout(READ_TIMEOUT, read).await.map_err(|_| too_slow())?;
    read.map_err(|error| invalid(format!("the body cannot be read: {error}"), "Send it again."))?;
    if is_too_large(len) {
        return Err(ErrorResponse::new(StatusCode::PAYLOAD_TOO_LARGE, too_large()));
    }

    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(not_an_object("it is not UTF-8"));
    }
    check_value_count(text.as_bytes())?;
    Ok(text.into())
}
