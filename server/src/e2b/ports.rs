//! Passes a request to a server in a guest, and its answer back. WebSockets pass too.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use microagent::{Cancel, Error};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;

use super::Server;
use super::error::{ApiError, Result};
use super::routes::{ACCESS_TOKEN, API_KEY, TRAFFIC_TOKEN};
use super::sandbox::Sandbox;

const MAX_UPGRADED: usize = 1024;

/// An upgraded connection no longer counts as one of the listener's.
static UPGRADED: Semaphore = Semaphore::const_new(MAX_UPGRADED);

pub async fn forward(
    server: &Server,
    sandbox: Arc<Sandbox>,
    port: u16,
    mut request: Request,
) -> Result<Response> {
    let record = sandbox.record();
    let headers = request.headers_mut();
    for (name, secret) in
        [(ACCESS_TOKEN, &record.access_token), (TRAFFIC_TOKEN, &record.traffic_token), (API_KEY, &server.key)]
    {
        if headers.get_all(name).iter().any(|value| value == secret) {
            headers.remove(name);
        }
    }
    if let Some(mask) = &record.settings.network.mask_request_host {
        let host = HeaderValue::try_from(mask.replace("${PORT}", &port.to_string()));
        headers
            .insert(header::HOST, host.map_err(|_| ApiError::invalid("maskRequestHost is not a host name"))?);
    }

    let not_open = move |cause: &dyn std::fmt::Display| {
        ApiError::new(
            StatusCode::BAD_GATEWAY,
            format_args!("The sandbox is running, but the port is not open: {port}: {cause}"),
        )
    };
    let connect = move || {
        let connected = sandbox.enter(&Cancel::default())?.workspace.connect_to_port(port);
        connected.map_err(|error| sandbox.explain(not_open(&error)))
    };
    let stream = server
        .service
        .spawn(server.service.admit()?, Cancel::default(), connect)
        .await
        .map_err(Error::from)??;
    let stream = stream
        .set_nonblocking(true)
        .and_then(|()| UnixStream::from_std(stream))
        .map_err(|error| not_open(&error))?;

    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
        .await
        .map_err(|error| not_open(&error))?;
    tokio::spawn(connection.with_upgrades());
    let caller = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(|error| not_open(&error))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let too_many = format!("the server has {MAX_UPGRADED} WebSockets open");
        let permit =
            UPGRADED.try_acquire().map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, too_many))?;
        let guest = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _permit = permit;
            if let (Ok(caller), Ok(guest)) = (caller.await, guest.await) {
                let _ =
                    tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(guest)).await;
            }
        });
    }
    Ok(response.map(Body::new))
}
