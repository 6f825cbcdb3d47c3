//! A server for E2B's SDKs. A sandbox is a workspace, and all that E2B runs inside one is served here, on the host.
//!
//! ```text
//! routes         checks who is calling, and finds the handler
//! control/       the API for sandboxes, snapshots and templates
//! envd/          commands and files, in place of E2B's daemon in the guest
//! interpreter/   the cells of the code interpreter
//! ports          passes other requests to a port of the guest
//! sandboxes, sandbox, record, templates/   the state behind them
//! ```

mod account;
mod call;
mod control;
mod envd;
mod error;
mod interpreter;
mod network;
mod ports;
mod record;
mod routes;
mod sandbox;
mod sandboxes;
mod templates;

use std::fs::{self, File};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use microagent::{Bounds, Error, ErrorKind, Host, Result};

use self::sandboxes::Sandboxes;
use self::templates::{Builder, NamedImage, Templates};
use crate::http::{self, Listener};
use crate::service::Service;
use crate::{Listening, invalid};

/// The SDKs choose their features by the version of E2B's daemon. This one has all that they ask for.
const ENVD_VERSION: &str = "0.6.4";

const KEY_PREFIX: &str = "e2b_";

/// The SDKs keep an idle connection for 300 s, and a request fails if it is closed just as they use it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(330);

#[derive(clap::Args)]
#[group(id = "e2b")]
pub struct Options {
    /// The TCP port; 0 picks a free one
    #[arg(long, default_value = "7412")]
    port: u16,

    /// Offer an image as a template
    #[arg(long, value_name = "NAME=IMAGE")]
    template: Vec<NamedImage>,

    #[command(flatten)]
    pub listen: http::ListenOptions,
}

struct Server {
    service: Arc<Service>,
    key: String,
    url: String,
    /// What follows `PORT-SANDBOX.` in the name of a guest's port.
    domain: String,
    sandboxes: Sandboxes,
    templates: Templates,
    builder: Builder,
}

/// `operator` is the host with no limits, and `bounds` are the callers' limits, if they have any.
pub async fn serve(
    service: Arc<Service>,
    (operator, bounds): (Host, Option<Bounds>),
    options: &Options,
    on_listening: impl FnOnce(&Listening) -> Result<()>,
    interrupt: impl Future<Output = ()>,
) -> Result<()> {
    let folder = operator.state_dir().join("e2b");
    let _lock = lock(&folder)?;
    let listener = Listener::on_port(&options.listen.host, options.port).await?;
    let key_file = options.listen.token_file.clone().unwrap_or(folder.join("key"));
    let key = http::read_or_make_token(&key_file, KEY_PREFIX, &*service.log)?;
    if !key
        .strip_prefix(KEY_PREFIX)
        .is_some_and(|rest| rest.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')))
    {
        let message =
            format!("the key in {} is not {KEY_PREFIX} and lower-case hex digits", key_file.display());
        return Err(invalid(message, "E2B's SDKs take no other. Delete the file to have one made."));
    }

    let url = listener.url();
    let server = Arc::new(Server {
        domain: format!("localhost:{}", url.rsplit(':').next().unwrap_or_default()),
        templates: Templates::load(&operator, folder.join("templates"), &options.template, &*service.log)?,
        sandboxes: Sandboxes::load(&service.host, service.log.clone())?,
        builder: Builder::new(operator, bounds)?,
        service: service.clone(),
        key: key.clone(),
        url: url.clone(),
    });
    let expiring = server.clone();
    let expiry = std::thread::Builder::new().spawn(move || expiring.sandboxes.enforce_timeouts());
    let expiry = expiry.map_err(|error| Error::io("cannot start the server", &error))?;

    let announced = on_listening(&Listening::E2b { api_url: url.clone(), sandbox_url: url, api_key: key });
    if announced.is_ok() {
        let routed = server.clone();
        let router = Router::new().fallback(move |request| routes::answer(routed, request));
        // A stream of output can last for hours, so no call is waited for.
        let timeouts = http::Timeouts { idle: IDLE_TIMEOUT, grace: Duration::ZERO };
        http::serve_connections(&service, listener, &router, &options.listen, timeouts, interrupt).await;
    }
    server.builder.cancel(None);
    service.finish().await;
    server.sandboxes.close();
    let _ = expiry.join();
    server.builder.clear();
    announced
}

/// Two servers would each enforce a timeout that the other had moved.
fn lock(folder: &std::path::Path) -> Result<File> {
    let open = || fs::create_dir_all(folder).and_then(|()| File::open(folder));
    let file = open().map_err(|error| Error::io(format_args!("cannot open {}", folder.display()), &error))?;
    file.try_lock().map_err(|_| {
        let remedy = "Use that one, or give this one a --state-dir of its own.";
        Error::new(ErrorKind::Conflict, "another `serve e2b` is using this state directory", remedy)
    })?;
    Ok(file)
}

fn random_bytes<const LEN: usize>() -> [u8; LEN] {
    let mut bytes = [0; LEN];
    getrandom::fill(&mut bytes).expect("the system has a source of random bytes");
    bytes
}

/// An ID that cannot be guessed, and that can be part of a host name.
fn new_id() -> String {
    format!("e2b{}", hex::encode(random_bytes::<10>()))
}

fn new_token() -> String {
    hex::encode(random_bytes::<32>())
}

fn is_same_secret(given: &str, expected: &str) -> bool {
    subtle::ConstantTimeEq::ct_eq(given.as_bytes(), expected.as_bytes()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sandbox_and_a_snapshot_of_format_1_open_whole() {
        #[derive(serde::Deserialize)]
        struct Stored {
            sandbox: record::Record,
            template: templates::Template,
        }

        let Stored { sandbox, template } =
            serde_json::from_str(include_str!("../../../tests/formats/1-e2b.json")).unwrap();
        assert_eq!(sandbox.deadline(), sandbox.paused_at.map(|time| time + Duration::from_secs(60)));
        assert!(sandbox.settings.metadata["a"] == "b" && !sandbox.settings.network.is_public());

        let source = &template.build(Some("v1")).unwrap().source;
        assert!(template.is_called("saved") && source.snapshot.is_some() && source.startup.user == "user");
        let rules = microagent::Egress::default().lock_allowlist(true).allow("example.test");
        assert_eq!(source.network.egress().unwrap(), rules);
    }
}
