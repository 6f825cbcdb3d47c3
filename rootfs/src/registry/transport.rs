//! HTTP to a registry: whom to trust, and where plain text is allowed.

use std::error::Error as _;
use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reqwest::blocking::{Client, Request, Response};
use reqwest::{Certificate, Url, redirect};

use super::RegistryOptions;
use super::credentials::docker_dir;
use super::guard::Checkpoint;
use super::session::Failure;
use crate::Error;
use crate::error::{At, Result};

pub struct Transport {
    client: Client,
    checkpoint: Option<Arc<Checkpoint>>,
    insecure: Vec<String>,
    /// Only a registry on this host may send us to another port of it in plain text.
    starts_on_loopback: bool,
    /// A registry that never answered is probably misnamed. One that did is worth waiting for.
    has_answered: AtomicBool,
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl Transport {
    /// For requests that start at `base`, which is the address of `registry`.
    pub fn new(registry: &str, base: &Url, options: &RegistryOptions) -> Result<Self> {
        let mut builder = crate::http_client()
            .user_agent(concat!("microagent/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(Duration::from_secs(30))
            .timeout(Duration::from_secs(60))
            .redirect(redirect::Policy::none());
        if is_loopback(base) {
            builder = builder.no_proxy();
        }
        let checkpoint = options.guard.clone().map(Checkpoint::new).map(Arc::new);
        if let Some(checkpoint) = &checkpoint {
            builder = builder.dns_resolver(checkpoint.clone());
        }
        for path in options.authorities.iter().cloned().chain(dockers_authorities(registry)) {
            let text = crate::read_text(&path).at(&path)?;
            let found = Certificate::from_pem_bundle(text.as_bytes()).ok().filter(|found| !found.is_empty());
            let none = || Error::Untrusted(format!("{} holds no certificate in PEM form", path.display()));
            builder = builder.tls_certs_merge(found.ok_or_else(none)?);
        }
        let client = builder
            .build()
            .map_err(|error| Error::Untrusted(format!("cannot set up TLS: {}", cause(&error))))?;
        Ok(Self {
            client,
            checkpoint,
            insecure: options.insecure.clone(),
            starts_on_loopback: is_loopback(base),
            has_answered: false.into(),
        })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn allows_plain_text(&self, url: &Url) -> bool {
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        let named = |entry: &String| {
            let entry = entry.trim().trim_start_matches("http://").trim_end_matches('/');
            entry.eq_ignore_ascii_case(host) || entry.eq_ignore_ascii_case(&format!("{host}:{port}"))
        };
        self.starts_on_loopback && is_loopback(url) || self.insecure.iter().any(named)
    }

    /// Errors name only the host, since the rest of an address may hold a token.
    pub fn execute(&self, request: Request) -> Result<Response, Failure> {
        let url = request.url();
        let host = format!(
            "{}{}",
            url.host_str().unwrap_or_default(),
            url.port().map_or(String::new(), |port| format!(":{port}"))
        );
        self.checkpoint.iter().try_for_each(|checkpoint| checkpoint.admit(url))?;
        if url.scheme() != "https" && !(url.scheme() == "http" && self.allows_plain_text(url)) {
            return Err(Error::Untrusted(format!("the registry sent us to {host} without TLS")).into());
        }
        self.client.execute(request).inspect(|_| self.has_answered.store(true, Ordering::Relaxed)).map_err(
            |error| {
                let message = format!("cannot reach {host}: {}", cause(&error));
                match tls_failure(&error) {
                    Some(rustls::Error::InvalidCertificate(_)) => Error::Untrusted(format!(
                        "the certificate of {host} is not trusted: {}",
                        cause(&error)
                    ))
                    .into(),
                    Some(_) => Failure::NoTls(Error::Untrusted(format!(
                        "{host} does not speak TLS: {}",
                        cause(&error)
                    ))),
                    None if error.is_connect() && !self.has_answered.load(Ordering::Relaxed) => {
                        Failure::NoTls(Error::Registry(message))
                    }
                    None => Failure::Passing(Error::Registry(message), None),
                }
            },
        )
    }
}

/// Docker keeps a registry's private authorities in a folder named after it.
fn dockers_authorities(registry: &str) -> impl Iterator<Item = PathBuf> {
    let folders = docker_dir()
        .into_iter()
        .chain(["/etc/docker".into()])
        .map(move |dir| dir.join("certs.d").join(registry));
    let files =
        folders.filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten().map(|entry| entry.path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "crt"))
}

/// The errors behind `error`, innermost last. An `io::Error` hides the one that it wraps.
fn chain(error: &reqwest::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(error.source(), |&cause| {
        let wrapped = cause.downcast_ref::<std::io::Error>().and_then(|io| io.get_ref());
        wrapped.map(|inner| inner as _).or_else(|| cause.source())
    })
}

fn tls_failure(error: &reqwest::Error) -> Option<&rustls::Error> {
    chain(error).find_map(|cause| cause.downcast_ref())
}

/// The root of an HTTP failure, without the address.
pub fn cause(error: &reqwest::Error) -> String {
    chain(error).last().map_or_else(
        || error.status().map_or("the request failed".into(), |status| status.to_string()),
        ToString::to_string,
    )
}
