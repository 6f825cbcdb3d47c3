//! HTTP, on loopback or a Unix socket.

mod auth;
mod body;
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
use hyper_util::service::TowerToHyperService;
use microagent::Result;
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::auth::Auth;
pub use self::auth::{check_host_and_origin, header_text};
pub use self::body::{blocking_reader, body_chunks};
pub use self::listener::Listener;
pub use self::token::read_or_make_token;
use super::service::Service;
use crate::{Listening, mcp};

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
    /// The TCP port; 0 picks a free one
    #[arg(long, default_value = "7411")]
    port: u16,

    /// Listen on this Unix socket instead of TCP
    #[arg(long, value_name = "PATH", conflicts_with_all = ["host", "port"])]
    socket: Option<PathBuf>,

    #[command(flatten)]
    listen: ListenOptions,

    #[command(flatten)]
    mcp: mcp::Options,
}

/// The options of every server that listens.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ListenOptions {
    /// The loopback address to listen on
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDRESS")]
    pub host: String,

    /// The file with the token or key, created if missing [default: http-token or e2b/key, in the state directory]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// Exit when stdin closes, so that the server ends with the program that started it
    #[arg(long)]
    until_stdin_closes: bool,
}

pub struct Timeouts {
    /// How long a connection may go without a whole request's head.
    pub idle: Duration,
    /// How long calls may keep running once the server has been told to end.
    pub grace: Duration,
}

pub async fn serve(
    service: Arc<Service>,
    options: &Options,
    on_listening: impl FnOnce(&Listening) -> Result<()>,
    interrupt: impl Future<Output = ()>,
) -> Result<()> {
    let token_file =
        options.listen.token_file.clone().unwrap_or_else(|| service.host.state_dir().join("http-token"));
    let listener = match &options.socket {
        Some(path) => Listener::on_socket(path)?,
        None => Listener::on_port(&options.listen.host, options.port).await?,
    };
    let token = read_or_make_token(&token_file, "", &*service.log)?;
    let router = routes::router(&service, Auth { token, checks_host: options.socket.is_none() }, options.mcp);
    on_listening(&Listening::Http {
        url: listener.url(),
        token_file: token_file.display().to_string(),
        pid: std::process::id(),
    })?;

    let timeouts = Timeouts { idle: READ_TIMEOUT, grace: GRACE };
    serve_connections(&service, listener, &router, &options.listen, timeouts, interrupt).await;
    Ok(())
}

/// Serves until the server is told to end.
pub async fn serve_connections(
    service: &Service,
    mut listener: Listener,
    router: &Router,
    options: &ListenOptions,
    timeouts: Timeouts,
    interrupt: impl Future<Output = ()>,
) {
    let stdin_closed = async {
        let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await;
    };
    let connections = Connections {
        permits: Arc::new(Semaphore::new(SPARE_CONNECTIONS + usize::from(service.max_requests))),
        tasks: TaskTracker::new(),
        closing: CancellationToken::new(),
    };
    let grace = tokio::select! {
        () = connections.accept(&mut listener, router, timeouts.idle) => timeouts.grace,
        () = interrupt => timeouts.grace,
        () = stdin_closed, if options.until_stdin_closes => Duration::ZERO,
    };

    drop(listener);
    connections.closing.cancel();
    connections.tasks.close();
    if tokio::time::timeout(grace, connections.tasks.wait()).await.is_err() {
        // Cancel the remaining calls, and give their errors time to reach the callers.
        service.cancel_all();
        let _ = tokio::time::timeout(GRACE, connections.tasks.wait()).await;
    }
}

struct Connections {
    /// One is held for as long as each connection lasts.
    permits: Arc<Semaphore>,
    tasks: TaskTracker,
    /// Once this is cancelled, a connection ends after its current request.
    closing: CancellationToken,
}

impl Connections {
    async fn accept(&self, listener: &mut Listener, router: &Router, idle_timeout: Duration) {
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(idle_timeout).max_buf_size(MAX_HEAD_LEN);

        while let Ok(permit) = self.permits.clone().acquire_owned().await {
            let mut stream = TimeoutStream::new(listener.accept().await);
            stream.set_write_timeout(Some(WRITE_TIMEOUT));
            let connection = http
                .serve_connection(TokioIo::new(Box::pin(stream)), TowerToHyperService::new(router.clone()));
            let closing = self.closing.clone();
            self.tasks.spawn(async move {
                let (mut connection, _permit) = (pin!(connection.with_upgrades()), permit);
                if closing.run_until_cancelled(connection.as_mut()).await.is_none() {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            });
        }
    }
}
