//! Reads the gateway's messages and dispatches each to a task. It also holds the state that the tasks share.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use outbound::Proxies;
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::process::{Resource, getrlimit};
use tokio::io::Interest;
use tokio::net::UnixDatagram;
use tokio::sync::watch;

use super::connection_slot::ConnectionSlot;
use super::dns::{self, Resolver};
use super::published_ports::UdpClients;
use super::streams::StreamState;
use super::{Decision, Relay, copy, host_address, tcp, udp};
use crate::link::{self, Id, ToGateway, ToRelay};
use crate::rules::{Claim, Denial, Destination, Reserved, Rules};
use crate::secrets::Interceptor;
use crate::{GATEWAY, HOST_NAME, LARGE_BUFFER_CONNECTIONS, MAX_CONNECTIONS};

/// Descriptors that connections must leave for datagrams, lookups, vsock and the supervisor itself.
const RESERVED_DESCRIPTORS: u64 = 1024;

/// A denial is not recorded again if it repeats within `DENIAL_DEDUP_WINDOW`, and is among the last
/// `RECENT_DENIALS`.
const DENIAL_DEDUP_WINDOW: Duration = Duration::from_secs(1);
const RECENT_DENIALS: usize = 64;

pub struct Dispatcher {
    link: UnixDatagram,
    pub rules: watch::Receiver<Arc<Rules>>,
    pub is_cut: watch::Receiver<bool>,
    pub resolver: Resolver,
    pub proxies: Proxies,
    pub interceptor: Option<Arc<Interceptor>>,
    pub udp_clients: Mutex<UdpClients>,
    pub connections: Mutex<HashMap<Id, watch::Sender<StreamState>>>,
    pub was_used: Arc<AtomicBool>,
    last_id: Mutex<Id>,
    max_connections: usize,
    record: Box<dyn Fn(&Decision) + Send + Sync>,
    recent_denials: Mutex<VecDeque<(Decision, Instant)>>,
}

impl Dispatcher {
    pub fn start(
        link: std::os::unix::net::UnixDatagram,
        relay: &Relay,
        name_servers: Vec<SocketAddr>,
        proxies: Proxies,
        record: Box<dyn Fn(&Decision) + Send + Sync>,
    ) -> io::Result<Weak<Self>> {
        link.set_nonblocking(true)?;
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let affordable = descriptors.saturating_sub(RESERVED_DESCRIPTORS).max(descriptors / 4) / 2;
        let dispatcher = Arc::new(Self {
            link: UnixDatagram::from_std(link)?,
            rules: relay.rules.subscribe(),
            is_cut: relay.is_cut.subscribe(),
            resolver: Resolver::new(name_servers),
            proxies,
            interceptor: relay.interceptor.get().cloned(),
            udp_clients: Mutex::default(),
            connections: Mutex::default(),
            was_used: relay.was_used.clone(),
            last_id: Mutex::default(),
            max_connections: MAX_CONNECTIONS.min(affordable.try_into().unwrap_or(usize::MAX)),
            record,
            recent_denials: Mutex::default(),
        });

        tokio::spawn(dispatcher.clone().serve());
        Ok(Arc::downgrade(&dispatcher))
    }

    /// This never blocks on a send, since the gateway blocks on its own sends and the two would deadlock.
    async fn serve(self: Arc<Self>) -> io::Result<()> {
        let mut message = vec![0; link::MAX_LEN];
        let mut flows = udp::Flows::default();
        loop {
            let (len, _) =
                self.link.async_io(Interest::READABLE, || link::receive(&self.link, &mut message)).await?;
            self.was_used.store(true, Ordering::Relaxed);
            match link::decode(&message, len) {
                Some((ToRelay::Connect(id, peer), _)) => match self.admit(Some(id)) {
                    Some(slot) if peer.port() == dns::PORT => drop(tokio::spawn(dns::serve_stream(slot))),
                    Some(slot) => drop(tokio::spawn(tcp::serve(slot, peer))),
                    None => {
                        self.record_connection_limit(peer);
                        self.try_send(&ToGateway::Broken(id), &[]);
                    }
                },
                Some((ToRelay::Crowded(peer), _)) => self.record_connection_limit(peer),
                Some((ToRelay::Finished(id), _)) => {
                    self.update(id, |stream_state| stream_state.has_finished = true)
                }
                Some((ToRelay::Accepted(id), _)) => {
                    self.update(id, |stream_state| stream_state.was_accepted = true)
                }
                Some((ToRelay::Broken(id), _)) => {
                    self.update(id, |stream_state| stream_state.was_reset = true)
                }
                Some((ToRelay::Datagram(_), _)) if *self.is_cut.borrow() => {}
                Some((ToRelay::Datagram(ends), query)) if ends.peer.port() == dns::PORT => {
                    dns::serve_datagram(&self, ends, query)
                }
                Some((ToRelay::Datagram(ends), payload)) if self.udp_clients.lock().reply(ends, payload) => {}
                Some((ToRelay::Datagram(ends), payload)) => flows.send(&self, ends, payload),
                None => {}
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn update(&self, id: Id, change: fn(&mut StreamState)) {
        if let Some(stream_state) = self.connections.lock().get(&id) {
            stream_state.send_modify(change);
        }
    }

    /// Whether the link holds an unread message from the gateway.
    pub fn has_unread_message(&self) -> bool {
        let peeked = rustix::net::recv(&self.link, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        peeked.map_or_else(|error| error == Errno::CONNRESET, |(len, _)| len > 0)
    }

    /// Waits until every stream that the guest has closed has been forwarded in full.
    pub async fn until_drained(&self) {
        let is_pending = |stream_state: StreamState| stream_state.has_finished && !stream_state.is_drained;
        while self.has_unread_message()
            || self.connections.lock().values().any(|stream_state| is_pending(*stream_state.borrow()))
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Reserves a slot for the gateway's connection `id`, or for an inbound connection if `id` is `None`.
    pub fn admit(self: &Arc<Self>, id: Option<Id>) -> Option<ConnectionSlot> {
        let mut connections = self.connections.lock();
        let is_taken = |id: &Id| connections.contains_key(id);
        let id = id.unwrap_or_else(|| link::next_id(&mut self.last_id.lock(), link::RELAYS_IDS, is_taken));
        if is_taken(&id) || connections.len() >= self.max_connections {
            return None;
        }

        let buffer_size = if connections.len() < LARGE_BUFFER_CONNECTIONS {
            copy::BufferSize::Large
        } else {
            copy::BufferSize::Small
        };
        let stream_state = connections.entry(id).or_default().clone();
        Some(ConnectionSlot { dispatcher: self.clone(), id, buffer_size, stream_state })
    }

    fn record_connection_limit(&self, peer: SocketAddrV4) {
        let denial = Denial {
            rule: format!("{} connections are already open", self.max_connections),
            remedy: "Close some of them.".into(),
        };
        self.record_decision("tcp", &self.destination(peer), &Claim::Pending, Err(denial));
    }

    /// Sends a message that may be lost.
    pub fn try_send(&self, message: &ToGateway, payload: &[u8]) {
        let _ = link::send(&self.link, message, payload, None);
    }

    pub async fn send(
        &self,
        message: &ToGateway,
        payload: &[u8],
        fd: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        loop {
            match self
                .link
                .async_io(Interest::WRITABLE, || link::send(&self.link, message, payload, fd))
                .await
            {
                // This is how macOS says that the link is full.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => {
                    tokio::time::sleep(Duration::from_millis(1)).await
                }
                sent => return sent,
            }
        }
    }

    /// The real destination behind an address that the guest used.
    pub fn destination(&self, peer: SocketAddrV4) -> Destination {
        let (address, names) = match *peer.ip() {
            GATEWAY => (Some(Ipv4Addr::LOCALHOST.into()), HOST_NAME.parse().into_iter().collect()),
            given => self.resolver.reverse_lookup(given),
        };
        let reserved = address.and_then(|address| Reserved::of(address, host_address::is_own));
        let is_unchecked = address.is_none() && !self.proxies.are_trusted();
        Destination { address, port: peer.port(), reserved, names, is_unchecked }
    }

    pub fn record_decision(
        &self,
        protocol: &'static str,
        to: &Destination,
        claim: &Claim,
        outcome: Result<String, Denial>,
    ) {
        let name = match claim {
            Claim::Name(name) => Some(name),
            _ => to.names.first(),
        };
        let host = name
            .map(ToString::to_string)
            .or(to.address.map(|address| address.to_string()))
            .unwrap_or_default();
        self.record(Decision { protocol, host, address: to.address, port: to.port, outcome });
    }

    pub fn forget_recent_denials(&self) {
        self.recent_denials.lock().clear();
    }

    pub fn record(&self, decision: Decision) {
        let mut recent = self.recent_denials.lock();
        recent.retain(|(_, at)| at.elapsed() < DENIAL_DEDUP_WINDOW);
        if recent.iter().all(|(earlier, _)| *earlier != decision) {
            (self.record)(&decision);
            if decision.outcome.is_err() {
                recent.truncate(RECENT_DENIALS);
                recent.push_front((decision, Instant::now()));
            }
        }
    }
}
