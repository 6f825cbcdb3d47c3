//! One TCP connection from the guest: judged, made, and then watched for as long as it lasts.

mod dial;
mod inspection;

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::ends::{Far, Guest};
use super::hub::Hub;
use super::opening::{Greeting, Opening, Protocol, UNKNOWN};
use super::pump;
use super::ticket::Ticket;
use crate::link::ToGateway;
use crate::rules::{Claim, Denial, Destination, Verdict, WEB_PORTS};

const CONNECT_WITHIN: Duration = Duration::from_secs(30);

/// How long a guest has to name its server on a web port, on another, and where it need name none.
const WEB_TIMEOUT: Duration = Duration::from_secs(30);
const OTHER_TIMEOUT: Duration = Duration::from_secs(3);
const SILENCE: Duration = Duration::from_millis(250);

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

#[derive(Default)]
struct Sockets {
    guest: Option<Guest>,
    far: Option<Far>,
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
    ticket.close(outcome, sockets.guest, sockets.far).await;
}

impl Flow<'_> {
    async fn run(&self, sockets: &mut Sockets) -> io::Result<()> {
        let mut verdict = self.judge(Claim::Pending)?;
        let is_web = WEB_PORTS.contains(&self.to.port);
        if matches!(verdict, Verdict::Allow { .. }) && self.proxy_needs_greeting() {
            verdict = Verdict::Wait { if_silent: !is_web };
        }
        // The server hears nothing until the verdict is in. Where it already is, a server that refuses
        // the connection is seen to.
        let patience = match verdict {
            Verdict::Wait { if_silent: true } => Some(SILENCE),
            Verdict::Wait { .. } => Some(if is_web { WEB_TIMEOUT } else { OTHER_TIMEOUT }),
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
                unless_server_speaks(opening.read(guest, thorough), far.until_heard()).await?
            }
        };
        let by_name = matches!(self.judge(claim.clone())?, Verdict::Allow { by_name: true, .. });

        let is_http = matches!(protocol, Protocol::Http | Protocol::Connect);
        let forwarder = match protocol {
            Protocol::Http if sockets.far.is_none() => self.dial_for_http(&mut sockets.far).await?,
            _ => None,
        };
        let far = self.dial(&mut sockets.far).await?;
        let secret_host = self.secret_host(&(protocol, claim));
        let may_tunnel_a_secret = protocol == Protocol::Connect && self.hub.interceptor.is_some();
        if secret_host.is_none()
            && !(is_http && (by_name || denies_names || forwarder.is_some() || may_tunnel_a_secret))
        {
            self.seen.lock().is_unread_http = is_http;
            return pump::both_ways(opening.rewind(guest), far, self.ticket.size).await;
        }

        let (rewound, lent) = (opening.rewind(guest.clone()), far.clone());
        let inspection = Box::pin(async {
            match secret_host {
                Some((interceptor, host)) => self.intercept(interceptor, host, rewound, lent).await,
                None => self.check_requests(rewound, lent, forwarder).await,
            }
        });
        tokio::select! {
            outcome = inspection => outcome,
            never = async { (guest.pass_end_on(far.clone()).await, std::future::pending().await).1 } => never,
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

    /// Denies what the connection last claimed.
    fn refuse(&self, rule: String, remedy: &str) -> io::Error {
        self.deny(&self.seen.lock().claim, Denial { rule, remedy: remedy.into() })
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
