//! One TCP connection from the guest. It is checked against the rules before it is made, and again whenever
//! they change.

mod dial;
mod inspection;

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::connection_slot::ConnectionSlot;
use super::copy;
use super::dispatcher::Dispatcher;
use super::sniffer::{Protocol, Sniffed, Sniffer, UNKNOWN};
use super::streams::{GuestStream, RemoteStream};
use crate::link::ToGateway;
use crate::rules::{Claim, Denial, Destination, Verdict, WEB_PORTS};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the guest has to send a server name on a web port.
const WEB_NAME_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the guest has to send a server name on any other port.
const OTHER_NAME_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to wait for a server name where the rules also allow a connection without one.
const OPTIONAL_NAME_TIMEOUT: Duration = Duration::from_millis(250);

struct Flow<'a> {
    slot: &'a ConnectionSlot,
    dispatcher: &'a Dispatcher,
    to: Destination,
    state: Mutex<FlowState>,
}

struct FlowState {
    claim: Claim,
    /// Whether it is HTTP that is relayed uninspected, so that its next request could name any server.
    is_uninspected_http: bool,
    is_recorded: bool,
}

#[derive(Default)]
struct Sockets {
    guest: Option<GuestStream>,
    remote: Option<RemoteStream>,
}

pub async fn serve(slot: ConnectionSlot, peer: SocketAddrV4) {
    let state =
        Mutex::new(FlowState { claim: Claim::Pending, is_uninspected_http: false, is_recorded: false });
    let flow =
        Flow { slot: &slot, dispatcher: &slot.dispatcher, to: slot.dispatcher.destination(peer), state };
    let mut sockets = Sockets::default();
    let outcome = tokio::select! {
        biased;
        error = flow.until_forbidden() => Err(error),
        outcome = slot.run_until_aborted(flow.run(&mut sockets)) => outcome,
    };
    slot.close(outcome, sockets.guest, sockets.remote).await;
}

impl Flow<'_> {
    async fn run(&self, sockets: &mut Sockets) -> io::Result<()> {
        let mut verdict = self.judge(Claim::Pending)?;
        let is_web = WEB_PORTS.contains(&self.to.port);
        if matches!(verdict, Verdict::Allow { .. }) && self.proxy_needs_first_bytes() {
            verdict = Verdict::Wait { if_silent: !is_web };
        }

        // Do not connect to the server until the verdict is known. If it already is, connect before accepting
        // the guest's SYN, so that the guest sees a refused connection as refused.
        let sniff_timeout = match verdict {
            Verdict::Wait { if_silent: true } => Some(OPTIONAL_NAME_TIMEOUT),
            Verdict::Wait { .. } => Some(if is_web { WEB_NAME_TIMEOUT } else { OTHER_NAME_TIMEOUT }),
            _ => {
                self.dial(&mut sockets.remote).await?;
                None
            }
        };
        let guest = sockets.guest.insert(self.slot.open(ToGateway::Connected(self.slot.id)).await?);

        let denies_names = self.dispatcher.rules.borrow().denies_names();
        let mut sniffer = Sniffer::default();
        let thorough = sniff_timeout.is_some() || denies_names || self.dispatcher.interceptor.is_some();
        let sniffed_in_time = match sniff_timeout {
            Some(sniff_timeout) => timeout(sniff_timeout, sniffer.read(guest, thorough)).await.ok(),
            None => None,
        };
        let (protocol, claim) = match sniffed_in_time {
            Some(sniffed) => sniffed?,
            None => {
                if sniff_timeout.is_some() {
                    self.judge(Claim::Nameless)?;
                }
                let remote = self.dial(&mut sockets.remote).await?;
                unless_server_sends_first(sniffer.read(guest, thorough), remote.until_readable()).await?
            }
        };
        let by_name = matches!(self.judge(claim.clone())?, Verdict::Allow { by_name: true, .. });

        let is_http = matches!(protocol, Protocol::Http | Protocol::Connect);
        let forwarder = match protocol {
            Protocol::Http if sockets.remote.is_none() => self.dial_for_http(&mut sockets.remote).await?,
            _ => None,
        };
        let remote = self.dial(&mut sockets.remote).await?;

        let secret_host = self.secret_host(&(protocol, claim));
        let may_tunnel_a_secret = protocol == Protocol::Connect && self.dispatcher.interceptor.is_some();
        let must_inspect_http =
            is_http && (by_name || denies_names || forwarder.is_some() || may_tunnel_a_secret);
        if secret_host.is_none() && !must_inspect_http {
            self.state.lock().is_uninspected_http = is_http;
            return copy::bidirectional(sniffer.rewind(guest), remote, self.slot.buffer_size).await;
        }

        let rewound = sniffer.rewind(guest.clone());
        let server = remote.clone();
        let inspection = Box::pin(async {
            match secret_host {
                Some((interceptor, host)) => self.intercept(interceptor, host, rewound, server).await,
                None => self.check_requests(rewound, server, forwarder).await,
            }
        });
        let forward_eof = async {
            guest.forward_eof(remote.clone()).await;
            std::future::pending().await
        };
        tokio::select! {
            outcome = inspection => outcome,
            never = forward_eof => never,
        }
    }

    /// Checks `claim` against the rules. An error is a denial, which has been recorded.
    fn judge(&self, claim: Claim) -> io::Result<Verdict> {
        let verdict = self.dispatcher.rules.borrow().judge(&self.to, &claim);
        let mut state = self.state.lock();
        match &verdict {
            Verdict::Deny(denial) => return Err(self.deny(&claim, denial.clone())),
            Verdict::Allow { rule, .. } if !std::mem::replace(&mut state.is_recorded, true) => {
                self.dispatcher.record_decision("tcp", &self.to, &claim, Ok(rule.clone()))
            }
            _ => {}
        }
        state.claim = claim;
        Ok(verdict)
    }

    fn deny(&self, claim: &Claim, denial: Denial) -> io::Error {
        self.dispatcher.record_decision("tcp", &self.to, claim, Err(denial));
        io::ErrorKind::PermissionDenied.into()
    }

    /// Denies what the connection last claimed.
    fn refuse(&self, rule: String, remedy: &str) -> io::Error {
        self.deny(&self.state.lock().claim, Denial { rule, remedy: remedy.into() })
    }

    /// Returns when new rules forbid the connection.
    async fn until_forbidden(&self) -> io::Error {
        let mut rules = self.dispatcher.rules.clone();
        rules.mark_unchanged();
        while rules.changed().await.is_ok() {
            let (rules, state) = (Arc::clone(&rules.borrow()), self.state.lock());
            // A connection that was allowed before it sent anything may never send a name.
            let claim = if state.is_recorded && state.claim == Claim::Pending {
                &Claim::Nameless
            } else {
                &state.claim
            };
            let denial = match rules.judge(&self.to, claim) {
                Verdict::Deny(denial) => denial,
                Verdict::Allow { by_name: true, .. } if state.is_uninspected_http => Denial {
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

/// Waits for the guest's first bytes, unless the server sends first, in which case it is neither TLS nor
/// HTTP.
async fn unless_server_sends_first<T>(
    sniffed: impl Future<Output = io::Result<Sniffed>>,
    server: impl Future<Output = io::Result<T>>,
) -> io::Result<Sniffed> {
    tokio::select! {
        biased;
        sniffed = sniffed => sniffed,
        spoke = server => spoke.map(|_| UNKNOWN),
    }
}
