//! Who may come in. A web page can reach loopback too, by a form or by a name that it has pointed there.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use microagent::{Error, ErrorKind};
use subtle::ConstantTimeEq;

use super::error_response::ErrorResponse;
use super::listener::loopback;
use super::routes::OPEN_PATHS;

pub struct Auth {
    pub token: String,
    /// No browser can reach a Unix socket, and a proxy in front of one has a name of its own.
    pub checks_host: bool,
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
        let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let denied = |message, remedy| Error::new(ErrorKind::PolicyDenied, message, remedy);
        let host = header(header::HOST).unwrap_or_default();
        if self.checks_host && host.parse::<Authority>().ok().and_then(|host| loopback(host.host())).is_none()
        {
            return Err(denied(
                "the Host header is not a loopback one",
                "Call it as localhost or 127.0.0.1.",
            )
            .into());
        }
        if header(header::ORIGIN)
            .is_some_and(|origin| !origin.eq_ignore_ascii_case(&format!("http://{host}")))
        {
            return Err(denied("requests from web pages are refused", "Send no Origin header.").into());
        }
        let given = header(header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let is_right = |(scheme, token): (&str, &str)| {
            scheme.eq_ignore_ascii_case("bearer")
                && token.trim().as_bytes().ct_eq(self.token.as_bytes()).into()
        };
        if !given.is_some_and(is_right) && !OPEN_PATHS.contains(&request.uri().path()) {
            let remedy = "Send `Authorization: Bearer TOKEN`, with what is in the server's --token-file.";
            return Err(ErrorResponse::new(
                StatusCode::UNAUTHORIZED,
                denied("the token is missing or wrong", remedy),
            ));
        }
        Ok(())
    }
}
