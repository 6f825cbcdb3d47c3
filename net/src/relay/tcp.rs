//! One TCP connection from the guest: judged, made, and then watched for as long as it lasts.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

use super::http::{self, Upgrade};
use super::hub::{Hub, Ticket};
use super::opening::{Greeting, Opening, Protocol, UNKNOWN};
use super::proxy::Proxy;
use super::pump::{self, Stream};
use crate::link::ToGateway;
use crate::rules::{Claim, Denial, Destination, Name, Verdict};
use crate::secrets::{Interceptor, Masks};

const CONNECT_WITHIN: Duration = Duration::from_secs(30);

/// How long a guest has to name its server on a web port, on another, and where it need name none.
const WEB_PATIENCE: Duration = Duration::from_secs(30);
const OTHER_PATIENCE: Duration = Duration::from_secs(3);
const SILENCE: Duration = Duration::from_millis(250);

/// Probes keep an idle connection in the tables of the routers on its way.
const PROBE_AFTER: Duration = Duration::from_secs(60);

struct Flow<'a> {
    ticket: &'a Ticket,
    hub: &'a Hub,
    to: Destination,
    seen: Mutex<Seen>,
}

struct Seen {
    claim: Claim,
    /// Whether it is HTTP that passes unread, so that its next request could name any server.
    is_unread_http: bool,
    is_recorded: bool,
}

/// Whatever is still here after a failure is reset.
#[derive(Default)]
struct Sockets {
    guest: Option<UnixStream>,
    far: Option<TcpStream>,
}

pub async fn carry(ticket: Ticket, peer: SocketAddrV4) {
    let seen = Mutex::new(Seen { claim: Claim::Pending, is_unread_http: false, is_recorded: false });
    let (flow, mut sockets) = (
        Flow { ticket: &ticket, hub: &ticket.hub, to: ticket.hub.destination(peer), seen },
        Sockets::default(),
    );
    let outcome = tokio::select! {
        biased;
        error = flow.until_forbidden() => Err(error),
        outcome = ticket.attend(flow.run(&mut sockets)) => outcome,
    };
    if outcome.is_err() {
        ticket.break_off(sockets.guest, sockets.far).await;
    }
}

impl Flow<'_> {
    async fn run(&self, sockets: &mut Sockets) -> io::Result<()> {
        let mut verdict = self.judge(Claim::Pending)?;
        if self.to.address.is_none() && matches!(verdict, Verdict::Allow { .. }) {
            // What the proxy is asked for depends on what the guest speaks.
            verdict = Verdict::Wait { if_silent: self.to.port != 80 };
        }
        // The server hears nothing until the verdict is in. Where it already is, a server that refuses
        // the connection is seen to.
        let patience = match verdict {
            Verdict::Wait { if_silent: true } => Some(SILENCE),
            Verdict::Wait { .. } => {
                Some(if [80, 443].contains(&self.to.port) { WEB_PATIENCE } else { OTHER_PATIENCE })
            }
            _ => self.dial(&mut sockets.far).await.map(|_| None)?,
        };
        let guest = sockets.guest.insert(self.ticket.open(ToGateway::Connected(self.ticket.id)).await?);

        let denies_names = self.hub.rules.borrow().denies_names();
        let (mut opening, thorough) =
            (Opening::default(), patience.is_some() || denies_names || self.hub.interceptor.is_some());
        let prompt = match patience {
            Some(patience) => timeout(patience, opening.read(guest, thorough)).await.ok(),
            None => None,
        };
        let (protocol, claim) = match prompt {
            Some(greeting) => greeting?,
            None => {
                if patience.is_some() {
                    self.judge(Claim::Nameless)?;
                }
                let far = self.dial(&mut sockets.far).await?;
                unless_server_speaks(opening.read(guest, thorough), far.peek(&mut [0])).await?
            }
        };
        let by_name = matches!(self.judge(claim.clone())?, Verdict::Allow { by_name: true, .. });

        let is_http = matches!(protocol, Protocol::Http | Protocol::Connect);
        let only_proxy_resolves =
            protocol == Protocol::Http && self.to.address.is_none() && sockets.far.is_none();
        let forwarder = only_proxy_resolves.then(|| self.hub.proxies.choose(&self.to, true)).flatten();
        let far = match &forwarder {
            Some(proxy) => sockets.far.insert(self.through_proxy(proxy.connect()).await?),
            None => self.dial(&mut sockets.far).await?,
        };
        let secret_host = self.secret_host(&(protocol, claim));
        let may_tunnel_a_secret = protocol == Protocol::Connect && self.hub.interceptor.is_some();
        if secret_host.is_none()
            && !(is_http && (by_name || denies_names || only_proxy_resolves || may_tunnel_a_secret))
        {
            self.seen.lock().is_unread_http = is_http;
            return self.pump(opening.rewind(guest), far).await;
        }

        let (guest, far) = sockets.guest.take().zip(sockets.far.take()).ok_or(io::ErrorKind::NotConnected)?;
        match secret_host {
            Some((interceptor, host)) => {
                Box::pin(self.intercept(interceptor, host, opening.rewind(guest), far)).await
            }
            None => Box::pin(self.check_requests(opening.rewind(guest), far, forwarder)).await,
        }
    }

    /// An error is a denial, which has been recorded.
    fn judge(&self, claim: Claim) -> io::Result<Verdict> {
        let verdict = self.hub.rules.borrow().judge(&self.to, &claim);
        let mut seen = self.seen.lock();
        match &verdict {
            Verdict::Deny(denial) => return Err(self.deny(&claim, denial.clone())),
            Verdict::Allow { rule, .. } if !std::mem::replace(&mut seen.is_recorded, true) => {
                self.hub.decide("tcp", &self.to, &claim, Ok(rule.clone()))
            }
            _ => {}
        }
        seen.claim = claim;
        Ok(verdict)
    }

    fn deny(&self, claim: &Claim, denial: Denial) -> io::Error {
        self.hub.decide("tcp", &self.to, claim, Err(denial));
        io::ErrorKind::PermissionDenied.into()
    }

    /// Returns when new rules forbid the connection.
    async fn until_forbidden(&self) -> io::Error {
        let mut rules = self.hub.rules.clone();
        rules.mark_unchanged();
        while rules.changed().await.is_ok() {
            let (rules, seen) = (Arc::clone(&rules.borrow()), self.seen.lock());
            // One that has been let through before it spoke may never speak.
            let claim =
                if seen.is_recorded && seen.claim == Claim::Pending { &Claim::Nameless } else { &seen.claim };
            let denial = match rules.judge(&self.to, claim) {
                Verdict::Deny(denial) => denial,
                Verdict::Allow { by_name: true, .. } if seen.is_unread_http => Denial {
                    rule: "it is plain HTTP that began before the rules needed its requests to be read"
                        .into(),
                    remedy: "Connect again.".into(),
                },
                _ => continue,
            };
            return self.deny(claim, denial);
        }
        io::ErrorKind::NotConnected.into()
    }

    /// Connects, unless that has been done.
    async fn dial<'s>(&self, slot: &'s mut Option<TcpStream>) -> io::Result<&'s mut TcpStream> {
        if let Some(far) = slot {
            return Ok(far);
        }
        let far = match (self.hub.proxies.choose(&self.to, false), self.to.address) {
            (Some(proxy), _) => Box::pin(self.through_proxy(proxy.tunnel(&self.to))).await?,
            (_, Some(address)) => {
                timeout(CONNECT_WITHIN, TcpStream::connect((address, self.to.port))).await??
            }
            _ => self.through_proxy(async { Err(io::Error::other("none is set for this protocol")) }).await?,
        };
        far.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&far, true)
            .and_then(|()| sockopt::set_tcp_keepidle(&far, PROBE_AFTER))?;
        Ok(slot.insert(far))
    }

    /// The guest cannot see the proxy, so its failures are recorded.
    async fn through_proxy(
        &self,
        connecting: impl Future<Output = io::Result<TcpStream>>,
    ) -> io::Result<TcpStream> {
        timeout(CONNECT_WITHIN, connecting).await.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(
            |error| {
                let remedy =
                    "Check HTTP_PROXY and HTTPS_PROXY, or add the host to NO_PROXY, and start it again."
                        .into();
                self.deny(
                    &self.seen.lock().claim,
                    Denial { rule: format!("the host's proxy failed: {error}"), remedy },
                )
            },
        )
    }

    async fn pump(&self, guest: impl Stream, far: impl Stream) -> io::Result<()> {
        pump::both_ways(guest, far, self.ticket.size, || self.ticket.was_reset()).await
    }

    /// Judges the Host of every request. A tunnel through the guest's own proxy may lead to a secret's host.
    async fn check_requests(
        &self,
        guest: impl Stream + 'static,
        far: TcpStream,
        forwarder: Option<Proxy>,
    ) -> io::Result<()> {
        let check = |request: &mut http::Request, claim| {
            self.judge(claim)?;
            match &forwarder {
                Some(_) if request.method() == hyper::Method::CONNECT => {
                    Err(io::ErrorKind::Unsupported.into())
                }
                Some(proxy) => proxy.forward(request, &self.to),
                None => Ok(()),
            }
        };
        let Some(Upgrade { mut guest, far }) = http::relay(guest, far, check, &Masks::default()).await?
        else {
            return Ok(());
        };
        let (mut opening, mut far) = (Opening::default(), BufReader::new(far));
        let greeting = unless_server_speaks(opening.read(&mut guest, true), far.fill_buf()).await?;
        match self.secret_host(&greeting) {
            Some((interceptor, host)) => self.intercept(interceptor, host, opening.rewind(guest), far).await,
            None => self.pump(opening.rewind(guest), far).await,
        }
    }

    fn secret_host(&self, greeting: &Greeting) -> Option<(&Interceptor, Name)> {
        let (Some(interceptor), (Protocol::Tls, Claim::Name(host))) = (&self.hub.interceptor, greeting)
        else {
            return None;
        };
        interceptor.has_secrets_for(host).then(|| (interceptor, host.clone()))
    }

    /// Stands between the guest and a secret's host, once that has proved who it is.
    async fn intercept(
        &self,
        interceptor: &Interceptor,
        host: Name,
        guest: impl Stream + 'static,
        far: impl Stream + 'static,
    ) -> io::Result<()> {
        let named = Claim::Name(host.clone());
        let far = timeout(CONNECT_WITHIN, interceptor.connect(&host, far)).await?.map_err(|error| {
            let remedy = "If you trust the authority that signed its certificate, add --ca-cert FILE.".into();
            self.deny(
                &named,
                Denial { rule: format!("a secret's host must prove its name: {error}"), remedy },
            )
        })?;
        let check = |request: &mut http::Request, claim| {
            if claim != named || request.method() == hyper::Method::CONNECT {
                let rule = format!("its request is not for {host}, which is its TLS server name");
                return Err(self.deny(
                    &claim,
                    Denial { rule, remedy: "Give each host a connection of its own.".into() },
                ));
            }
            interceptor.substitute(&host, request.headers_mut());
            Ok(())
        };
        match http::relay(interceptor.accept(&host, guest).await?, far, check, interceptor.masks()).await? {
            Some(upgrade) => super::websocket::carry(upgrade, interceptor.masks()).await,
            None => Ok(()),
        }
    }
}

/// A server that speaks first speaks neither TLS nor HTTP.
async fn unless_server_speaks<T>(
    greeting: impl Future<Output = io::Result<Greeting>>,
    server: impl Future<Output = io::Result<T>>,
) -> io::Result<Greeting> {
    tokio::select! {
        biased;
        greeting = greeting => greeting,
        spoke = server => spoke.map(|_| UNKNOWN),
    }
}
