//! The table of TCP connections, and the queue of those that have work.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::{Duration, Instant};

use devices::Readiness;
use devices::net::Port;
use serde::{Deserialize, Serialize};

use super::connection::{Connection, Status};
use super::socket_pool::SocketPool;
use super::stack::Stack;
use crate::MAX_CONNECTIONS;
use crate::link::{self, Ends, Id, ToRelay};

/// How long a SYN waits for the relay's answer, which can be lost if the link is full. It is longer than the
/// relay's own connect timeout.
const RELAY_TIMEOUT: Duration = Duration::from_secs(45);

/// An IP header and a TCP header, each with all its options. A longer SYN is refused.
const MAX_SYN: usize = 120;

struct Entry {
    ends: Ends,
    stage: Stage,
    deadline: Option<Instant>,
    is_queued: bool,
}

enum Stage {
    /// The guest's SYN is held until the relay answers, so that a refusal reaches the guest as a refused
    /// connection.
    Connecting(Vec<u8>),
    Open(Connection),
}

#[derive(Default)]
pub struct Table {
    entries: HashMap<Id, Entry>,
    ids: HashMap<Ends, Id>,
    last_id: Id,
    last_port: Id,
    /// Connections that may have work.
    queue: VecDeque<Id>,
    socket_pool: SocketPool,
    /// Connections from before a snapshot, which the guest has yet to be told are gone.
    stale: Vec<Ends>,
    /// The earliest deadline of any connection since this was last taken.
    pub next_deadline: Option<Instant>,
}

/// This is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    last_port: u16,
    connections: Vec<Ends>,
}

/// The parts of the gateway through which the table sends packets and messages.
pub struct GatewayIo<'a, 'p, 'c> {
    pub stack: &'a mut Stack,
    pub link: &'a UnixDatagram,
    pub port: &'a mut Port<'p, 'c>,
}

impl Table {
    pub fn save(&self) -> Snapshot {
        let connections = self.ids.keys().chain(&self.stale).take(MAX_CONNECTIONS).copied().collect();
        Snapshot { last_port: self.last_port.try_into().unwrap_or(0), connections }
    }

    pub fn restore(&mut self, snapshot: Snapshot) {
        self.last_port = snapshot.last_port.into();
        self.stale = snapshot.connections;
    }

    pub fn segment(
        &mut self,
        ends: Ends,
        is_syn: bool,
        packet: &[u8],
        gateway: &mut GatewayIo<'_, '_, '_>,
    ) -> io::Result<()> {
        let known = self.ids.get(&ends).and_then(|id| Some((*id, &mut self.entries.get_mut(id)?.stage)));
        match known {
            Some((id, Stage::Open(connection))) if !is_syn || connection.is_opening() => {
                let was_calling = connection.is_calling();
                connection.receive(packet, gateway.stack, gateway.port);
                if was_calling && !connection.is_calling() && !connection.is_refused() {
                    link::send(gateway.link, &ToRelay::Accepted(id), &[], None)?;
                }
                self.wake(id);
                return Ok(());
            }
            Some((_, Stage::Connecting(syn))) if !is_syn || syn.get(20..28) == packet.get(20..28) => {
                return Ok(());
            }
            // The guest has forgotten that connection, and is using its port again.
            Some((id, _)) => self.remove(id, true, gateway)?,
            None => {}
        }

        let is_full = is_syn && self.entries.len() >= MAX_CONNECTIONS;
        if is_full {
            link::send(gateway.link, &ToRelay::Crowded(ends.peer), &[], None)?;
        }
        if !is_syn || packet.len() > MAX_SYN || is_full {
            gateway.stack.refuse(packet, gateway.port);
            return Ok(());
        }

        let id = link::next_id(&mut self.last_id, link::GATEWAYS_IDS, |id| self.entries.contains_key(id));
        self.insert(id, ends, Stage::Connecting(packet.to_vec()), Some(Instant::now() + RELAY_TIMEOUT));
        link::send(gateway.link, &ToRelay::Connect(id, ends.peer), &[], None)
    }

    /// Handles the relay's `Connected`. `stream` is `None` if this process had no descriptor to spare for it.
    pub fn connected(
        &mut self,
        id: Id,
        stream: Option<OwnedFd>,
        gateway: &mut GatewayIo<'_, '_, '_>,
    ) -> io::Result<()> {
        let Some(Entry { ends, stage: stage @ Stage::Connecting(_), .. }) = self.entries.get_mut(&id) else {
            return Ok(());
        };
        let Some(stream) = watched(id, stream, gateway) else { return self.remove(id, true, gateway) };
        let mut socket = self.socket_pool.take();
        // A socket that cannot listen stays closed, which reads as a reset.
        let _ = socket.listen(ends.peer);
        if let Stage::Connecting(syn) = std::mem::replace(stage, Stage::Open(Connection::new(socket, stream)))
            && let Stage::Open(connection) = stage
        {
            connection.receive(&syn, gateway.stack, gateway.port);
        }
        self.wake(id);
        Ok(())
    }

    pub fn incoming(
        &mut self,
        id: Id,
        guest_port: u16,
        stream: Option<OwnedFd>,
        gateway: &mut GatewayIo<'_, '_, '_>,
    ) -> io::Result<()> {
        if self.entries.contains_key(&id) {
            return Ok(());
        }
        let Some(stream) = watched(id, stream.filter(|_| self.entries.len() < MAX_CONNECTIONS), gateway)
        else {
            return link::send(gateway.link, &ToRelay::Broken(id), &[], None);
        };
        let ends = Ends::for_inbound(&mut self.last_port, guest_port, |ends| self.ids.contains_key(ends));
        let mut socket = self.socket_pool.take();
        gateway.stack.connect(&mut socket, ends);
        self.insert(id, ends, Stage::Open(Connection::new(socket, stream)), None);
        self.wake(id);
        Ok(())
    }

    pub fn broken(&mut self, id: Id, gateway: &mut GatewayIo<'_, '_, '_>) -> io::Result<()> {
        let Some(Entry { stage: Stage::Open(connection), .. }) = self.entries.get_mut(&id) else {
            return self.remove(id, false, gateway);
        };
        connection.host_reset();
        self.wake(id);
        Ok(())
    }

    pub fn ready(&mut self, id: Id, readiness: Readiness) {
        if let Some(Entry { stage: Stage::Open(connection), .. }) = self.entries.get_mut(&id) {
            connection.host_ready(readiness);
            self.wake(id);
        }
    }

    /// Queues the connections whose deadlines have passed.
    pub fn wake_due(&mut self, now: Instant) {
        for (id, entry) in &mut self.entries {
            if entry.deadline.is_some_and(|deadline| deadline <= now)
                && !std::mem::replace(&mut entry.is_queued, true)
            {
                self.queue.push_back(*id);
            }
            self.next_deadline = earlier(self.next_deadline, entry.deadline.filter(|_| !entry.is_queued));
        }
    }

    /// Serves the queued connections, for as long as the guest has room for frames.
    pub fn serve(&mut self, gateway: &mut GatewayIo<'_, '_, '_>) -> io::Result<()> {
        // The guest accepts a reset only with the exact sequence number that it expects. A SYN makes it send
        // a challenge ACK with that number (RFC 5961, section 4), which is then reset like any stray segment.
        while let Some(ends) = self.stale.pop_if(|_| !gateway.port.is_congested()) {
            gateway.stack.send_syn(ends, gateway.port);
        }

        while let Some(id) = self.queue.pop_front_if(|_| !gateway.port.is_congested()) {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.is_queued = false;
            let finish = || link::send(gateway.link, &ToRelay::Finished(id), &[], None);
            let status = match &mut entry.stage {
                Stage::Open(connection) => connection.serve(gateway.stack, gateway.port, finish),
                Stage::Connecting(_) => Status::Broken,
            };
            match status {
                Status::Waiting(_) if gateway.port.is_congested() => self.wake(id),
                Status::Waiting(deadline) => {
                    entry.deadline = deadline;
                    self.next_deadline = earlier(self.next_deadline, deadline);
                }
                Status::Ended => self.remove(id, false, gateway)?,
                Status::Broken => self.remove(id, true, gateway)?,
            }
        }
        Ok(())
    }

    fn wake(&mut self, id: Id) {
        if self.entries.get_mut(&id).is_some_and(|entry| !std::mem::replace(&mut entry.is_queued, true)) {
            self.queue.push_back(id);
        }
    }

    fn insert(&mut self, id: Id, ends: Ends, stage: Stage, deadline: Option<Instant>) {
        self.ids.insert(ends, id);
        self.entries.insert(id, Entry { ends, stage, deadline, is_queued: false });
        self.next_deadline = earlier(self.next_deadline, deadline);
    }

    fn remove(&mut self, id: Id, tell_relay: bool, gateway: &mut GatewayIo<'_, '_, '_>) -> io::Result<()> {
        let Some(entry) = self.entries.remove(&id) else { return Ok(()) };
        self.ids.remove(&entry.ends);
        if entry.is_queued {
            self.queue.retain(|waiting| *waiting != id);
        }
        if tell_relay {
            link::send(gateway.link, &ToRelay::Broken(id), &[], None)?;
        }
        match entry.stage {
            Stage::Connecting(syn) => gateway.stack.refuse(&syn, gateway.port),
            Stage::Open(connection) => {
                gateway.port.context.unwatch(connection.stream.as_fd());
                self.socket_pool.release(connection.into_socket());
            }
        }
        Ok(())
    }
}

fn watched(id: Id, stream: Option<OwnedFd>, gateway: &mut GatewayIo<'_, '_, '_>) -> Option<UnixStream> {
    stream.filter(|stream| gateway.port.context.watch(stream, id).is_ok()).map(Into::into)
}

fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}
