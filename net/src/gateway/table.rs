//! Every TCP connection, from its first segment to its last.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::time::{Duration, Instant};

use devices::Readiness;
use devices::net::Port;
use serde::{Deserialize, Serialize};

use super::buffers::Buffers;
use super::connection::{Connection, Fate};
use super::stack::Stack;
use crate::MAX_CONNECTIONS;
use crate::link::{self, Ends, Id, ToRelay};

/// Longer than the relay tries to connect for. Its refusal can be lost if the link is full.
const ANSWER_WITHIN: Duration = Duration::from_secs(45);

/// An IP header and a TCP header, each with all its options. A longer SYN is refused.
const MAX_SYN: usize = 120;

struct Entry {
    ends: Ends,
    stage: Stage,
    due: Option<Instant>,
    in_line: bool,
}

enum Stage {
    /// The guest's SYN waits, so that it can still be told of a refusal as one.
    Asked(Vec<u8>),
    Open(Connection),
}

#[derive(Default)]
pub struct Table {
    entries: HashMap<Id, Entry>,
    ids: HashMap<Ends, Id>,
    last_id: Id,
    last_port: Id,
    /// Connections that may have work.
    line: VecDeque<Id>,
    buffers: Buffers,
    /// Connections from before a snapshot, which the guest has yet to be told are gone.
    stale: Vec<Ends>,
    /// The soonest time that any connection has asked for, since this was last taken.
    pub soonest: Option<Instant>,
}

/// This is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    last_port: u16,
    connections: Vec<Ends>,
}

/// What the table works with.
pub struct Tools<'a, 'p, 'c> {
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
        (self.last_port, self.stale) = (snapshot.last_port.into(), snapshot.connections);
    }

    pub fn segment(
        &mut self,
        ends: Ends,
        opens: bool,
        packet: &[u8],
        tools: &mut Tools<'_, '_, '_>,
    ) -> io::Result<()> {
        let known = self.ids.get(&ends).and_then(|id| Some((*id, &mut self.entries.get_mut(id)?.stage)));
        match known {
            Some((id, Stage::Open(connection))) if !opens || connection.is_opening() => {
                connection.receive(packet, tools.stack, tools.port);
                self.wake(id);
                return Ok(());
            }
            Some((_, Stage::Asked(syn))) if !opens || syn.get(20..28) == packet.get(20..28) => return Ok(()),
            // The guest has forgotten that connection, and is using its port again.
            Some((id, _)) => self.remove(id, true, tools)?,
            None => {}
        }
        let is_crowded = opens && self.entries.len() >= MAX_CONNECTIONS;
        if is_crowded {
            link::send(tools.link, &ToRelay::Crowded(ends.peer), &[], None)?;
        }
        if !opens || packet.len() > MAX_SYN || is_crowded {
            tools.stack.refuse(packet, tools.port);
            return Ok(());
        }
        let id = link::next_id(&mut self.last_id, link::GATEWAYS_IDS, |id| self.entries.contains_key(id));
        self.insert(id, ends, Stage::Asked(packet.to_vec()), Some(Instant::now() + ANSWER_WITHIN));
        link::send(tools.link, &ToRelay::Connect(id, ends.peer), &[], None)
    }

    /// Without `stream`, this process had no descriptor to spare for it.
    pub fn connected(
        &mut self,
        id: Id,
        stream: Option<OwnedFd>,
        tools: &mut Tools<'_, '_, '_>,
    ) -> io::Result<()> {
        let Some(Entry { ends, stage: stage @ Stage::Asked(_), .. }) = self.entries.get_mut(&id) else {
            return Ok(());
        };
        let Some(stream) = watched(id, stream, tools) else { return self.remove(id, true, tools) };
        let mut socket = self.buffers.take();
        // A socket that cannot listen stays closed, which reads as a reset.
        let _ = socket.listen(ends.peer);
        if let Stage::Asked(syn) = std::mem::replace(stage, Stage::Open(Connection::new(socket, stream)))
            && let Stage::Open(connection) = stage
        {
            connection.receive(&syn, tools.stack, tools.port);
        }
        self.wake(id);
        Ok(())
    }

    pub fn incoming(
        &mut self,
        id: Id,
        guest_port: u16,
        stream: Option<OwnedFd>,
        tools: &mut Tools<'_, '_, '_>,
    ) {
        let has_room = self.entries.len() < MAX_CONNECTIONS && !self.entries.contains_key(&id);
        let Some(stream) = watched(id, stream.filter(|_| has_room), tools) else { return };
        let ends = Ends::for_caller(&mut self.last_port, guest_port, |ends| self.ids.contains_key(ends));
        let mut socket = self.buffers.take();
        tools.stack.connect(&mut socket, ends);
        self.insert(id, ends, Stage::Open(Connection::new(socket, stream)), None);
        self.wake(id);
    }

    pub fn broken(&mut self, id: Id, tools: &mut Tools<'_, '_, '_>) -> io::Result<()> {
        let Some(Entry { stage: Stage::Open(connection), .. }) = self.entries.get_mut(&id) else {
            return self.remove(id, false, tools);
        };
        connection.host_broke();
        self.wake(id);
        Ok(())
    }

    pub fn ready(&mut self, id: Id, readiness: Readiness) {
        if let Some(Entry { stage: Stage::Open(connection), .. }) = self.entries.get_mut(&id) {
            connection.host_ready(readiness);
            self.wake(id);
        }
    }

    /// Puts the connections whose time has come in line.
    pub fn wake_due(&mut self, now: Instant) {
        for (id, entry) in &mut self.entries {
            if entry.due.is_some_and(|due| due <= now) && !std::mem::replace(&mut entry.in_line, true) {
                self.line.push_back(*id);
            }
            self.soonest = sooner(self.soonest, entry.due.filter(|_| !entry.in_line));
        }
    }

    /// Gives the connections in line their turns, for as long as the guest has room.
    pub fn serve(&mut self, tools: &mut Tools<'_, '_, '_>) -> io::Result<()> {
        // A reset counts only with the very number that the guest expects. A SYN makes it say which
        // that is (RFC 5961, section 4), and what it says is refused like any stray segment.
        while let Some(ends) = self.stale.pop_if(|_| !tools.port.is_congested()) {
            tools.stack.knock(ends, tools.port);
        }
        while let Some(id) = self.line.pop_front_if(|_| !tools.port.is_congested()) {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.in_line = false;
            let finish = || link::send(tools.link, &ToRelay::Finished(id), &[], None);
            let fate = match &mut entry.stage {
                Stage::Open(connection) => connection.serve(tools.stack, tools.port, finish),
                Stage::Asked(_) => Fate::Broken,
            };
            match fate {
                Fate::Waits(_) if tools.port.is_congested() => self.wake(id),
                Fate::Waits(due) => (entry.due, self.soonest) = (due, sooner(self.soonest, due)),
                Fate::Ended => self.remove(id, false, tools)?,
                Fate::Broken => self.remove(id, true, tools)?,
            }
        }
        Ok(())
    }

    fn wake(&mut self, id: Id) {
        if self.entries.get_mut(&id).is_some_and(|entry| !std::mem::replace(&mut entry.in_line, true)) {
            self.line.push_back(id);
        }
    }

    fn insert(&mut self, id: Id, ends: Ends, stage: Stage, due: Option<Instant>) {
        self.ids.insert(ends, id);
        self.entries.insert(id, Entry { ends, stage, due, in_line: false });
        self.soonest = sooner(self.soonest, due);
    }

    fn remove(&mut self, id: Id, tell_relay: bool, tools: &mut Tools<'_, '_, '_>) -> io::Result<()> {
        let Some(entry) = self.entries.remove(&id) else { return Ok(()) };
        self.ids.remove(&entry.ends);
        if entry.in_line {
            self.line.retain(|waiting| *waiting != id);
        }
        if tell_relay {
            link::send(tools.link, &ToRelay::Broken(id), &[], None)?;
        }
        match entry.stage {
            Stage::Asked(syn) => tools.stack.refuse(&syn, tools.port),
            Stage::Open(connection) => {
                tools.port.context.unwatch(connection.stream.as_fd());
                self.buffers.give_back(connection.into_socket());
            }
        }
        Ok(())
    }
}

fn watched(id: Id, stream: Option<OwnedFd>, tools: &mut Tools<'_, '_, '_>) -> Option<UnixStream> {
    stream.filter(|stream| tools.port.context.watch(stream, id).is_ok()).map(Into::into)
}

fn sooner(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}
