//! Datagrams from the guest. Each pair of ends has a connected socket, so only that peer can answer.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::net::SendFlags;
use tokio::net::UdpSocket;
use tokio::task::JoinHandle;

use super::hub::Hub;
use crate::link::{Ends, MAX_DATAGRAM, ToGateway};
use crate::rules::{Claim, Destination, Verdict};

/// Past this, the flow that has been idle longest is closed.
const MAX_FLOWS: usize = 256;

/// As long as a NAT must remember one (RFC 4787, section 4.3).
const IDLE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Flows(HashMap<Ends, (Arc<Flow>, JoinHandle<()>)>);

struct Flow {
    socket: UdpSocket,
    to: Destination,
    last_used: Mutex<Instant>,
}

impl Flows {
    pub fn send(&mut self, hub: &Arc<Hub>, ends: Ends, payload: &[u8]) {
        let known = self.0.get(&ends).filter(|(_, task)| !task.is_finished()).map(|(flow, _)| flow.clone());
        let flow = known.map_or_else(|| self.open(hub, ends), |flow| judge(hub, &flow.to).map(|_| flow));
        let sent = flow.and_then(|flow| {
            *flow.last_used.lock() = Instant::now();
            Ok(rustix::net::send(&flow.socket, payload, SendFlags::empty())?)
        });
        if sent.is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            hub.offer(&ToGateway::Unreachable(ends), &[]);
        }
    }

    fn open(&mut self, hub: &Arc<Hub>, ends: Ends) -> io::Result<Arc<Flow>> {
        let to = hub.destination(ends.peer);
        hub.decide("udp", &to, &Claim::Nameless, Ok(judge(hub, &to)?));
        let socket = connected((to.address.ok_or(io::ErrorKind::HostUnreachable)?, to.port).into())?;
        if self.0.len() >= MAX_FLOWS {
            let idlest =
                self.0.iter().min_by_key(|(_, (flow, _))| *flow.last_used.lock()).map(|(ends, _)| *ends);
            idlest.and_then(|ends| self.0.remove(&ends)).inspect(|(_, task)| task.abort());
        }
        let flow = Arc::new(Flow { socket, to, last_used: Mutex::new(Instant::now()) });
        self.0.insert(ends, (flow.clone(), tokio::spawn(flow.clone().pass_replies(hub.clone(), ends))));
        Ok(flow)
    }
}

impl Flow {
    async fn pass_replies(self: Arc<Self>, hub: Arc<Hub>, ends: Ends) {
        let mut reply = Vec::with_capacity(MAX_DATAGRAM);
        while self.last_used.lock().elapsed() < IDLE {
            reply.clear();
            let message = match tokio::time::timeout(IDLE, self.socket.recv_buf(&mut reply)).await {
                Ok(Ok(_)) => ToGateway::Datagram(ends),
                Ok(Err(_)) => ToGateway::Unreachable(ends),
                Err(_) => continue,
            };
            *self.last_used.lock() = Instant::now();
            if judge(&hub, &self.to).is_err() || hub.send(&message, &reply, None).await.is_err() {
                return;
            }
        }
    }
}

/// The rule that allows it. An error is a denial, which has been recorded.
fn judge(hub: &Hub, to: &Destination) -> io::Result<String> {
    let verdict = hub.rules.borrow().judge(to, &Claim::Nameless);
    match verdict {
        Verdict::Allow { rule, .. } => return Ok(rule),
        Verdict::Deny(denial) => hub.decide("udp", to, &Claim::Nameless, Err(denial)),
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
