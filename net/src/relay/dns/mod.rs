//! The guest's name server. It answers on port 53 of every address, so no question gets past it.

mod book;
mod upstream;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::book::Book;
use self::upstream::{Answer, Upstream, read_message, write_message};
use super::hub::Hub;
use super::ticket::Ticket;
use super::{Decision, local, proxy};
use crate::link::{Ends, ToGateway};
use crate::rules::{Name, Reserved};
use crate::{GATEWAY, GUEST, HOST_NAME};

pub const PORT: u16 = 53;

/// The most questions over UDP that wait for their answers. Past it, new ones are dropped.
const MAX_WAITING: usize = 1024;
const MAX_QUESTION: usize = 1024;

/// With this many, an answer fits the 512 bytes that any client takes.
const MAX_ADDRESSES: usize = 12;
const TTL_SECONDS: u32 = 30;

const IDLE: Duration = Duration::from_secs(30);

/// Behind a proxy there may be no name server, and the guest gives up after 5 s.
pub const TIMEOUT_BEHIND_PROXY: Duration = Duration::from_secs(3);

pub struct Resolver {
    upstream: Upstream,
    book: Mutex<Book>,
    waiting: Arc<Semaphore>,
}

impl Resolver {
    pub fn new(servers: Vec<SocketAddr>) -> Self {
        Self {
            upstream: Upstream::new(servers),
            book: Mutex::default(),
            waiting: Arc::new(Semaphore::new(MAX_WAITING)),
        }
    }

    pub fn meaning_of(&self, given: Ipv4Addr) -> (Option<IpAddr>, Vec<Name>) {
        self.book.lock().meaning_of(given)
    }
}

pub fn serve_datagram(hub: &Arc<Hub>, ends: Ends, question: &[u8]) {
    let (Ok(place), Some(question)) = (hub.resolver.waiting.clone().try_acquire_owned(), parse(question))
    else {
        return;
    };
    let hub = hub.clone();
    tokio::spawn(async move {
        let (_place, reply) = (place, answer(&hub, &question).await);
        let fits = |bytes: &Vec<u8>| bytes.len() <= usize::from(question.max_payload()).min(4096);
        let bytes = reply.to_vec().ok().filter(fits).or_else(|| reply.truncate().to_vec().ok())?;
        hub.send(&ToGateway::Datagram(ends), &bytes, None).await.ok()
    });
}

pub async fn serve_stream(ticket: Ticket) {
    let serve = async {
        let mut guest = ticket.open(ToGateway::Connected(ticket.id)).await?;
        while let Ok(Ok(question)) = tokio::time::timeout(IDLE, read_message(&mut guest)).await {
            let reply = answer(&ticket.hub, &parse(&question).ok_or(io::ErrorKind::InvalidData)?).await;
            write_message(&mut guest, &reply.to_vec().map_err(io::Error::other)?).await?;
        }
        Ok(())
    };
    let outcome = ticket.attend(serve).await;
    ticket.close(outcome, None, None).await;
}

fn parse(bytes: &[u8]) -> Option<Message> {
    let message = (bytes.len() <= MAX_QUESTION).then(|| Message::from_vec(bytes).ok())??;
    (message.metadata.message_type == MessageType::Query && message.queries.len() == 1).then_some(message)
}

async fn answer(hub: &Hub, question: &Message) -> Message {
    let mut reply = Message::response(question.metadata.id, question.metadata.op_code);
    (reply.metadata.recursion_desired, reply.metadata.recursion_available) =
        (question.metadata.recursion_desired, true);
    reply.queries = question.queries.clone();
    let records = match &question.queries[..] {
        [query] if question.metadata.op_code == OpCode::Query && query.query_class == DNSClass::IN => {
            look_up(hub, query).await
        }
        _ => Err(ResponseCode::NotImp),
    };
    match records {
        Ok(records) => reply.answers = records,
        Err(code) => reply.metadata.response_code = code,
    }
    reply
}

async fn look_up(hub: &Hub, query: &Query) -> Answer<Record> {
    // Reverse lookups would name the machines on the host's networks.
    let name = query
        .name
        .to_ascii()
        .parse::<Name>()
        .ok()
        .filter(|name| !name.is_within("in-addr.arpa") && !name.is_within("ip6.arpa"));
    let (name, kind) = (name.ok_or(ResponseCode::NXDomain)?, query.query_type);
    let record =
        |address: Ipv4Addr| Record::from_rdata(query.name.clone(), TTL_SECONDS, RData::A(address.into()));
    if name.as_str() == HOST_NAME {
        return Ok(Vec::from_iter((kind == RecordType::A).then(|| record(GATEWAY))));
    }
    let outcome = hub.rules.borrow().judge_lookup(&name);
    // The guest has no IPv6. The other kinds give addresses unseen, hide the TLS server name, or list a zone.
    let is_unasked = [
        RecordType::AAAA,
        RecordType::HTTPS,
        RecordType::SVCB,
        RecordType::ANY,
        RecordType::AXFR,
        RecordType::IXFR,
    ]
    .contains(&kind);
    let is_denied = outcome.is_err();
    if is_denied || !is_unasked {
        hub.record(Decision { protocol: "dns", host: name.to_string(), address: None, port: PORT, outcome });
    }
    let asking = async {
        match kind {
            _ if is_unasked => Ok(Vec::new()),
            RecordType::A => Ok(addresses_for_guest(hub, &name).await?.into_iter().map(record).collect()),
            _ => hub.resolver.upstream.records(&name, kind).await,
        }
    };
    // New rules may come while it waits for its turn.
    let mut rules = hub.rules.clone();
    let denied =
        async { rules.wait_for(|rules| is_denied || rules.judge_lookup(&name).is_err()).await.map(drop) };
    tokio::select! {
        biased;
        _ = denied => Err(ResponseCode::NXDomain),
        answer = asking => answer,
    }
}

/// Every address that the host finds for `name`.
pub async fn real_addresses(hub: &Hub, name: &Name, patience: Duration) -> Answer<IpAddr> {
    // The host's search list would turn a name that the rules have judged into one that they have not.
    let may_search = !hub.rules.borrow().locked && !hub.rules.borrow().denies_names();
    let found = hub.resolver.upstream.addresses(name, may_search, patience).await?;
    Ok(found.into_iter().map(|address| address.to_canonical()).collect())
}

/// Whether the proxy may be asked for a name that the host could not resolve. A refusal is recorded.
fn may_leave_to_proxy(hub: &Hub, name: &Name) -> bool {
    let denial = hub.rules.borrow().judge_unresolved(name).err().filter(|_| !hub.proxies.are_trusted());
    let may = denial.is_none();
    if let Some(outcome) = denial.map(Err) {
        hub.record(Decision { protocol: "dns", host: name.to_string(), address: None, port: PORT, outcome });
    }
    may
}

/// The real addresses if the guest could use any, and otherwise stand-ins for them.
async fn addresses_for_guest(hub: &Hub, name: &Name) -> Answer<Ipv4Addr> {
    // Nobody can check where a proxy goes, so it is not asked for what is surely private.
    let proxy_may_resolve = proxy::could_resolve(&hub.proxies, name)
        && (!name.is_local() || hub.rules.borrow().name_exactly(name));
    let patience = if proxy_may_resolve { TIMEOUT_BEHIND_PROXY } else { Duration::MAX };
    let mut real = match real_addresses(hub, name, patience).await {
        Err(_) if proxy_may_resolve && may_leave_to_proxy(hub, name) => vec![None],
        found => found?.into_iter().map(Some).collect(),
    };
    real.sort_by_key(|address| address.is_some_and(|address| address.is_ipv6()));
    real.dedup();
    real.truncate(MAX_ADDRESSES);

    let usable = |real: &Option<IpAddr>| {
        let Some(IpAddr::V4(address)) = *real else { return None };
        let is_open = |range| hub.rules.borrow().open_somehow(name, address.into(), range);
        let is_routed =
            !(address.is_loopback() || address.is_unspecified() || [GUEST, GATEWAY].contains(&address));
        (is_routed && Reserved::of(address.into(), local::is_own).is_none_or(is_open))
            .then_some((address, *real))
    };
    let mut given: Vec<_> = real.iter().filter_map(usable).collect();
    if given.is_empty() {
        given = real.iter().map(|real| (book::stand_in(name, *real), *real)).collect();
    }
    let mut book = hub.resolver.book.lock();
    Ok(given.into_iter().map(|(given, real)| (book.note(given, real, name), given).1).collect())
}
