//! Keeps a pull for an untrusted caller away from the host's stored logins and private networks.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::Url;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use crate::Error;
use crate::error::Result;

/// What a pull may use.
pub trait Guard: Send + Sync {
    /// Whether the login that is stored for `registry` may be used.
    fn allows_login(&self, registry: &str) -> bool;

    /// Whether a proxy may be asked for `host`, whose address cannot be found here.
    fn allows_unchecked(&self, host: &str, port: u16) -> bool;

    /// Why `host` may not be reached there, if it may not. There is no `address` if only a proxy can find one.
    fn denial_reason(&self, host: &str, address: Option<IpAddr>, port: u16) -> Option<String>;
}

/// The HTTP client's resolver. It answers only with addresses that were checked, which prevents DNS rebinding
/// between the check and the connection.
pub struct GuardedResolver {
    guard: Arc<dyn Guard>,
    pinned: Mutex<HashMap<String, Vec<SocketAddr>>>,
}

impl GuardedResolver {
    pub fn new(guard: Arc<dyn Guard>) -> Self {
        Self { guard, pinned: Mutex::default() }
    }

    /// Checks `url` against the guard. Every request is checked: to the registry, to its token service, and
    /// to wherever they redirect.
    pub fn check(&self, url: &Url, route: Route) -> Result<()> {
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let port = url.port_or_known_default().unwrap_or_default();
        let denial_reason = |address: &SocketAddr| self.guard.denial_reason(host, Some(address.ip()), port);

        let mut pinned = self.pinned.lock();
        let addresses = pinned.entry(host.into()).or_default();
        if addresses.is_empty() {
            let found: Vec<_> = (host, 0).to_socket_addrs().into_iter().flatten().collect();
            // A proxy could choose any of them, so then all must pass.
            addresses.extend(
                found.iter().filter(|address| route != Route::Direct || denial_reason(address).is_none()),
            );
            if addresses.is_empty() {
                return fail_if_denied(
                    url,
                    found.first().map_or_else(|| self.unresolved(host, port, route), denial_reason),
                );
            }
        }
        fail_if_denied(url, addresses.iter().find_map(denial_reason))
    }

    /// The reason to refuse a name that has no address here.
    fn unresolved(&self, host: &str, port: u16, route: Route) -> Option<String> {
        let is_unchecked = route == Route::Proxy && !self.guard.allows_unchecked(host, port);
        let reason = "only the proxy can resolve it, so its address cannot be checked";
        self.guard.denial_reason(host, None, port).or_else(|| is_unchecked.then(|| reason.into()))
    }
}

/// How a request leaves this host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Direct,
    Proxy,
    /// Through a proxy that, the operator says, keeps its clients off private networks.
    TrustedProxy,
}

fn fail_if_denied(url: &Url, denial_reason: Option<String>) -> Result<()> {
    let place =
        format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    denial_reason
        .map_or(Ok(()), |reason| Err(Error::Barred(format!("a pull may not reach {place}: {reason}"))))
}

impl Resolve for GuardedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let found = match self.pinned.lock().get(name.as_str()) {
            Some(addresses) if addresses.is_empty() => Err("its name was not found".into()),
            Some(addresses) => Ok(addresses.clone().into_iter()),
            // No request has this host, so it is the operator's proxy.
            None => (name.as_str(), 0).to_socket_addrs().map_err(Into::into),
        };
        Box::pin(std::future::ready(found.map(|addresses| Box::new(addresses) as Addrs)))
    }
}
