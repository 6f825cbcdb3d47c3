//! The router, which has each operation's routes.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::Response;
use axum::routing::{MethodFilter, any, get, on};
use axum::{Json, Router, middleware};
use futures_util::FutureExt;
use microagent::{Error, ErrorKind};
use serde_json::json;

use super::auth::{self, Auth};
use super::body::read_json_text;
use super::error_response::ErrorResponse;
use super::{calls, openapi};
use crate::mcp;
use crate::operations::{self, Operation, Payload};
use crate::service::{CallError, Service};

/// The paths that need no token.
pub const PUBLIC_PATHS: [&str; 2] = ["/v1/health", "/v1/openapi.json"];

#[derive(Clone)]
pub struct Route {
    pub method: Method,
    pub path: String,
    pub operation: &'static Operation,
    pub payload: Payload,
}

impl Route {
    /// Whether its arguments are in its body, and not its query.
    pub fn takes_json(&self) -> bool {
        self.method == Method::POST
    }

    /// The request field that a `{part}` of the path fills. For fork and clone, `{name}` is the `source`.
    pub fn field_for<'a>(&self, part: &'a str) -> &'a str {
        if part == "name" && self.operation.fields().get("name").is_err() { "source" } else { part }
    }
}

pub fn all() -> Vec<Route> {
    let routes_of = |operation: &'static Operation| {
        operation.routes.iter().map(move |(method, path, payload)| Route {
            method: method.clone(),
            path: format!("/v1{}", path.replace('~', "/workspaces/{name}")),
            operation,
            payload: *payload,
        })
    };
    operations::ALL.iter().flat_map(routes_of).collect()
}

pub fn router(service: &Arc<Service>, auth: Auth, mcp: mcp::Options) -> Router {
    let add = |router: Router, route: Route| {
        let path = route.path.clone();
        let method = MethodFilter::try_from(route.method.clone()).expect("the methods are usual ones");
        let service = service.clone();
        let route = Arc::new(route);
        let handler = move |request: Request| async move {
            let answer = AssertUnwindSafe(calls::answer(service, route, request)).catch_unwind().await;
            answer.unwrap_or_else(|_| Err(CallError::Panicked.into()))
        };
        router.route(&path, on(method, handler))
    };
    let unknown = |status, kind, what| {
        async move || {
            ErrorResponse::new(status, Error::new(kind, what, "See /v1/openapi.json for the routes."))
        }
    };

    let mcp = mcp::Endpoint::new(service, mcp);
    all()
        .into_iter()
        .fold(Router::new(), add)
        .route(PUBLIC_PATHS[0], get(async || Json(json!({ "ok": true, "version": microagent::VERSION }))))
        .route(PUBLIC_PATHS[1], get(async || Json(&*openapi::DOCUMENT)))
        .route(mcp::PATH, any(move |request| answer_mcp(mcp, request)))
        .fallback(unknown(StatusCode::NOT_FOUND, ErrorKind::NotFound, "there is no such route"))
        .method_not_allowed_fallback(unknown(
            StatusCode::METHOD_NOT_ALLOWED,
            ErrorKind::Permanent,
            "this route does not take that method",
        ))
        .layer(middleware::from_fn_with_state(Arc::new(auth), auth::guard))
}

async fn answer_mcp(endpoint: mcp::Endpoint, request: Request) -> Result<Response, ErrorResponse> {
    let (head, body) = request.into_parts();
    Ok(endpoint.answer(head, read_json_text(body).await?).await)
}
