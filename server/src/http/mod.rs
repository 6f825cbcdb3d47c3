//! HTTP, on loopback or a Unix socket.

mod auth;
mod calls;
mod error_response;
mod listener;
mod openapi;
mod routes;
mod token;

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use microagent::Result;
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

use self::auth::Auth;
use self::listener::Listener;
use super::service::Service;
use crate::Listening;

/// The time allowed for a request's head, a whole JSON body or one chunk of an upload. Also the idle timeout.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a write may block on a client that has stopped reading.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// How long calls may keep running once the server has been told to end.
const GRACE: Duration = Duration::from_secs(10);

/// Connections besides those with a call in progress. Any more wait to be accepted.
const SPARE_CONNECTIONS: usize = 512;

const MAX_HEAD_LEN: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Options {
    /// The loopback address to listen on
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDRESS")]
    host: String,

    /// The TCP port; 0 picks a free one
    #[arg(long, default_value = "7411")]
    port: u16,

    /// Listen on this Unix socket instead of TCP
    #[arg(long, value_name = "PATH", conflicts_with_all = ["host", "port"])]
    socket: Option<PathBuf>,

    /// The file with the bearer token, created if missing [default: http-token, in the state directory]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Exit when stdin closes, so that the server ends with the program that started it
    #[arg(long)]
    until_stdin_closes: bool,
}

pub async fn serve(
    service: Arc<Service>,
    options: &Options,
    on_listening: impl FnOnce(&Listening) -> Result<()>,
    interrupt: impl Future<Output = ()>,
) -> Result<()> {
    let token_file =
        options.token_file.clone().unwrap_or_else(|| service.host.state_dir().join("http-token"));
    let mut listener = Listener::bind(options).await?;
    let token = token::read_or_make(&token_file, &*service.log)?;
    let router = routes::router(&service, Auth { token, checks_host: options.socket.is_none() });
    on_listening(&Listening {
        url: listener.url(),
        token_file: token_file.display().to_string(),
        pid: std::process::id(),
    })?;

    let stdin_closed = async {
        let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await;
    };
    let max_connections = SPARE_CONNECTIONS + usize::from(service.max_requests);
    let connections = GracefulShutdown::new();
    let grace = tokio::select! {
        () = accept(&mut listener, &router, &connections, max_connections) => GRACE,
        () = interrupt => GRACE,
        () = stdin_closed, if options.until_stdin_closes => Duration::ZERO,
    };

    drop(listener);
    let mut drained = pin!(connections.shutdown());
    if tokio::time::timeout(grace, &mut drained).await.is_err() {
        // Cancel the remaining calls, and give their errors time to reach the callers.
        service.cancel_all();
        let _ = tokio::time::timeout(GRACE, drained).await;
    }
    Ok(())
}

async fn accept(
    listener: &mut Listener,
    router: &Router,
    connections: &GracefulShutdown,
    max_connections: usize,
) {
    let permits = Arc::new(Semaphore::new(max_connections));
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT).max_buf_size(MAX_HEAD_LEN);

    while let Ok(permit) = permits.clone().acquire_owned().await {
        let mut stream = TimeoutStream::new(listener.accept().await);
        stream.set_write_timeout(Some(WRITE_TIMEOUT));
        let connection =
            http.serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router.clone()));
        let connection = connections.watch(connection);
        // The permit is held until the connection ends.
        tokio::spawn(async move { (connection.await, permit) });
    }
}
