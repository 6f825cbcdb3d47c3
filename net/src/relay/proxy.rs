//! Which of the host's proxies a guest's connection takes, and how plain HTTP is addressed to one.

use std::io;
use std::net::IpAddr;

use hyper::Request;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use outbound::{Proxies, Proxy, Scheme};

use crate::rules::{Claim, Destination, Name};
use crate::secrets::Masks;

/// Whether a connection to `name` would go through a proxy, which may know a name that the host does not.
pub fn could_resolve(proxies: &Proxies, name: &Name) -> bool {
    let web = [(Scheme::Http, 80), (Scheme::Https, 443)];
    web.into_iter().any(|(scheme, port)| proxies.find(scheme, name.as_str(), port).is_some())
}

/// The proxy for `to`, unless `NO_PROXY` has `name` or its address, or it is on this host.
pub fn choose<'a>(
    proxies: &'a Proxies,
    to: &Destination,
    name: Option<&Name>,
    is_plain_http: bool,
) -> Option<&'a Proxy> {
    let by_scheme = |scheme| {
        let hosts = to.address.iter().map(IpAddr::to_string).chain(name.map(Name::to_string));
        hosts.map(|host| proxies.find(scheme, &host, to.port)).reduce(Option::and)?
    };
    let proxy = match to.port {
        port if is_plain_http || port == 80 => by_scheme(Scheme::Http),
        443 => by_scheme(Scheme::Https),
        _ => by_scheme(Scheme::Https).or_else(|| by_scheme(Scheme::Http)),
    };
    proxy.filter(|_| to.reserved.is_none() || !to.address.is_some_and(super::host_address::is_own))
}

/// Rewrites each request for an HTTP proxy, when there is no CONNECT tunnel through it.
pub struct Forwarder {
    pub credentials: Option<String>,
    /// The only name that the proxy may be asked for. A request that names no host goes to the checked
    /// address.
    pub name: Option<Name>,
}

impl Forwarder {
    /// A proxy's error pages may quote the request, with the credentials that were added to it.
    pub fn masks(&self) -> Masks {
        // Squid quotes them in a URL too, where the padding is escaped.
        Masks::of(self.credentials.iter().map(|text| text.trim_end_matches('=').as_bytes()))
    }

    /// Whether the request would reach the site that it names. Sent to an address, it would lose its Host.
    pub fn can_forward(&self, claim: &Claim) -> bool {
        !matches!(claim, Claim::Name(claimed) if Some(claimed) != self.name.as_ref())
    }

    /// Turns a request for `to` into one that asks the proxy for it.
    pub fn forward<B>(&self, request: &mut Request<B>, to: &Destination, claim: &Claim) -> io::Result<()> {
        let host = match (&self.name, to.address) {
            (Some(name), address) if address.is_none() || *claim == Claim::Name(name.clone()) => {
                name.to_string()
            }
            (_, Some(IpAddr::V6(address))) => format!("[{address}]"),
            (_, address) => address.ok_or(io::ErrorKind::HostUnreachable)?.to_string(),
        };
        let authority = if to.port == 80 { host } else { format!("{host}:{}", to.port) };
        let path =
            request.uri().path_and_query().map(|path| path.as_str()).filter(|path| path.starts_with('/'));
        *request.uri_mut() =
            format!("http://{authority}{}", path.unwrap_or("/")).parse().map_err(io::Error::other)?;

        // Some proxies route by the Host header.
        let headers = request.headers_mut();
        headers.insert(HOST, authority.parse().map_err(io::Error::other)?);
        headers.remove(PROXY_AUTHORIZATION);
        if let Some(credentials) = &self.credentials {
            headers.insert(
                PROXY_AUTHORIZATION,
                format!("Basic {credentials}").parse().map_err(io::Error::other)?,
            );
        }
        Ok(())
    }
}
