//! Errors, with the statuses and codes that the SDKs turn into their own exceptions.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use microagent::frontend::Object;
use microagent::{Error, ErrorKind};
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: format!("{message:.4000}", message = message.to_string()) }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(what: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, format_args!("{:.200} was not found", what.to_string()))
    }

    pub fn unsupported(what: impl Display, remedy: &str) -> Self {
        Self::new(
            StatusCode::NOT_IMPLEMENTED,
            format!("microagent does not support {what}. {remedy}").trim_end(),
        )
    }

    /// The SDKs know a sandbox that has ended by this status and the words "was not found".
    pub fn not_running() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "The sandbox was not found, or is not running")
    }

    pub fn unauthorized(header: &str) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, format_args!("{header} is missing or wrong"))
    }

    pub fn document(&self) -> Value {
        json!({ "code": self.status.as_u16(), "message": self.message })
    }

    /// As an error of the Connect protocol.
    pub fn connect_document(&self) -> Value {
        let code = match self.status {
            StatusCode::BAD_REQUEST => "invalid_argument",
            StatusCode::UNAUTHORIZED => "unauthenticated",
            StatusCode::FORBIDDEN => "permission_denied",
            StatusCode::NOT_FOUND => "not_found",
            StatusCode::CONFLICT => "already_exists",
            StatusCode::TOO_MANY_REQUESTS => "resource_exhausted",
            StatusCode::NOT_IMPLEMENTED => "unimplemented",
            StatusCode::BAD_GATEWAY => "unavailable",
            StatusCode::GATEWAY_TIMEOUT => "deadline_exceeded",
            _ => "internal",
        };
        json!({ "code": code, "message": self.message })
    }

    pub fn into_response(self, is_connect: bool) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        let document = if is_connect { self.connect_document() } else { self.document() };
        (self.status, retry, Json(document)).into_response()
    }
}

/// A conflict is no 409, which the SDKs take to mean that there was nothing to do. Nor is anything a 502 or a 503,
/// after which they repeat the request.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::PolicyDenied => StatusCode::FORBIDDEN,
            ErrorKind::Unsupported => StatusCode::NOT_IMPLEMENTED,
            ErrorKind::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Transient => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, format_args!("{error}. {}", error.remediation()))
    }
}

/// Refuses the fields of a request that this server does not know, unless they ask for nothing.
pub fn refuse_unknown(fields: &Object) -> Result<()> {
    let asks_nothing = |value: &Value| [json!(null), json!([]), json!({})].contains(value);
    match fields.iter().find(|(_, value)| !asks_nothing(value)) {
        Some((name, _)) => Err(ApiError::unsupported(format_args!("`{name:.100}`"), "Leave it out.")),
        None => Ok(()),
    }
}
