//! Which operation each route calls.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::routing::{MethodFilter, get, on};
use axum::{Json, Router, middleware};
use microagent::{Error, ErrorKind};
use serde_json::json;

use super::door::{self, Door};
use super::refusal::Refusal;
use super::{calls, openapi};
use crate::serve::operations::{self, Operation};
use crate::serve::service::Service;

/// These need no token.
pub const OPEN_PATHS: [&str; 2] = ["/v1/health", "/v1/openapi.json"];

/// What a route carries besides JSON.
#[derive(Clone, Copy, PartialEq)]
pub enum Carries {
    Json,
    /// Server-sent events, if they are asked for.
    Events,
    Download,
    Upload,
}

#[derive(Clone)]
pub struct Route {
    pub method: Method,
    pub path: String,
    pub operation: &'static Operation,
    pub carries: Carries,
}

impl Route {
    /// Whether its arguments are in its body, and not its query.
    pub fn takes_json(&self) -> bool {
        self.method == Method::POST
    }

    /// The field that a `{part}` of its path gives.
    pub fn field_for<'a>(&self, part: &'a str) -> &'a str {
        if part == "name" && self.operation.arguments().field("name").is_err() { "source" } else { part }
    }
}

pub fn all() -> Vec<Route> {
    use Carries::{Download, Events, Json, Upload};
    let route = |method: Method, path: &str, name: &str, carries| Route {
        method,
        path: format!("/v1{}", path.replace('~', "/workspaces/{name}")),
        operation: operations::named(name).expect("every route has an operation"),
        carries,
    };
    let verb =
        |method: Method, verb: &str| route(method, &format!("~/{verb}"), &format!("workspace.{verb}"), Json);
    let posted = [
        "start",
        "halt",
        "stop",
        "kill",
        "pause",
        "resume",
        "quarantine",
        "wait",
        "fork",
        "clone",
        "sync",
        "bundle",
    ];
    let got = ["logs", "events", "result", "egress", "stats", "diff"];
    let others = [
        route(Method::POST, "/run", "workspace.run", Events),
        route(Method::GET, "/workspaces", "workspace.list", Json),
        route(Method::POST, "/workspaces", "workspace.create", Json),
        route(Method::GET, "~", "workspace.inspect", Json),
        route(Method::DELETE, "~", "workspace.delete", Json),
        route(Method::POST, "~/exec", "workspace.exec", Events),
        route(Method::GET, "~/files", "workspace.download", Download),
        route(Method::PUT, "~/files", "workspace.upload", Upload),
        route(Method::GET, "~/listing", "workspace.list_files", Json),
        route(Method::GET, "~/artifacts", "artifacts.list", Json),
        route(Method::POST, "~/artifacts/{output}", "artifacts.get", Json),
        route(Method::GET, "~/snapshots", "snapshot.list", Json),
        route(Method::POST, "~/snapshots", "snapshot.create", Json),
        route(Method::POST, "~/snapshots/{tag}", "snapshot.create", Json),
        route(Method::DELETE, "~/snapshots/{tag}", "snapshot.delete", Json),
        route(Method::POST, "/cp", "cp", Json),
        route(Method::GET, "/images", "images.list", Json),
        route(Method::POST, "/images", "images.pull", Json),
        route(Method::DELETE, "/images", "images.delete", Json),
        route(Method::GET, "/profiles", "profiles.list", Json),
        route(Method::GET, "/doctor", "doctor.check", Json),
    ];
    let verbs = posted
        .map(|name| verb(Method::POST, name))
        .into_iter()
        .chain(got.map(|name| verb(Method::GET, name)));
    others.into_iter().chain(verbs).collect()
}

pub fn router(service: &Arc<Service>, door: Door) -> Router {
    let add = |router: Router, route: Route| {
        let (path, method) = (
            route.path.clone(),
            MethodFilter::try_from(route.method.clone()).expect("the methods are usual ones"),
        );
        let (service, route) = (service.clone(), Arc::new(route));
        router.route(&path, on(method, move |request: Request| calls::answer(service, route, request)))
    };
    let unknown = |status, kind, what| {
        async move || Refusal::new(status, Error::new(kind, what, "See /v1/openapi.json for the routes."))
    };
    all()
        .into_iter()
        .fold(Router::new(), add)
        .route(OPEN_PATHS[0], get(async || Json(json!({ "ok": true, "version": microagent::VERSION }))))
        .route(OPEN_PATHS[1], get(async || Json(&*openapi::DOCUMENT)))
        .fallback(unknown(StatusCode::NOT_FOUND, ErrorKind::NotFound, "there is no such route"))
        .method_not_allowed_fallback(unknown(
            StatusCode::METHOD_NOT_ALLOWED,
            ErrorKind::Permanent,
            "this route does not take that method",
        ))
        .layer(middleware::from_fn_with_state(Arc::new(door), door::guard))
}
