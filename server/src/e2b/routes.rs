//! Checks who is calling, and passes each request to the part of the server that it is for.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method};
use axum::response::Response;

use super::error::{ApiError, Result};
use super::sandbox::Sandbox;
use super::{Server, call, control, envd, interpreter, is_same_secret, ports};
use crate::http::{check_host_and_origin, header_text};

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;

pub const ACCESS_TOKEN: &str = "X-Access-Token";
pub const TRAFFIC_TOKEN: &str = "E2B-Traffic-Access-Token";
pub const API_KEY: &str = "X-API-Key";

pub async fn answer(server: Arc<Server>, request: Request) -> Response {
    let is_connect = envd::is_rpc(request.uri().path());
    route(server, request.map(call::draining)).await.unwrap_or_else(|error| error.into_response(is_connect))
}

async fn route(server: Arc<Server>, request: Request) -> Result<Response> {
    let (service, headers) = (server.service.clone(), request.headers());
    let target = match target_by_host(headers) {
        Some(target) => Some(target),
        None => {
            check_host_and_origin(headers, true)?;
            target_by_headers(headers)?
        }
    };

    let is_signed = request.uri().path() == "/files" && !headers.contains_key(ACCESS_TOKEN);
    let Some((id, port)) = target.filter(|(_, port)| !(is_signed && *port == ENVD_PORT)) else {
        if is_signed {
            return call::run(&service, request, move |call| envd::answer_signed(&server, call)).await;
        }
        // An upload's URL is its own secret.
        let is_upload = request.method() == Method::PUT && request.uri().path().starts_with(control::UPLOADS);
        if !is_upload
            && !header_text(headers, API_KEY).is_some_and(|key| is_same_secret(key.trim(), &server.key))
        {
            return Err(ApiError::unauthorized(API_KEY));
        }
        return call::run(&service, request, move |call| control::answer(&server, call)).await;
    };

    let sandbox = server.sandboxes.get(&id).map_err(|_| ApiError::not_running())?;
    check_tokens(&sandbox, port, &request)?;
    match port {
        ENVD_PORT => call::run(&service, request, move |call| sandbox.serve(call, envd::answer)).await,
        INTERPRETER_PORT => {
            call::run(&service, request, move |call| sandbox.serve(call, interpreter::answer)).await
        }
        _ => ports::forward(&server, sandbox, port, request).await,
    }
}

/// The sandbox and the port in a name such as `8000-ID.localhost`, which browsers and curl take to mean loopback.
fn target_by_host(headers: &HeaderMap) -> Option<(String, u16)> {
    let host = header_text(headers, "Host")?.parse::<Authority>().ok()?.host().to_ascii_lowercase();
    let (port, id) = host.strip_suffix(".localhost")?.split_once('-')?;
    Some((id.into(), port.parse().ok()?))
}

fn target_by_headers(headers: &HeaderMap) -> Result<Option<(String, u16)>> {
    let Some(id) = header_text(headers, "E2b-Sandbox-Id") else { return Ok(None) };
    let port = header_text(headers, "E2b-Sandbox-Port").map_or(Ok(ENVD_PORT), str::parse);
    Ok(Some((id.into(), port.map_err(|_| ApiError::invalid("E2b-Sandbox-Port is not a port"))?)))
}

/// The interpreter's SDK sends only the traffic token when it manages contexts, so that is enough there.
fn check_tokens(sandbox: &Sandbox, port: u16, request: &Request) -> Result<()> {
    let (headers, manages_contexts) = (request.headers(), request.uri().path().starts_with("/contexts"));
    let record = sandbox.record();
    let matches =
        |name, expected: &str| header_text(headers, name).map(|given| is_same_secret(given, expected));
    let (access, traffic) =
        (matches(ACCESS_TOKEN, &record.access_token), matches(TRAFFIC_TOKEN, &record.traffic_token));
    match (port, access, traffic) {
        (_, _, Some(false)) => Err(ApiError::unauthorized(TRAFFIC_TOKEN)),
        (_, Some(true), _) => Ok(()),
        (INTERPRETER_PORT, None, Some(true)) if manages_contexts => Ok(()),
        (ENVD_PORT | INTERPRETER_PORT, ..) => Err(ApiError::unauthorized(ACCESS_TOKEN)),
        // On any other port, X-Access-Token may be meant for the guest's own server.
        (_, _, None) if !record.settings.network.is_public() => Err(ApiError::unauthorized(TRAFFIC_TOKEN)),
        _ => Ok(()),
    }
}
