//! Connects to the server, directly or through the host's proxy.
//!
//! A proxy that is given a name resolves it again, and may get another answer than we did. So it is given a name
//! only when all of that name's addresses pass the rules, and only for HTTPS or when it makes no tunnel
//! to the address.

use std::io;
use std::net::IpAddr;

use outbound::{Proxy, ProxyError, ProxyFault};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{CONNECT_TIMEOUT, Flow};
use crate::relay::proxy::{self, Forwarder};
use crate::relay::streams::RemoteStream;
use crate::relay::{dns, host_address};
use crate::rules::{Claim, Destination, Name, Reserved, Verdict};

const HTTPS_PORT: u16 = 443;

impl Flow<'_> {
    /// Whether the request to the proxy may depend on the guest's first bytes.
    pub(super) fn proxy_needs_first_bytes(&self) -> bool {
        let has_proxy = |name| proxy::choose(&self.dispatcher.proxies, &self.to, name, false).is_some();
        match (self.to.address, self.to.port) {
            (None, _) => true,
            (_, 80) if self.to.names.is_empty() => has_proxy(None),
            (_, 80 | HTTPS_PORT) => self.to.names.iter().map(Some).any(has_proxy),
            _ => false,
        }
    }

    /// Connects and stores the stream in `connected`, unless it already holds one.
    pub(super) async fn dial<'s>(
        &self,
        connected: &'s mut Option<RemoteStream>,
    ) -> io::Result<&'s mut RemoteStream> {
        if let Some(remote) = connected {
            return Ok(remote);
        }
        let remote =
            match (proxy::choose(&self.dispatcher.proxies, &self.to, self.name(), false), self.to.address) {
                (Some(proxy), _) => {
                    Box::pin(self.tunnel(proxy)).await.map_err(|error| self.record_proxy_error(&error))?
                }
                (_, Some(address)) => {
                    timeout(CONNECT_TIMEOUT, TcpStream::connect((address, self.to.port))).await??
                }
                _ => {
                    let rule = "only a proxy can resolve it, and none is set for this port";
                    return Err(
                        self.refuse(rule.into(), "Set HTTP_PROXY and HTTPS_PROXY, and check NO_PROXY.")
                    );
                }
            };
        Ok(connected.insert(RemoteStream::new(remote)?))
    }

    /// Connects through the proxy for plain HTTP, if there is one. Returns a forwarder if the connection is to the
    /// proxy itself, since only it can resolve the name, or since it made no tunnel.
    pub(super) async fn dial_for_http(
        &self,
        connected: &mut Option<RemoteStream>,
    ) -> io::Result<Option<Forwarder>> {
        let Some(proxy) = proxy::choose(&self.dispatcher.proxies, &self.to, self.name(), true) else {
            return Ok(None);
        };
        let (remote, forwarder) =
            Box::pin(self.connect_for_http(proxy)).await.map_err(|error| self.record_proxy_error(&error))?;
        *connected = Some(RemoteStream::new(remote)?);
        Ok(forwarder)
    }

    async fn connect_for_http(&self, proxy: &Proxy) -> Result<(TcpStream, Option<Forwarder>), ProxyError> {
        if !proxy.speaks_http() {
            return Ok((self.tunnel(proxy).await?, None));
        }
        let name = match self.to.address {
            None => self.name(),
            Some(address) => match proxy.tunnel(&address.to_string(), self.to.port).await {
                Ok(tunnel) => return Ok((tunnel, None)),
                Err(error) if may_depend_on_request(&error) => self.checked_name().await,
                Err(error) => return Err(error),
            },
        };
        let forwarder = Forwarder { credentials: proxy.basic_credentials(), name: name.cloned() };
        Ok((proxy.connect().await?, Some(forwarder)))
    }

    async fn tunnel(&self, proxy: &Proxy) -> Result<TcpStream, ProxyError> {
        let port = self.to.port;
        let Some(address) = self.to.address else {
            return proxy.tunnel(self.name().map_or("", Name::as_str), port).await;
        };
        let is_https = port == HTTPS_PORT && self.claimed_name().is_some();

        if is_https
            && proxy.expects_names()
            && let Some(name) = self.checked_name().await
        {
            // The proxy may not know the name, or may allow only addresses.
            return match proxy.tunnel(name.as_str(), port).await {
                Err(by_name) if may_depend_on_request(&by_name) => {
                    proxy.tunnel(&address.to_string(), port).await.map_err(|_| by_name)
                }
                outcome => outcome,
            };
        }

        let by_address = proxy.tunnel(&address.to_string(), port).await;
        if by_address.as_ref().is_err_and(|error| matches!(error.fault, ProxyFault::Forbidden(..)))
            && let Some(name) = self.checked_name().await
        {
            return proxy.tunnel(name.as_str(), port).await;
        }
        by_address
    }

    /// The TLS server name or HTTP Host, if our resolver gave this address for that name.
    fn claimed_name(&self) -> Option<&Name> {
        let Claim::Name(claimed) = &self.state.lock().claim else { return None };
        self.to.names.iter().find(|name| *name == claimed)
    }

    /// The claimed name, or else the name that most recently resolved to this address.
    fn name(&self) -> Option<&Name> {
        self.claimed_name().or(self.to.names.first())
    }

    /// The connection's name, if the rules allow every address that the name resolves to now.
    async fn checked_name(&self) -> Option<&Name> {
        // A local name means another machine to the proxy than it does here.
        let name = self
            .name()
            .filter(|name| !name.is_local() || self.dispatcher.rules.borrow().name_exactly(name))?;
        self.dispatcher.rules.borrow().judge_lookup(name).ok()?;
        let addresses = dns::real_addresses(self.dispatcher, name, dns::TIMEOUT_BEHIND_PROXY).await.ok()?;

        let claim = match self.state.lock().claim.clone() {
            Claim::Pending => Claim::Nameless,
            claim => claim,
        };
        let is_allowed = |address: &IpAddr| {
            let reserved = Reserved::of(*address, host_address::is_own);
            let to = Destination { address: Some(*address), reserved, names: vec![name.clone()], ..self.to };
            matches!(self.dispatcher.rules.borrow().judge(&to, &claim), Verdict::Allow { .. })
        };
        (!addresses.is_empty() && addresses.iter().all(is_allowed)).then_some(name)
    }

    /// Records a proxy's failure as a denial, since the guest cannot see the proxy.
    fn record_proxy_error(&self, error: &ProxyError) -> io::Error {
        self.refuse(error.to_string(), &format!("{} Variables are read at each start.", error.remedy()))
    }
}

/// Whether the proxy might grant another request. Some refuse by closing the connection, or by not answering.
fn may_depend_on_request(error: &ProxyError) -> bool {
    use ProxyFault::{Failed, Forbidden, Silent, WrongProtocol};
    matches!(error.fault, Forbidden(..) | Failed(..) | Silent(_) | WrongProtocol(_))
}
