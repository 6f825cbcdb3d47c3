//! Checks each request's token, Host and Origin. A web page can reach loopback too, by a form or DNS rebinding.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use microagent::{Error, ErrorKind};
use subtle::ConstantTimeEq;

use super::error_response::ErrorResponse;
use super::listener::loopback;
use super::routes::PUBLIC_PATHS;

pub struct Auth {
    pub token: String,
    /// Whether Host must be loopback. Off for a Unix socket: no browser reaches one, and a proxy has its own name.
    pub checks_host: bool,
}

/// A value that is not text counts as empty.
pub fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn denied(message: &str, remedy: &str) -> Error {
    Error::new(ErrorKind::PolicyDenied, message, remedy)
}

pub async fn guard(
    State(auth): State<Arc<Auth>>,
    request: Request,
    next: Next,
) -> Result<Response, ErrorResponse> {
    auth.check(&request)?;
    Ok(next.run(request).await)
}

impl Auth {
    fn check(&self, request: &Request) -> Result<(), ErrorResponse> {
        check_host_and_origin(request.headers(), self.checks_host)?;
        let given = header_text(request.headers(), "Authorization").and_then(|value| value.split_once(' '));
        let is_valid_token = |(scheme, token): (&str, &str)| {
            scheme.eq_ignore_ascii_case("bearer")
                && token.trim().as_bytes().ct_eq(self.token.as_bytes()).into()
        };
        if !given.is_some_and(is_valid_token) && !PUBLIC_PATHS.contains(&request.uri().path()) {
            let remedy = "Send `Authorization: Bearer TOKEN`, with what is in the server's --token-file.";
            return Err(ErrorResponse::new(
                StatusCode::UNAUTHORIZED,
                denied("the token is missing or wrong", remedy),
            ));
        }
        Ok(())
    }
}

pub fn check_host_and_origin(headers: &HeaderMap, checks_host: bool) -> Result<(), Error> {
    let host = header_text(headers, "Host").unwrap_or_default();
    let is_loopback =
        || host.parse::<Authority>().is_ok_and(|authority| loopback(authority.host()).is_some());
    if checks_host && !is_loopback() {
        return Err(denied("the Host header is not a loopback one", "Call it as localhost or 127.0.0.1."));
    }

    if header_text(headers, "Origin")
        .is_some_and(|origin| !origin.eq_ignore_ascii_case(&format!("http://{host}")))
    {
        return Err(denied("requests from web pages are refused", "Send no Origin header."));
    }

    Ok(())
}
