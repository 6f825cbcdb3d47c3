//! Queries the host's resolver, or the DNS servers that were configured instead.
//!
//! Each query is rebuilt from a name and a record type, so no other data from the guest leaves the host.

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

/// The most queries in flight at once.
const MAX_IN_FLIGHT: usize = 32;

const TIMEOUT: Duration = Duration::from_secs(2);
const ROUNDS: usize = 2;

pub type Answer<T> = Result<Vec<T>, ResponseCode>;

pub struct Upstream {
    servers: Vec<SocketAddr>,
    permits: Arc<Semaphore>,
}

impl Upstream {
    /// With no `servers`, the host's settings are read for each query, so a VPN's settings apply as soon as
    /// it starts.
    pub fn new(servers: Vec<SocketAddr>) -> Self {
        Self { servers, permits: Arc::new(Semaphore::new(MAX_IN_FLIGHT)) }
    }

    /// Resolves `name`. The `timeout` does not include the wait for a permit.
    pub async fn addresses(&self, name: &Name, may_search: bool, timeout: Duration) -> Answer<IpAddr> {
        let permit = self.permits.clone().acquire_owned().await;
        let lookup = async {
            if !self.servers.is_empty() {
                let found = self.addresses_from_servers(name).await;
                drop(permit);
                return found;
            }
            let name = name.clone();
            let look_up = move || {
                let found = system_addresses(&name, may_search);
                drop(permit);
                found
            };
            tokio::task::spawn_blocking(look_up).await.unwrap_or(Err(ResponseCode::ServFail))
        };
        tokio::time::timeout(timeout, lookup).await.unwrap_or(Err(ResponseCode::ServFail))
    }

    async fn addresses_from_servers(&self, name: &Name) -> Answer<IpAddr> {
        for kind in [RecordType::A, RecordType::AAAA] {
            let records = self.query_servers(name, kind).await?;
            let found: Vec<_> = records.iter().filter_map(|record| record.data.ip_addr()).collect();
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    pub async fn records(&self, name: &Name, kind: RecordType) -> Answer<Record> {
        let _permit = self.permits.acquire().await;
        self.query_servers(name, kind).await
    }

    async fn query_servers(&self, name: &Name, kind: RecordType) -> Answer<Record> {
        let mut question = Message::query();
        question.metadata.recursion_desired = true;
        question.add_query(Query::query(
            rr::Name::from_ascii(format!("{name}.")).map_err(|_| ResponseCode::NXDomain)?,
            kind,
        ));

        let servers = if self.servers.is_empty() { system_servers() } else { self.servers.clone() };
        for server in servers.repeat(ROUNDS) {
            let Ok(Ok(reply)) = tokio::time::timeout(TIMEOUT, query_server(server, &question)).await else {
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

/// Resolves `name` with the system's resolver. A trailing dot disables the search list, but also
/// `/etc/hosts`, so in that case the file is read here.
fn system_addresses(name: &Name, may_search: bool) -> Answer<IpAddr> {
    let hosts = if may_search { Vec::new() } else { std::fs::read("/etc/hosts").unwrap_or_default() };
    let listed = find_in_hosts_file(&String::from_utf8_lossy(&hosts), name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    let found = dns_lookup::lookup_host(&format!("{name}{}", if may_search { "" } else { "." }));
    found.map(Iterator::collect).or_else(|error| match error.kind() {
        LookupErrorKind::NoData => Ok(Vec::new()),
        LookupErrorKind::NoName => Err(ResponseCode::NXDomain),
        _ => Err(ResponseCode::ServFail),
    })
}

fn find_in_hosts_file(hosts: &str, name: &Name) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        words.next()?.parse().ok().filter(|_| words.any(|word| word.eq_ignore_ascii_case(name.as_str())))
    };
    hosts.lines().filter_map(address).collect()
}

fn system_servers() -> Vec<SocketAddr> {
    let (config, _) =
        resolv_conf::Config::parse_with_errors(&std::fs::read("/etc/resolv.conf").unwrap_or_default());
    config.get_nameservers_or_local().into_iter().map(|server| (IpAddr::from(server), PORT).into()).collect()
}

async fn query_server(server: SocketAddr, question: &Message) -> io::Result<Message> {
    let matches_query = |reply: &Message| {
        (reply.metadata.id, reply.metadata.message_type) == (question.metadata.id, MessageType::Response)
            && reply.queries == question.queries
    };

    let bytes = question.to_vec().map_err(io::Error::other)?;
    let socket = crate::relay::udp::connected(server)?;
    socket.send(&bytes).await?;
    loop {
        let mut reply = Vec::with_capacity(4096);
        socket.recv_buf(&mut reply).await?;
        match Message::from_vec(&reply).ok().filter(matches_query) {
            Some(reply) if reply.metadata.truncation => break,
            Some(reply) => return Ok(reply),
            None => {}
        }
    }

    let mut stream = tokio::net::TcpStream::connect(server).await?;
    write_message(&mut stream, &bytes).await?;
    Message::from_vec(&read_message(&mut stream).await?)
        .ok()
        .filter(matches_query)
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

#[cfg(test)]
mod tests {
    #[test]
    fn the_hosts_file_gives_every_address_of_a_name_or_an_alias() {
        let hosts = "# 1.1.1.1 db\r\n\n10.0.0.1\tbox DB\r\n10.0.0.2 db2 # db\n::1 db\ndb db\n";
        let found = super::find_in_hosts_file(hosts, &"db".parse().unwrap());
        assert_eq!(found.iter().map(ToString::to_string).collect::<Vec<_>>(), ["10.0.0.1", "::1"]);
    }
}
