//! The host's ports that a supervisor holds for its guest.

use std::io;
use std::sync::Arc;

use net::relay::{Forward, Published, Relay, Serving, Tunnel};
use parking_lot::Mutex;

use crate::error::Cannot;
use crate::state::{Port, WorkspaceDir};
use crate::vm::channel::Fd;
use crate::vm::messages::PortChange;
use crate::{Error, ErrorKind, Result};

pub struct Ports {
    relay: Arc<Relay>,
    folder: WorkspaceDir,
    /// `None` once the VM is ending.
    state: Mutex<Option<PortsState>>,
}

struct PortsState {
    bound: Vec<Bound>,
    /// Present while connections are taken. At other times they wait in the host's kernel.
    tunnel: Option<Tunnel>,
}

struct Bound {
    serving: Option<Serving>,
    port: Port,
    published: Published,
}

impl Ports {
    /// Binds each port that comes with no socket.
    pub fn open(relay: Arc<Relay>, folder: &WorkspaceDir, ports: Vec<(Port, Option<Fd>)>) -> Result<Self> {
        let given: Vec<_> = ports.iter().map(|(port, _)| *port).collect();
        let open = |(port, socket): (Port, Option<Fd>)| match socket {
            Some(Fd(socket)) => {
                Ok(Bound { serving: None, port, published: Published { forward: port.forward, socket } })
            }
            None => Bound::new(port),
        };
        let state = PortsState { bound: ports.into_iter().map(open).collect::<Result<_>>()?, tunnel: None };
        if state.list() != given {
            folder.write_ports(state.list())?;
        }
        Ok(Self { relay, folder: folder.clone(), state: Mutex::new(Some(state)) })
    }

    /// Starts taking connections, or with `None` stops. Returns the tunnel that was in use.
    pub fn serve(&self, tunnel: Option<Tunnel>) -> Result<Option<Tunnel>> {
        let Some(state) = &mut *self.state.lock() else { return Ok(None) };
        for bound in &mut state.bound {
            bound.serve(&self.relay, &tunnel)?;
        }
        Ok(std::mem::replace(&mut state.tunnel, tunnel))
    }

    /// Returns the port that was added or removed. If the change cannot be stored, it is not made.
    pub fn change(&self, change: PortChange) -> Result<Port> {
        let Some(state) = &mut *self.state.lock() else {
            return Err(Error::new(ErrorKind::Transient, "its VM is ending", "Try again."));
        };
        let (port, mut ports) = change.apply_to(state.list())?;
        if let PortChange::Remove(_) = change {
            self.folder.write_ports(ports)?;
            state.bound.retain(|bound| bound.port != port);
            return Ok(port);
        }

        let mut bound = Bound::new(port)?;
        bound.serve(&self.relay, &state.tunnel)?;
        let port = bound.port;
        ports.pop();
        ports.push(port);
        self.folder.write_ports(ports)?;
        state.bound.push(bound);
        Ok(port)
    }

    /// A copy of each port's socket.
    pub fn share(&self) -> Result<Vec<(Port, Fd)>> {
        let state = self.state.lock();
        let share = |bound: &Bound| Ok((bound.port, Fd(bound.published.socket.try_clone()?)));
        state
            .iter()
            .flat_map(|state| &state.bound)
            .map(share)
            .collect::<io::Result<_>>()
            .cannot("copy a socket")
    }

    /// Frees the ports.
    pub fn close(&self) {
        self.state.lock().take();
    }
}

impl PortsState {
    fn list(&self) -> Vec<Port> {
        self.bound.iter().map(|bound| bound.port).collect()
    }
}

impl Bound {
    /// A port that takes any keeps the number that it last had, if that is free.
    fn new(port: Port) -> Result<Self> {
        let published = match bind(&port.forward) {
            Err(_) if port.takes_any => bind(&port.requested()),
            bound => bound,
        }?;
        Ok(Self { serving: None, port: Port { forward: published.forward, ..port }, published })
    }

    fn serve(&mut self, relay: &Arc<Relay>, tunnel: &Option<Tunnel>) -> Result<()> {
        let serving = tunnel.clone().map(|tunnel| relay.serve_port(&self.published, tunnel));
        self.serving = serving.transpose().cannot("publish a port")?;
        Ok(())
    }
}

fn bind(forward: &Forward) -> Result<Published> {
    forward.bind().map_err(|error| {
        let action = format!("cannot publish the {} port {}", forward.protocol(), forward.host);
        let (kind, remedy) = match error.kind() {
            io::ErrorKind::AddrInUse => {
                (ErrorKind::Conflict, "Stop whatever has that port, or publish another.")
            }
            io::ErrorKind::PermissionDenied => (ErrorKind::PolicyDenied, "Publish a host port above 1023."),
            io::ErrorKind::AddrNotAvailable => {
                (ErrorKind::Permanent, "Give one of this host's own addresses.")
            }
            _ => return Error::io(action, &error),
        };
        Error::new(kind, format!("{action}: {error}"), remedy)
    })
}
