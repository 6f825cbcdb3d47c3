//! HTTP to a registry: whom to trust, and where plain text is allowed.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use outbound::Proxies;
use reqwest::blocking::{Client, Request, Response};
use reqwest::header::PROXY_AUTHENTICATE;
use reqwest::{StatusCode, Url, redirect};
use rustls::pki_types::CertificateDer;

use super::RegistryOptions;
use super::credentials::docker_dir;
use super::guard::{GuardedResolver, Route};
use super::session::Failure;
use crate::Error;
use crate::error::{At, Result};
use crate::http::{cause, client_with, diagnose_proxy, tls_failure};

/// How long a registry may send nothing. A cache may fetch what it lacks before it answers.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Transport {
    client: Client,
    proxies: Proxies,
    resolver: Option<Arc<GuardedResolver>>,
    /// The files that are trusted for every registry.
    authorities: Vec<PathBuf>,
    insecure: Vec<String>,
    /// Only a registry on this host may send us to another port of it in plain text.
    starts_on_loopback: bool,
    /// Until a server has answered, a failure to connect probably means a wrong name or a firewall, and is final.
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
        let proxies = Proxies::from_env()?;
        let resolver = options.guard.clone().map(GuardedResolver::new).map(Arc::new);
        Ok(Self {
            client: client_for(registry, &options.authorities, &proxies, resolver.as_ref())?,
            proxies,
            resolver,
            authorities: options.authorities.clone(),
            insecure: options.insecure.clone(),
            starts_on_loopback: is_loopback(base),
            has_answered: AtomicBool::new(false),
        })
    }

    /// A copy of this transport that trusts the `certs.d` folder of `registry` instead of the first
    /// registry's.
    pub fn redirected_to(&self, registry: &str) -> Result<Self> {
        Ok(Self {
            client: client_for(registry, &self.authorities, &self.proxies, self.resolver.as_ref())?,
            proxies: self.proxies.clone(),
            resolver: self.resolver.clone(),
            authorities: self.authorities.clone(),
            insecure: self.insecure.clone(),
            starts_on_loopback: self.starts_on_loopback,
            has_answered: AtomicBool::new(true),
        })
    }

    /// Allows plain HTTP to the host and port of `url`.
    pub fn allow_plain_text(&mut self, url: &Url) {
        let port = url.port_or_known_default().unwrap_or_default();
        self.insecure.push(format!("{}:{port}", url.host_str().unwrap_or_default()));
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn allows_plain_text(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let named = |entry: &String| {
            let entry = entry.trim().trim_start_matches("http://").trim_end_matches('/');
            entry.eq_ignore_ascii_case(host) || entry.eq_ignore_ascii_case(&format!("{host}:{port}"))
        };
        self.starts_on_loopback && is_loopback(url) || self.insecure.iter().any(named)
    }

    /// Errors name only the host, since the rest of an address may hold a token.
    pub fn execute(&self, request: Request) -> Result<Response, Failure> {
        let url = request.url().clone();
        let proxy = self.proxies.find_for(&url);
        let route = match proxy {
            None => Route::Direct,
            Some(_) if self.proxies.are_trusted() => Route::TrustedProxy,
            Some(_) => Route::Proxy,
        };
        if let Some(resolver) = &self.resolver {
            resolver.check(&url, route)?;
        }
        if url.scheme() != "https" && !(url.scheme() == "http" && self.allows_plain_text(&url)) {
            return Err(
                Error::Untrusted(format!("the registry sent us to {} without TLS", host_of(&url))).into()
            );
        }

        let response = self.client.execute(request).map_err(|error| self.failure(&url, error))?;
        self.has_answered.store(true, Ordering::Relaxed);

        match proxy {
            Some(proxy) if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                let challenges = response.headers().get_all(PROXY_AUTHENTICATE).iter();
                Err(Error::Proxy(proxy.error(proxy.login_fault(challenges.map(AsRef::as_ref)))).into())
            }
            _ => Ok(response),
        }
    }

    /// The server of `url` and any proxy on the way, for a message.
    pub fn describe_route(&self, url: &Url) -> String {
        let proxy =
            self.proxies.find_for(url).map(|proxy| format!(" through the proxy in {}", proxy.variable()));
        host_of(url) + &proxy.unwrap_or_default()
    }

    /// The error for a 401 or a 403 that no registry or token service wrote.
    pub fn intercepted(&self, response: &Response) -> Error {
        let (host, status) = (host_of(response.url()), response.status());
        match self.proxies.find_for(response.url()) {
            Some(proxy) => Error::Blocked(
                format!(
                    "the proxy in {}, or a firewall behind it, answered {status} for {host}",
                    proxy.variable()
                ),
                format!("Ask the proxy's administrator to allow {host}, or add it to NO_PROXY."),
            ),
            None => Error::Blocked(
                format!("a firewall or a web server at {host} answered {status}, and asked for no login"),
                format!("Check the registry's name, and that this network may reach {host}."),
            ),
        }
    }

    fn failure(&self, url: &Url, error: reqwest::Error) -> Failure {
        let host = host_of(url);
        let is_slow = error.is_timeout() && !error.is_connect();
        let is_worth_retrying = is_slow || self.has_answered.load(Ordering::Relaxed);
        let error = error.with_url(url.clone());
        if let Some(fault) = self.proxies.find_for(url).and_then(|proxy| diagnose_proxy(proxy, &error)) {
            return match is_worth_retrying && fault.may_pass() {
                true => Failure::Transient(fault.into(), None),
                false => Failure::NoTls(fault.into()),
            };
        }

        let unreachable = Error::Registry(format!("cannot reach {host}: {}", cause(&error)));
        match tls_failure(&error) {
            Some(rustls::Error::InvalidCertificate(fault)) => untrusted(&host, fault).into(),
            Some(_) => {
                Failure::NoTls(Error::Untrusted(format!("{host} does not speak TLS: {}", cause(&error))))
            }
            None if !is_worth_retrying && error.is_connect() => Failure::NoTls(unreachable),
            None => Failure::Transient(unreachable, None),
        }
    }
}

fn client_for(
    registry: &str,
    authorities: &[PathBuf],
    proxies: &Proxies,
    resolver: Option<&Arc<GuardedResolver>>,
) -> Result<Client> {
    let files = authorities.iter().cloned().chain(stored_authorities(registry));
    let trusted = files.map(|path| certificates(&path)).collect::<Result<Vec<_>>>()?.concat();
    let mut builder = client_with(proxies.clone(), trusted)?
        .user_agent(concat!("microagent/", env!("CARGO_PKG_VERSION")))
        .timeout(IDLE_TIMEOUT)
        .redirect(redirect::Policy::none());
    if let Some(resolver) = resolver {
        builder = builder.dns_resolver(resolver.clone());
    }
    builder.build().map_err(|error| Error::Untrusted(format!("cannot set up TLS: {}", cause(&error))))
}

/// `HOST[:PORT]`, without any login.
pub fn host_of(url: &Url) -> String {
    let port = url.port().map_or(String::new(), |port| format!(":{port}"));
    format!("{}{port}", url.host_str().unwrap_or_default())
}

fn untrusted(host: &str, fault: &rustls::CertificateError) -> Error {
    let message = |why: &dyn std::fmt::Display| format!("the certificate of {host} is not trusted: {why}");
    if outbound::tls::is_unknown_authority(fault) {
        return Error::Untrusted(message(&"it is self-signed, or its authority is unknown"));
    }
    let remedy = "Check this host's clock. The server needs a current certificate, with that name as a subjectAltName.";
    Error::Blocked(message(fault), remedy.into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    outbound::tls::read_pem(&crate::read_text(path).at(path)?).map_err(|fault| {
        let remedy = "Give a file with whole certificates, from their -----BEGIN CERTIFICATE----- lines on.";
        Error::Blocked(format!("{} {fault}", path.display()), remedy.into())
    })
}

/// Docker and Podman keep a registry's private authorities in a folder named after it.
fn stored_authorities(registry: &str) -> impl Iterator<Item = PathBuf> {
    let podman_dir = std::env::home_dir().map(|home| home.join(".config/containers"));
    let bases =
        docker_dir().into_iter().chain(podman_dir).chain(["/etc/docker", "/etc/containers"].map(Into::into));
    let folders = bases.map(move |base| base.join("certs.d").join(registry));
    let files =
        folders.filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten().map(|entry| entry.path());
    files.filter(|path| path.extension().is_some_and(|extension| extension == "crt"))
}
