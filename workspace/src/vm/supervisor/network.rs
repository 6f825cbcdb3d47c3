//! The supervisor's part in the guest's network: its ports, its rules and the record of its decisions.

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::Arc;

use net::relay::Relay;
use net::rules::Rules;
use outbound::Proxies;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::ports::Ports;
use crate::config::Listener;
use crate::error::Cannot;
use crate::state::{Decision, Log, WorkspaceDir};
use crate::vm::messages::NetworkSetup;
use crate::{Error, Result};

pub struct Network {
    pub ports: Ports,
    relay: Arc<Relay>,
    folder: WorkspaceDir,
    /// The rules that it was created with. Locked during a reload, so that older rules never replace newer ones.
    created_with: Mutex<Rules>,
    listeners: Vec<Listener>,
    log: Arc<Mutex<Option<Log>>>,
}

impl Network {
    /// Binds the published ports. Returns the gateway's link too, if the guest has a network.
    pub fn open(
        folder: &WorkspaceDir,
        network_setup: NetworkSetup,
    ) -> Result<(Arc<Self>, Option<UnixDatagram>)> {
        let relay = Relay::new();
        let ports = Ports::open(relay.clone(), folder, network_setup.ports)?;
        let log = Arc::new(Mutex::new(Some(folder.decisions())));

        let shared_log = log.clone();
        // A full disk must not stop the traffic.
        let record = move |decision: &_| {
            let line = serde_json::to_vec(&Decision::of(decision)).unwrap_or_default();
            if let Some(log) = shared_log.lock().as_mut() {
                let _ = log.append_line(&line);
            }
        };
        let serve = |settings| {
            let proxies = Proxies::from_env().map_err(|error| Error::from(&error))?;
            relay.serve_gateway(settings, proxies, record).cannot("start the network")
        };
        let link = network_setup.gateway.map(serve).transpose()?;

        let network = Self {
            ports,
            relay,
            folder: folder.clone(),
            created_with: Mutex::new(network_setup.rules),
            listeners: network_setup.listeners,
            log,
        };
        // This process may hold secrets, which a core dump would put on a disk.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        Ok((Arc::new(network), link))
    }

    pub fn reload_rules(&self) -> Result<()> {
        let created_with = self.created_with.lock();
        let rules = self.folder.rules(&created_with)?;
        self.relay.set_rules(rules);
        Ok(())
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.relay.set_cut(is_cut);
    }

    /// A new command reports the denials that are logged while it runs, so none of its own may count as a repeat.
    pub fn forget_recent_denials(&self) {
        self.relay.forget_recent_denials();
    }

    /// Whether a connection is open, or there has been traffic since the last call.
    pub fn was_used(&self) -> bool {
        self.relay.was_used()
    }

    /// Takes pairs of a placeholder and its new value.
    pub fn replace_secrets(&self, values: &[(String, String)]) {
        self.relay.replace_secrets(values);
    }

    pub fn vsock_ports(&self) -> Vec<u32> {
        self.listeners.iter().map(|listener| listener.port).collect()
    }

    pub fn call(&self, port: u32, answer: impl FnOnce(Option<UnixStream>) + Send + 'static) {
        match self.listeners.iter().find(|listener| listener.port == port) {
            Some(listener) => self.relay.call(listener.target.clone(), answer),
            None => answer(None),
        }
    }

    /// Frees the ports. Nothing is written in the workspace's folder after this.
    pub fn close(&self) {
        self.ports.close();
        self.relay.stop();
        self.log.lock().take();
    }
}
