//! UDP from the guest. Each flow has a connected socket, so only its peer can answer.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::net::SendFlags;
use tokio::net::UdpSocket;
use tokio::task::JoinHandle;

use super::dispatcher::Dispatcher;
use crate::link::{Ends, MAX_DATAGRAM, ToGateway};
use crate::rules::{Claim, Destination, Verdict};

/// Past this, the flow that has been idle longest is closed.
const MAX_FLOWS: usize = 256;

/// The least time for which a NAT must keep a mapping (RFC 4787, section 4.3).
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Flows(HashMap<Ends, (Arc<Flow>, JoinHandle<()>)>);

struct Flow {
    socket: UdpSocket,
    to: Destination,
    last_used: Mutex<Instant>,
}

impl Flows {
    pub fn send(&mut self, dispatcher: &Arc<Dispatcher>, ends: Ends, payload: &[u8]) {
        let known = self.0.get(&ends).filter(|(_, task)| !task.is_finished()).map(|(flow, _)| flow.clone());
        let flow = match known {
            Some(flow) => judge(dispatcher, &flow.to).map(|_| flow),
            None => self.open(dispatcher, ends),
        };

        let sent = flow.and_then(|flow| {
            *flow.last_used.lock() = Instant::now();
            Ok(rustix::net::send(&flow.socket, payload, SendFlags::empty())?)
        });
        if sent.is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            dispatcher.try_send(&ToGateway::Unreachable(ends), &[]);
        }
    }

    fn open(&mut self, dispatcher: &Arc<Dispatcher>, ends: Ends) -> io::Result<Arc<Flow>> {
        let to = dispatcher.destination(ends.peer);
        dispatcher.record_decision("udp", &to, &Claim::Nameless, Ok(judge(dispatcher, &to)?));
        let socket = connected((to.address.ok_or(io::ErrorKind::HostUnreachable)?, to.port).into())?;

        if self.0.len() >= MAX_FLOWS {
            let idlest =
                self.0.iter().min_by_key(|(_, (flow, _))| *flow.last_used.lock()).map(|(ends, _)| *ends);
            if let Some((_, task)) = idlest.and_then(|ends| self.0.remove(&ends)) {
                task.abort();
            }
        }

        let flow = Arc::new(Flow { socket, to, last_used: Mutex::new(Instant::now()) });
        self.0.insert(
            ends,
            (flow.clone(), tokio::spawn(flow.clone().forward_replies(dispatcher.clone(), ends))),
        );
        Ok(flow)
    }
}

impl Flow {
    async fn forward_replies(self: Arc<Self>, dispatcher: Arc<Dispatcher>, ends: Ends) {
        let mut reply = Vec::with_capacity(MAX_DATAGRAM);
        while self.last_used.lock().elapsed() < IDLE_TIMEOUT {
            reply.clear();
            let message = match tokio::time::timeout(IDLE_TIMEOUT, self.socket.recv_buf(&mut reply)).await {
                Ok(Ok(_)) => ToGateway::Datagram(ends),
                Ok(Err(_)) => ToGateway::Unreachable(ends),
                Err(_) => continue,
            };
            *self.last_used.lock() = Instant::now();
            if judge(&dispatcher, &self.to).is_err() || dispatcher.send(&message, &reply, None).await.is_err()
            {
                return;
            }
        }
    }
}

/// Returns the rule that allows datagrams to `to`. An error is a denial, which has been recorded.
fn judge(dispatcher: &Dispatcher, to: &Destination) -> io::Result<String> {
    let verdict = dispatcher.rules.borrow().judge(to, &Claim::Nameless);
    match verdict {
        Verdict::Allow { rule, .. } => return Ok(rule),
        Verdict::Deny(denial) => dispatcher.record_decision("udp", to, &Claim::Nameless, Err(denial)),
        Verdict::Wait { .. } => {}
    }
    Err(io::ErrorKind::PermissionDenied.into())
}

pub fn connected(peer: SocketAddr) -> io::Result<UdpSocket> {
    let anywhere: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = std::net::UdpSocket::bind((anywhere, 0))?;
    socket.connect(peer).and_then(|()| socket.set_nonblocking(true))?;
    UdpSocket::from_std(socket)
}
