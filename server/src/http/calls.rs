//! From a request to a call, and from its output to a response.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Query, RawPathParams, Request};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use microagent::frontend::{Field, Object, Shape, success};
use microagent::{Error, Result};
use serde_json::Value;
use tokio::sync::mpsc;

use super::READ_TIMEOUT;
use super::body::{blocking_reader, body_chunks, read_json, too_slow};
use super::error_response::ErrorResponse;
use super::routes::Route;
use crate::invalid;
use crate::operations::{Chunk, Encoding, Payload, Transport};
use crate::service::{CallError, Service};

const OUTPUT_LIMIT: u64 = 10 << 20;

/// One item from a streaming call: its chunks, and then its result.
enum Step {
    Chunk(Chunk),
    Ended(Result<Value, CallError>),
}

pub async fn answer(
    service: Arc<Service>,
    route: Arc<Route>,
    request: Request,
) -> Result<Response, ErrorResponse> {
    let (mut head, body) = request.into_parts();
    let permit = service.admit()?;

    let has_stalled = Arc::new(AtomicBool::new(false));
    let (given, upload) = match route.payload {
        Payload::Upload => {
            let has_stalled = has_stalled.clone();
            let chunks = body_chunks(body, READ_TIMEOUT).inspect_err(move |error| {
                has_stalled.fetch_or(error.kind() == io::ErrorKind::TimedOut, Ordering::SeqCst);
            });
            (Object::new(), Some(blocking_reader(chunks)))
        }
        _ if route.takes_json() => (read_json(body).await?, None),
        _ => (Object::new(), None),
    };
    let arguments = add_url_arguments(&route, &mut head, given).await?;

    let id = arguments.get("correlation_id").and_then(Value::as_str).map(|id| format!("{id:.1024}"));
    let error_response = move |error: CallError| {
        let response = if has_stalled.load(Ordering::SeqCst) { too_slow() } else { error.into() };
        response.correlated(id.clone())
    };

    let accepted = head.headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let wants_events =
        route.payload == Payload::Events && accepted.to_ascii_lowercase().contains("text/event-stream");
    let (live, chunks) =
        (wants_events || route.payload == Payload::Download).then(|| mpsc::channel(4)).unzip();
    let transport = Transport {
        default_limit: OUTPUT_LIMIT,
        max_limit: OUTPUT_LIMIT,
        encoding: Encoding::Base64,
        is_for_model: false,
        job_after: None,
        live,
        upload,
    };
    let call = service.clone().call(permit, route.operation, arguments, (transport, service.progress()));
    let Some(chunks) = chunks else {
        return call.await.map(|result| axum::Json(success(&result)).into_response()).map_err(error_response);
    };

    // The status is sent only once the call has started, so that an early error gets its own status.
    let mut steps = Box::pin(steps(call, chunks));
    let steps = match steps.next().await {
        Some(Step::Ended(Err(error))) => return Err(error_response(error)),
        first => stream::iter(first).chain(steps),
    };
    Ok(if wants_events { events(steps, error_response) } else { download(steps) })
}

/// Streams a call's chunks, and then its result. Dropping the stream cancels the call.
fn steps(
    call: impl Future<Output = Result<Value, CallError>>,
    chunks: mpsc::Receiver<Chunk>,
) -> impl Stream<Item = Step> {
    stream::unfold(Some((Box::pin(call), None, chunks)), |state| async {
        let (mut call, mut ending, mut chunks) = state?;
        loop {
            tokio::select! {
                ended = &mut call, if ending.is_none() => ending = Some(ended),
                chunk = chunks.recv() => return Some(match (chunk, ending) {
                    (Some(chunk), ending) => (Step::Chunk(chunk), Some((call, ending, chunks))),
                    (None, Some(ended)) => (Step::Ended(ended), None),
                    (None, None) => (Step::Ended(call.await), None),
                }),
            }
        }
    })
}

fn events(
    steps: impl Stream<Item = Step> + Send + 'static,
    error_response: impl Fn(CallError) -> ErrorResponse + Send + 'static,
) -> Response {
    let named = |name, data: String| Event::default().event(name).data(data);
    let event = move |step| match step {
        Step::Chunk(Chunk::Started) => Event::default().comment("started"),
        Step::Chunk(Chunk::Output(stream, bytes)) => named(
            if stream == microagent::Stream::Stdout { "stdout" } else { "stderr" },
            Encoding::Base64.encode(&bytes),
        ),
        Step::Ended(Ok(result)) => named("result", success(&result).to_string()),
        Step::Ended(Err(error)) => named("error", error_response(error).document().to_string()),
    };
    Sse::new(steps.map(event).map(Ok::<_, io::Error>)).keep_alive(KeepAlive::default()).into_response()
}

/// A failure midway breaks the connection, so that the client cannot mistake part of a file for all of it.
fn download(steps: impl Stream<Item = Step> + Send + 'static) -> Response {
    let bytes = steps.map(|step| match step {
        Step::Chunk(Chunk::Output(_, bytes)) => Ok(Bytes::from(bytes)),
        Step::Ended(Err(error)) => Err(Error::from(error)),
        _ => Ok(Bytes::new()),
    });
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, Body::from_stream(bytes)).into_response()
}

/// Adds the arguments that are in the path and the query.
async fn add_url_arguments(route: &Route, head: &mut Parts, mut arguments: Object) -> Result<Object> {
    let malformed =
        |fault: &dyn std::fmt::Display| invalid(format!("the URL is not valid: {fault}"), "Correct it.");
    let Query(query) =
        Query::<Vec<(String, String)>>::try_from_uri(&head.uri).map_err(|fault| malformed(&fault))?;
    if route.takes_json() && !query.is_empty() {
        return Err(invalid("a POST takes no query", "Put its fields in the JSON body."));
    }

    let parts = RawPathParams::from_request_parts(head, &()).await.map_err(|fault| malformed(&fault))?;
    let parts = parts.iter().map(|(part, text)| (route.field_for(part).to_owned(), text.to_owned()));
    for (name, text) in parts.chain(query) {
        let value = from_url(route.operation.fields().get(&name)?, text, arguments.remove(&name))?;
        arguments.insert(name, value);
    }
    Ok(arguments)
}

/// Converts a field's `text` from a URL to JSON. `earlier` is the value that the field already has, if any.
fn from_url(field: &Field, text: String, earlier: Option<Value>) -> Result<Value> {
    let mismatch = || field.shape.mismatch(&field.name);
    match (&field.shape, earlier) {
        (Shape::Array(_), Some(Value::Array(mut items))) => {
            items.push(text.into());
            Ok(items.into())
        }
        (Shape::Array(_), _) => Ok(vec![text].into()),
        (_, Some(_)) => Err(invalid(format!("{} is given twice", field.name), "Remove one.")),
        (Shape::Boolean, None) => {
            text.to_ascii_lowercase().parse::<bool>().map(Into::into).map_err(|_| mismatch())
        }
        (Shape::Integer(_), None) => text.parse::<u64>().map(Into::into).map_err(|_| mismatch()),
        (_, None) => Ok(text.into()),
    }
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::http::{Method, StatusCode};
    use axum::routing::post;
    use hyper::service::Service as _;
    use hyper_util::service::TowerToHyperService;

    use super::*;
    use crate::operations::{Effect, Nothing, operation};

    #[tokio::test]
    async fn a_panic_is_a_500_and_releases_its_permit() {
        let state = tempfile::tempdir().unwrap();
        let host = microagent::Host::builder().state_dir(state.path()).build().unwrap();
        let service = Arc::new(Service::new(host, 1, Arc::new(base::Silent)));
        let panics = operation::<Nothing, ()>("panics", Effect::Reads, "", |_, _| panic!("planted"));
        let operation = Box::leak(Box::new(panics));
        let route =
            Arc::new(Route { method: Method::POST, path: "/".into(), operation, payload: Payload::Json });
        let handler = move |request: Request| answer(service, route, request);
        let router = TowerToHyperService::new(Router::new().route("/", post(handler)));

        for _ in 0..2 {
            let response = router.call(Request::post("/").body(Body::empty()).unwrap()).await.unwrap();
            assert_eq!(response.status(), StatusCode::INTERNAL_SERVER_ERROR);
        }
    }
}
