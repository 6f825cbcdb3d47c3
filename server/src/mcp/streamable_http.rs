//! MCP as a route of the HTTP server. It keeps no sessions, so a request that its client drops is cancelled.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::response::Response;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};

use super::{Options, Server};
use crate::request_size::MAX_REQUEST_LEN;
use crate::service::Service;

pub const PATH: &str = "/mcp";

#[derive(Clone)]
pub struct Endpoint(Arc<StreamableHttpService<Server, NeverSessionManager>>);

impl Endpoint {
    /// The HTTP server has checked each request's Host, Origin and token before it comes here.
    pub fn new(service: &Arc<Service>, options: Options) -> Self {
        let server = Server::new(service.clone(), options, false);
        let config = StreamableHttpServerConfig::default()
            .disable_allowed_hosts()
            .with_legacy_session_mode(false)
            .with_max_request_body_bytes(MAX_REQUEST_LEN);
        Self(Arc::new(StreamableHttpService::new(move || Ok(server.clone()), Arc::default(), config)))
    }

    pub async fn answer(self, head: Parts, json_text: String) -> Response {
        self.0.handle(Request::from_parts(head, Body::from(json_text))).await.map(Body::new)
    }
}
