//! The Connect protocol, with JSON messages. In a stream, each has a byte of flags and four of length before it.

use std::io::Read;
use std::time::Duration;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::e2b::call::{Call, Output, parse, too_large, unreadable};
use crate::e2b::error::{ApiError, Result};
use crate::e2b::sandbox::Entered;
use crate::request_size::MAX_REQUEST_LEN;

const STREAM_TYPE: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;

/// How long a caller may leave its stream of input idle.
const INPUT_TIMEOUT: Duration = Duration::from_secs(3600);

/// The messages that a caller streams.
pub struct Requests(Box<dyn Read + Send>);

/// The messages that are streamed to a caller.
pub struct Responses(Output);

fn check_encoding(call: &Call) -> Result<()> {
    let is_compressed = |name| call.header(name).is_some_and(|encoding| encoding != "identity");
    if call.header("Content-Type").is_some_and(|kind| kind.contains("proto")) {
        return Err(ApiError::unsupported("Connect's binary messages", "Send JSON."));
    }
    if is_compressed("Content-Encoding") || is_compressed("Connect-Content-Encoding") {
        return Err(ApiError::unsupported("compressed Connect messages", ""));
    }
    Ok(())
}

/// How long the caller has given the call. Zero is no limit.
pub fn timeout(call: &Call) -> Result<Duration> {
    let milliseconds = call.header("Connect-Timeout-Ms").map_or(Ok(0), str::parse);
    milliseconds
        .map(Duration::from_millis)
        .map_err(|_| ApiError::invalid("Connect-Timeout-Ms is not a whole number"))
}

pub fn unary<T: DeserializeOwned>(
    entered: &Entered,
    call: &mut Call,
    handler: fn(&Entered, &Call, T) -> Result<Value>,
) -> Result<()> {
    check_encoding(call)?;
    let request = call.json()?;
    let response = handler(entered, call, request)?;
    call.respond_json(StatusCode::OK, response)
}

pub fn server_stream<T: DeserializeOwned>(
    entered: &Entered,
    call: &mut Call,
    handler: fn(&Entered, &Call, T, &Responses) -> Result<()>,
) -> Result<()> {
    check_encoding(call)?;
    let mut requests = Requests(call.reader(Duration::from_secs(60)));
    let request = requests.next()?.ok_or(ApiError::invalid("the request has no message"))?;
    // The connection can be used again only if the body has been read to its end.
    requests.next::<Value>()?;
    let responses = Responses(call.stream(STREAM_TYPE));
    responses.end(entered, handler(entered, call, request, &responses))
}

pub fn client_stream(
    entered: &Entered,
    call: &mut Call,
    handler: fn(&Entered, &mut Requests) -> Result<()>,
) -> Result<()> {
    check_encoding(call)?;
    let handled = handler(entered, &mut Requests(call.reader(INPUT_TIMEOUT)));
    let responses = Responses(call.stream(STREAM_TYPE));
    responses.end(entered, handled.and_then(|()| responses.send(&json!({}))))
}

impl Requests {
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut head = [0; 5];
        if self.0.read(&mut head[..1]).map_err(unreadable)? == 0 {
            return Ok(None);
        }
        self.0.read_exact(&mut head[1..]).map_err(unreadable)?;
        let [_flags, len @ ..] = head;
        let len = u32::from_be_bytes(len) as usize;
        if len > MAX_REQUEST_LEN {
            return Err(too_large());
        }
        let mut message = vec![0; len];
        self.0.read_exact(&mut message).map_err(unreadable)?;
        parse(&message).map(Some)
    }
}

impl Responses {
    pub fn send(&self, message: &Value) -> Result<()> {
        self.send_with(0, message)
    }

    fn send_with(&self, flags: u8, message: &Value) -> Result<()> {
        let json = message.to_string();
        self.0.send([&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat())
    }

    fn end(&self, entered: &Entered, outcome: Result<()>) -> Result<()> {
        let failure = |error| json!({ "error": entered.sandbox.explain(error).connect_document() });
        self.send_with(END_OF_STREAM, &outcome.map_or_else(failure, |()| json!({})))
    }
}
