//! The HTTP client for every download, with the host's authorities and proxies, and the causes of its errors.

use std::error::Error as _;
use std::time::Duration;

use outbound::{Proxies, Proxy, ProxyError, ProxyFault};
use reqwest::StatusCode;
use reqwest::blocking::{Client, ClientBuilder};
use rustls::pki_types::CertificateDer;

use crate::Error;
use crate::error::Result;

/// This covers the lookup, any proxy's tunnel and the TLS handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// A client that trusts the system's authorities, and goes through the host's proxies.
pub fn http_client() -> Result<ClientBuilder> {
    client_with(Proxies::from_env()?, Vec::new())
}

pub(crate) fn client_with(proxies: Proxies, trusted: Vec<CertificateDer<'static>>) -> Result<ClientBuilder> {
    let tls = outbound::tls::client_config(trusted)
        .map_err(|error| Error::Untrusted(format!("cannot set up TLS: {error}")))?;
    let proxy = reqwest::Proxy::custom(move |url| Some(proxies.find_for(url)?.url().clone()));
    Ok(Client::builder().tls_backend_preconfigured(tls).proxy(proxy).connect_timeout(CONNECT_TIMEOUT))
}

/// The proxy's fault, if a request of [`http_client`] failed because of one.
pub fn proxy_failure(error: &reqwest::Error) -> Option<ProxyError> {
    diagnose_proxy(Proxies::from_env().ok()?.find_for(error.url()?)?, error)
}

/// reqwest does not say what a proxy answered, so the proxy is asked once more.
pub(crate) fn diagnose_proxy(proxy: &Proxy, error: &reqwest::Error) -> Option<ProxyError> {
    let (host, port) = (error.url()?.host_str()?, error.url()?.port_or_known_default()?);
    let fault = match tls_failure(error) {
        _ if error.status() == Some(StatusCode::PROXY_AUTHENTICATION_REQUIRED) => {
            proxy.login_fault(std::iter::empty())
        }
        _ if !error.is_connect() => return None,
        Some(rustls::Error::InvalidMessage(_)) if proxy.url().scheme() == "https" => {
            ProxyFault::WrongProtocol("TLS")
        }
        Some(_) => return None,
        None if error.is_timeout() => ProxyFault::Silent(format!("{host}:{port}")),
        None if proxy.url().scheme() == "https" => {
            ProxyFault::Unreachable(std::io::Error::other(cause(error)))
        }
        None => return proxy.diagnose(host, port),
    };
    Some(proxy.error(fault))
}

/// The errors behind `error`, innermost last. An `io::Error` hides the one that it wraps.
fn chain(error: &reqwest::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(error.source(), |&cause| {
        let wrapped = cause.downcast_ref::<std::io::Error>().and_then(|io| io.get_ref());
        wrapped.map(|inner| inner as _).or_else(|| cause.source())
    })
}

pub(crate) fn tls_failure(error: &reqwest::Error) -> Option<&rustls::Error> {
    chain(error).find_map(|cause| cause.downcast_ref())
}

/// The root cause of an HTTP failure, without the URL.
pub fn cause(error: &reqwest::Error) -> String {
    chain(error).last().map_or_else(
        || error.status().map_or("the request failed".into(), |status| status.to_string()),
        ToString::to_string,
    )
}
