//! Errors, as responses.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use microagent::frontend::failure;
use microagent::{Error, ErrorKind};
use serde_json::Value;

use crate::service::CallError;

/// Every error status, and what it means.
pub const STATUSES: [(StatusCode, &str); 11] = [
    (StatusCode::BAD_REQUEST, "permanent: the request, or something that it needs, is wrong"),
    (StatusCode::UNAUTHORIZED, "policy_denied: the token is missing or wrong"),
    (
        StatusCode::FORBIDDEN,
        "policy_denied: it is past the operator's limits, or the Host or Origin is wrong",
    ),
    (StatusCode::NOT_FOUND, "not_found"),
    (StatusCode::REQUEST_TIMEOUT, "transient: the body came too slowly"),
    (StatusCode::CONFLICT, "conflict: the name is taken, or the workspace is in the wrong state"),
    (StatusCode::PAYLOAD_TOO_LARGE, "permanent: the body is too large"),
    (StatusCode::UNPROCESSABLE_ENTITY, "unsupported: this host cannot do it"),
    (StatusCode::FAILED_DEPENDENCY, "transient: a guest or a registry failed, and may not next time"),
    (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted: try again after Retry-After"),
    (StatusCode::INTERNAL_SERVER_ERROR, "permanent: the server has a bug"),
];

pub struct ErrorResponse {
    status: StatusCode,
    error: Error,
    correlation_id: Option<String>,
}

impl ErrorResponse {
    pub fn new(status: StatusCode, error: Error) -> Self {
        Self { status, error, correlation_id: None }
    }

    pub fn correlated(self, correlation_id: Option<String>) -> Self {
        Self { correlation_id, ..self }
    }

    pub fn document(&self) -> Value {
        failure(&self.error, self.correlation_id.as_deref())
    }
}

/// Never a 5xx, which would say that the server is at fault and make proxies repeat a command.
impl From<Error> for ErrorResponse {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::PolicyDenied => StatusCode::FORBIDDEN,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Unsupported => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::Transient => StatusCode::FAILED_DEPENDENCY,
            ErrorKind::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error)
    }
}

impl From<CallError> for ErrorResponse {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Failed(error) => error.into(),
            CallError::Panicked => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error.into()),
        }
    }
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        let headers = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, HeaderValue::from(1))]),
            StatusCode::UNAUTHORIZED => {
                Some([(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))])
            }
            _ => None,
        };
        (self.status, headers, Json(self.document())).into_response()
    }
}
