//! The library's verbs for agents, over MCP, HTTP and E2B's API.
//!
//! ```text
//! mcp/, http/    the two protocols of our own
//! e2b/           the server for E2B's SDKs, which shares the listener of http/
//! service        admits a call, runs it on a thread, and cancels it if its caller goes
//! operations/    one table of typed requests and their routes, which both protocols share
//! ```
//!
//! What a caller may use is decided in the library, by [`Bounds`].

mod call_progress;
mod cleanup;
mod e2b;
mod http;
mod idempotency;
mod mcp;
mod operations;
mod request_size;
mod service;

use std::sync::Arc;

use microagent::{Bounds, Error, ErrorKind, Host, Progress, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use self::service::Service;

/// The protocol to serve.
#[derive(clap::Subcommand)]
#[command(defer = true)]
#[expect(missing_docs, reason = "clap would show a comment on a flattened field")]
pub enum Protocol {
    /// Serve the Model Context Protocol on stdin and stdout
    Mcp {
        #[command(flatten)]
        mcp: mcp::Options,
        #[command(flatten)]
        options: Options,
    },
    /// Serve HTTP, and MCP over it, on loopback or a Unix socket
    Http {
        #[command(flatten)]
        http: http::Options,
        #[command(flatten)]
        options: Options,
    },
    /// Serve E2B's SDKs, on loopback
    E2b {
        #[command(flatten)]
        e2b: e2b::Options,
        #[command(flatten)]
        options: Options,
    },
}

/// The options of every protocol.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// The most calls to run at once; more are refused with a retryable error
    #[arg(long, value_name = "COUNT", default_value = "128", value_parser = clap::value_parser!(u16).range(1..))]
    max_requests: u16,

    #[command(flatten)]
    cleanup: cleanup::Options,

    /// Give callers all your own rights, with none of the limits below
    #[arg(long)]
    trust_callers: bool,

    #[command(flatten)]
    bounds: Bounds,
}

/// Where a server is, once it takes connections.
#[derive(serde::Serialize)]
#[serde(untagged)]
pub enum Listening {
    /// The HTTP server.
    Http {
        /// Its address.
        url: String,
        /// The file that holds the bearer token.
        token_file: String,
        /// Its process ID.
        pid: u32,
    },
    /// The E2B server, as the variables that its SDKs read.
    E2b {
        /// The address of the control API.
        #[serde(rename = "E2B_API_URL")]
        api_url: String,
        /// The address of every sandbox.
        #[serde(rename = "E2B_SANDBOX_URL")]
        sandbox_url: String,
        /// The key.
        #[serde(rename = "E2B_API_KEY")]
        api_key: String,
    },
}

impl std::fmt::Display for Listening {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Http { url, token_file, .. } => {
                write!(f, "Listening on {url}, with the token in {token_file}")
            }
            Self::E2b { api_url, sandbox_url, api_key } => write!(
                f,
                "export E2B_API_URL='{api_url}'\nexport E2B_SANDBOX_URL='{sandbox_url}'\nexport E2B_API_KEY='{api_key}'"
            ),
        }
    }
}

fn invalid(message: impl std::fmt::Display, remedy: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Permanent, message, remedy)
}

/// Serves until a signal comes or the client leaves. Notices go to `log`.
pub fn serve(
    host: Host,
    protocol: Protocol,
    log: Arc<dyn Progress>,
    on_listening: impl FnOnce(&Listening) -> Result<()>,
) -> Result<()> {
    let (Protocol::Mcp { options, .. } | Protocol::Http { options, .. } | Protocol::E2b { options, .. }) =
        &protocol;
    let operator = (host.clone(), (!options.trust_callers).then(|| options.bounds.clone()));
    let host = match (options.trust_callers, options.bounds == Bounds::default()) {
        (false, _) => host.within(&options.bounds)?,
        (true, true) => host,
        (true, false) => {
            let message = "--trust-callers was given with limits on callers";
            return Err(Error::new(ErrorKind::Permanent, message, "Give one or the other."));
        }
    };

    // Each call holds a few descriptors. If this fails, calls past the old limit are told to try again.
    let files = getrlimit(Resource::Nofile);
    let wanted = files.maximum.map_or(1 << 16, |maximum| maximum.min(1 << 16));
    let current = files.current.map(|current| current.max(wanted));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..files });

    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime
        .enable_all()
        .max_blocking_threads(usize::from(options.max_requests) + service::RESERVE + 4)
        .build();
    let runtime = runtime.map_err(|error| Error::io("cannot start the server", &error))?;
    let service = Arc::new(Service::new(host.clone(), options.max_requests, log));
    let served = runtime.block_on(async {
        let interrupt = interruption().map_err(|error| Error::io("cannot catch signals", &error))?;
        let served = match &protocol {
            Protocol::Mcp { mcp, .. } => mcp::serve(service.clone(), *mcp, interrupt).await,
            Protocol::E2b { e2b, .. } => {
                e2b::serve(service.clone(), operator, e2b, on_listening, interrupt).await
            }
            Protocol::Http { http, .. } => http::serve(service.clone(), http, on_listening, interrupt).await,
        };
        service.finish().await;
        served
    });

    // A read of stdin cannot be interrupted.
    runtime.shutdown_background();
    served?;
    cleanup::run(&host, &options.cleanup, &service.progress())
}

fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
