//! Asking the host's resolver, or the servers that stand in for it.
//!
//! A question is built afresh from a name and a type, so nothing else of the guest's leaves with it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use dns_lookup::LookupErrorKind;
use hickory_proto::op::{Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{self, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;

use super::PORT;
use crate::rules::Name;

/// The most questions that are out at once.
const MAX_ASKING: usize = 32;

const PATIENCE: Duration = Duration::from_secs(2);
const ROUNDS: usize = 2;

pub type Answer<T> = Result<Vec<T>, ResponseCode>;

pub struct Upstream {
    servers: Vec<SocketAddr>,
    turns: Arc<Semaphore>,
}

impl Upstream {
    /// With no `servers`, the host's own settings are read for each question, so a VPN's apply as
    /// soon as it starts.
    pub fn new(servers: Vec<SocketAddr>) -> Self {
        Self { servers, turns: Arc::new(Semaphore::new(MAX_ASKING)) }
    }

    pub async fn addresses(&self, name: &Name) -> Answer<IpAddr> {
        if self.servers.is_empty() {
            let (name, turn) = (name.clone(), self.turns.clone().acquire_owned().await);
            let look_up =
                move || (dns_lookup::lookup_host(name.as_str()).map(Iterator::collect), drop(turn)).0;
            let found = tokio::task::spawn_blocking(look_up).await.map_err(|_| ResponseCode::ServFail)?;
            return found.or_else(|error| match error.kind() {
                LookupErrorKind::NoData => Ok(Vec::new()),
                LookupErrorKind::NoName => Err(ResponseCode::NXDomain),
                _ => Err(ResponseCode::ServFail),
            });
        }
        for kind in [RecordType::A, RecordType::AAAA] {
            let found: Vec<_> =
                self.records(name, kind).await?.iter().filter_map(|record| record.data.ip_addr()).collect();
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    pub async fn records(&self, name: &Name, kind: RecordType) -> Answer<Record> {
        let _turn = self.turns.acquire().await;
        let mut question = Message::query();
        question.metadata.recursion_desired = true;
        question.add_query(Query::query(
            rr::Name::from_ascii(format!("{name}.")).map_err(|_| ResponseCode::NXDomain)?,
            kind,
        ));
        let servers = if self.servers.is_empty() { hosts_servers() } else { self.servers.clone() };
        for server in servers.repeat(ROUNDS) {
            let Ok(Ok(reply)) = tokio::time::timeout(PATIENCE, ask(server, &question)).await else {
                continue;
            };
            match reply.metadata.response_code {
                ResponseCode::NoError => return Ok(reply.answers),
                ResponseCode::NXDomain => return Err(ResponseCode::NXDomain),
                _ => {}
            }
        }
        Err(ResponseCode::ServFail)
    }
}

fn hosts_servers() -> Vec<SocketAddr> {
    let (config, _) =
        resolv_conf::Config::parse_with_errors(&std::fs::read("/etc/resolv.conf").unwrap_or_default());
    config.get_nameservers_or_local().into_iter().map(|server| (IpAddr::from(server), PORT).into()).collect()
}

async fn ask(server: SocketAddr, question: &Message) -> io::Result<Message> {
    let answers = |reply: &Message| {
        (reply.metadata.id, reply.metadata.message_type) == (question.metadata.id, MessageType::Response)
            && reply.queries == question.queries
    };
    let (bytes, socket) =
        (question.to_vec().map_err(io::Error::other)?, crate::relay::udp::connected(server)?);
    socket.send(&bytes).await?;
    loop {
        let mut reply = Vec::with_capacity(4096);
        socket.recv_buf(&mut reply).await?;
        match Message::from_vec(&reply).ok().filter(answers) {
            Some(reply) if reply.metadata.truncation => break,
            Some(reply) => return Ok(reply),
            None => {}
        }
    }
    let mut stream = tokio::net::TcpStream::connect(server).await?;
    write_message(&mut stream, &bytes).await?;
    Message::from_vec(&read_message(&mut stream).await?)
        .ok()
        .filter(answers)
        .ok_or(io::ErrorKind::InvalidData.into())
}

/// Over TCP a message follows its length (RFC 1035, section 4.2.2).
pub async fn read_message(stream: &mut (impl AsyncReadExt + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub async fn write_message(stream: &mut (impl AsyncWriteExt + Unpin), message: &[u8]) -> io::Result<()> {
    let len = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&len.to_be_bytes(), message].concat()).await
}
