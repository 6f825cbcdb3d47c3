//! The host's side of a guest's network. It holds every socket, and trusts nothing from the gateway.
//!
//! A [`Relay`] has one thread, which it starts when there is first traffic. The `dispatcher` reads the link,
//! and hands each request to `tcp`, `udp` or `dns`. Inbound connections come from `published_ports`, and
//! `vsock_target` connects a vsock port to a server.

mod connection_slot;
mod copy;
mod dispatcher;
mod dns;
mod host_address;
mod http;
mod proxy;
mod published_ports;
mod sniffer;
mod streams;
mod tcp;
mod udp;
mod vsock_target;
mod websocket;

use std::io;
use std::net::SocketAddr;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use outbound::Proxies;
use parking_lot::Mutex;
use rustix::net::RecvFlags;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{Semaphore, watch};

use self::dispatcher::Dispatcher;
pub use self::host_address::is_own;
pub use self::published_ports::{Forward, Published, Serving, Tunnel};
pub use self::vsock_target::Target;
use crate::rules::{Denial, Rules};
use crate::secrets::{Interception, Interceptor};

/// The most vsock connections that a guest may have to its targets at once.
pub const MAX_VSOCK_CONNECTIONS: usize = 256;

/// The most connections to a guest's loopback at once. Each takes two threads of its init.
const MAX_TUNNELS: usize = 256;

/// Enough for every lookup and new tunnel that may be in flight. Without a limit, a flood would leave idle threads behind.
const MAX_BLOCKING_THREADS: usize = 48;

/// How long the streams that a guest finished before it stopped get to reach their servers.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The relay's settings, which are fixed while it runs.
#[derive(Default, Serialize, Deserialize)]
pub struct Settings {
    /// Name servers to ask instead of the host's resolver.
    pub dns: Vec<SocketAddr>,
    /// The secrets to put into requests, if there are any.
    pub interception: Option<Interception>,
}

/// What was decided about a lookup, a connection or a flow of datagrams.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Decision {
    /// `dns`, `tcp` or `udp`.
    pub protocol: &'static str,
    /// Its name if it has one, and otherwise its address.
    pub host: String,
    /// Its address, if that is known.
    pub address: Option<std::net::IpAddr>,
    /// Its port.
    pub port: u16,
    /// The rule that allowed it, or why it was denied.
    pub outcome: Result<String, Denial>,
}

/// Carries one guest's traffic.
pub struct Relay {
    rules: watch::Sender<Arc<Rules>>,
    is_cut: watch::Sender<bool>,
    vsock_permits: Arc<Semaphore>,
    tunnel_permits: Arc<Semaphore>,
    /// Whether there has been traffic since [`was_used`](Self::was_used) was last asked.
    was_used: Arc<AtomicBool>,
    interceptor: OnceLock<Arc<Interceptor>>,
    /// What starts the dispatcher, until that is needed.
    start_dispatcher: Mutex<Option<Box<StartDispatcher>>>,
    dispatcher: Mutex<Weak<Dispatcher>>,
    state: Mutex<RuntimeState>,
}

type StartDispatcher = dyn FnOnce(&Relay) -> io::Result<Weak<Dispatcher>> + Send;

enum RuntimeState {
    Unstarted,
    Running(Runtime),
    Stopped,
}

/// Runs `work`, and aborts it if the network is [cut](Relay::set_cut).
async fn unless_cut<T>(
    mut is_cut: watch::Receiver<bool>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    tokio::select! {
        biased;
        _ = async { is_cut.wait_for(|is_cut| *is_cut).await.map(drop) } => Err(io::ErrorKind::ConnectionAborted.into()),
        outcome = work => outcome,
    }
}

impl Relay {
    /// Creates a relay that allows nothing until it is given [rules](Self::set_rules).
    pub fn new() -> Arc<Self> {
        let rules = watch::Sender::new(Arc::new(Rules { locked: true, ..Rules::default() }));
        Arc::new(Self {
            rules,
            is_cut: watch::Sender::new(false),
            vsock_permits: Arc::new(Semaphore::new(MAX_VSOCK_CONNECTIONS)),
            tunnel_permits: Arc::new(Semaphore::new(MAX_TUNNELS)),
            was_used: Arc::default(),
            interceptor: OnceLock::new(),
            start_dispatcher: Mutex::default(),
            dispatcher: Mutex::default(),
            state: Mutex::new(RuntimeState::Unstarted),
        })
    }

    /// Returns the link for a [`Gateway`](crate::gateway::Gateway). `record` is told of each decision
    /// before the guest is.
    pub fn serve_gateway(
        self: &Arc<Self>,
        settings: Settings,
        proxies: Proxies,
        record: impl Fn(&Decision) + Send + Sync + 'static,
    ) -> io::Result<UnixDatagram> {
        let (ours, theirs) = crate::link::pair()?;
        if let Some(interception) = settings.interception {
            let _ = self.interceptor.set(Arc::new(Interceptor::new(interception)));
        }
        let watched = ours.try_clone()?;
        let start =
            move |relay: &Self| Dispatcher::start(ours, relay, settings.dns, proxies, Box::new(record));
        *self.start_dispatcher.lock() = Some(Box::new(start));

        // Most guests never send a packet, and so never pay for a runtime.
        let relay = self.clone();
        let start_at_first_packet = move || {
            let peek = || rustix::net::recv(&watched, &mut [0], RecvFlags::PEEK);
            if rustix::io::retry_on_intr(peek).is_ok_and(|(len, _)| len > 0) {
                let _ = relay.started_dispatcher();
            }
        };
        std::thread::Builder::new().stack_size(256 << 10).spawn(start_at_first_packet).map(|_| theirs)
    }

    /// Returns `None` if the guest has no network.
    fn started_dispatcher(&self) -> io::Result<Option<Arc<Dispatcher>>> {
        let mut dispatcher = self.dispatcher.lock();
        if let Some(start) = self.start_dispatcher.lock().take() {
            let runtime = self.runtime()?;
            let _entered = runtime.enter();
            *dispatcher = start(self)?;
        }
        Ok(dispatcher.upgrade())
    }

    /// Gives new values to the secrets that have these placeholders, on open connections too.
    pub fn replace_secrets(&self, values: &[(String, String)]) {
        if let Some(interceptor) = self.interceptor.get() {
            interceptor.replace_values(values);
        }
    }

    /// Whether a connection is open, or there has been traffic since the last call.
    pub fn was_used(&self) -> bool {
        let dispatcher = self.dispatcher.lock().upgrade();
        self.was_used.swap(false, Ordering::Relaxed)
            || dispatcher.is_some_and(|dispatcher| !dispatcher.connections.lock().is_empty())
            || self.vsock_permits.available_permits() < MAX_VSOCK_CONNECTIONS
            || self.tunnel_permits.available_permits() < MAX_TUNNELS
    }

    /// Replaces the rules. Once this returns, no byte goes where they forbid.
    pub fn set_rules(&self, rules: Rules) {
        self.rules.send_replace(Arc::new(rules));
        self.wait_for_running_task();
    }

    /// With `true`, aborts every TCP and vsock connection and blocks all traffic. With `false`, unblocks it.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
        self.wait_for_running_task();
    }

    /// Makes sure that the next denial is recorded, even if it repeats a recent one.
    pub fn forget_recent_denials(&self) {
        if let Some(dispatcher) = self.dispatcher.lock().upgrade() {
            dispatcher.forget_recent_denials();
        }
    }

    /// Waits for the task that is running now to yield. That is enough for a change to take effect, since
    /// every task checks for changes before it does anything else.
    fn wait_for_running_task(&self) {
        if let RuntimeState::Running(runtime) = &*self.state.lock() {
            let _ = runtime.block_on(runtime.spawn(async {}));
        }
    }

    /// Connects to `target`, and calls `answer` with the guest's end of the stream, or `None` on failure.
    pub fn call(&self, target: Target, answer: impl FnOnce(Option<UnixStream>) + Send + 'static) {
        match (self.vsock_permits.clone().try_acquire_owned(), self.runtime()) {
            (Ok(permit), Ok(runtime)) => {
                self.was_used.store(true, Ordering::Relaxed);
                let is_cut = self.is_cut.subscribe();
                drop(runtime.spawn(async move { (target.serve(answer, is_cut).await, permit) }))
            }
            _ => answer(None),
        }
    }

    /// Closes every socket. Unfinished connections are reset.
    pub fn stop(&self) {
        let dispatcher = self.dispatcher.lock().upgrade();
        self.start_dispatcher.lock().take();
        if let RuntimeState::Running(runtime) =
            std::mem::replace(&mut *self.state.lock(), RuntimeState::Stopped)
        {
            if let Some(dispatcher) = dispatcher {
                let drained =
                    async move { tokio::time::timeout(DRAIN_TIMEOUT, dispatcher.until_drained()).await };
                let _ = runtime.block_on(runtime.spawn(drained));
            }
            // A lookup that the system's resolver is still making cannot be cut short.
            runtime.shutdown_timeout(Duration::from_millis(250));
        }
    }

    fn runtime(&self) -> io::Result<Handle> {
        let mut state = self.state.lock();
        if let RuntimeState::Unstarted = *state {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            *state = RuntimeState::Running(
                builder
                    .worker_threads(1)
                    .max_blocking_threads(MAX_BLOCKING_THREADS)
                    .thread_name("relay")
                    .enable_all()
                    .build()?,
            );
        }
        match &*state {
            RuntimeState::Running(runtime) => Ok(runtime.handle().clone()),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}
