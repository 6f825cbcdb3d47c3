//! The guest's DNS server. It answers on port 53 of every address, so no query can bypass it.

mod address_map;
mod upstream;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::address_map::AddressMap;
use self::upstream::{Answer, Upstream, read_message, write_message};
use super::connection_slot::ConnectionSlot;
use super::dispatcher::Dispatcher;
use super::{Decision, host_address, proxy};
use crate::link::{Ends, ToGateway};
use crate::rules::{Name, Reserved};
use crate::{GATEWAY, GUEST, HOST_NAME};

pub const PORT: u16 = 53;

/// The most UDP queries that may be pending at once. Past it, new ones are dropped.
const MAX_PENDING: usize = 1024;
const MAX_QUERY_LEN: usize = 1024;

/// With at most this many addresses, an answer fits the 512 bytes that every client accepts.
const MAX_ADDRESSES: usize = 12;
const TTL_SECONDS: u32 = 30;

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Behind a proxy there may be no name server, and the guest gives up after 5 s.
pub const TIMEOUT_BEHIND_PROXY: Duration = Duration::from_secs(3);

pub struct Resolver {
    upstream: Upstream,
    address_map: Mutex<AddressMap>,
    pending: Arc<Semaphore>,
}

impl Resolver {
    pub fn new(servers: Vec<SocketAddr>) -> Self {
        Self {
            upstream: Upstream::new(servers),
            address_map: Mutex::default(),
            pending: Arc::new(Semaphore::new(MAX_PENDING)),
        }
    }

    pub fn reverse_lookup(&self, given: Ipv4Addr) -> (Option<IpAddr>, Vec<Name>) {
        self.address_map.lock().reverse_lookup(given)
    }
}

pub fn serve_datagram(dispatcher: &Arc<Dispatcher>, ends: Ends, question: &[u8]) {
    let (Ok(permit), Some(question)) =
        (dispatcher.resolver.pending.clone().try_acquire_owned(), parse(question))
    else {
        return;
    };
    let dispatcher = dispatcher.clone();
    tokio::spawn(async move {
        let _permit = permit;
        let reply = answer(&dispatcher, &question).await;
        let fits = |bytes: &Vec<u8>| bytes.len() <= usize::from(question.max_payload()).min(4096);
        let bytes = reply.to_vec().ok().filter(fits).or_else(|| reply.truncate().to_vec().ok())?;
        dispatcher.send(&ToGateway::Datagram(ends), &bytes, None).await.ok()
    });
}

pub async fn serve_stream(slot: ConnectionSlot) {
    let serve = async {
        let mut guest = slot.open(ToGateway::Connected(slot.id)).await?;
        while let Ok(Ok(question)) = tokio::time::timeout(IDLE_TIMEOUT, read_message(&mut guest)).await {
            let reply = answer(&slot.dispatcher, &parse(&question).ok_or(io::ErrorKind::InvalidData)?).await;
            write_message(&mut guest, &reply.to_vec().map_err(io::Error::other)?).await?;
        }
        Ok(())
    };
    let outcome = slot.run_until_aborted(serve).await;
    slot.close(outcome, None, None).await;
}

fn parse(bytes: &[u8]) -> Option<Message> {
    if bytes.len() > MAX_QUERY_LEN {
        return None;
    }
    let message = Message::from_vec(bytes).ok()?;
    (message.metadata.message_type == MessageType::Query && message.queries.len() == 1).then_some(message)
}

async fn answer(dispatcher: &Dispatcher, question: &Message) -> Message {
    let mut reply = Message::response(question.metadata.id, question.metadata.op_code);
    reply.metadata.recursion_desired = question.metadata.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.queries = question.queries.clone();

    let records = match &question.queries[..] {
        [query] if question.metadata.op_code == OpCode::Query && query.query_class == DNSClass::IN => {
            look_up(dispatcher, query).await
        }
        _ => Err(ResponseCode::NotImp),
    };
    match records {
        Ok(records) => reply.answers = records,
        Err(code) => reply.metadata.response_code = code,
    }
    reply
}

async fn look_up(dispatcher: &Dispatcher, query: &Query) -> Answer<Record> {
    // Reverse lookups would name the machines on the host's networks.
    let is_reverse = |name: &Name| name.is_within("in-addr.arpa") || name.is_within("ip6.arpa");
    let name = match query.name.to_ascii().parse::<Name>() {
        Ok(name) if !is_reverse(&name) => name,
        _ => return Err(ResponseCode::NXDomain),
    };
    let kind = query.query_type;
    let record =
        |address: Ipv4Addr| Record::from_rdata(query.name.clone(), TTL_SECONDS, RData::A(address.into()));
    if name.as_str() == HOST_NAME {
        return Ok(Vec::from_iter((kind == RecordType::A).then(|| record(GATEWAY))));
    }

    let outcome = dispatcher.rules.borrow().judge_lookup(&name);
    // These types get an empty answer. The guest has no IPv6, and the other types would reveal addresses that
    // were not checked, hide the TLS server name, or list a zone.
    let is_suppressed = [
        RecordType::AAAA,
        RecordType::HTTPS,
        RecordType::SVCB,
        RecordType::ANY,
        RecordType::AXFR,
        RecordType::IXFR,
    ]
    .contains(&kind);
    let is_denied = outcome.is_err();
    if is_denied || !is_suppressed {
        dispatcher.record(Decision {
            protocol: "dns",
            host: name.to_string(),
            address: None,
            port: PORT,
            outcome,
        });
    }

    let lookup = async {
        match kind {
            _ if is_suppressed => Ok(Vec::new()),
            RecordType::A => {
                Ok(addresses_for_guest(dispatcher, &name).await?.into_iter().map(record).collect())
            }
            _ => dispatcher.resolver.upstream.records(&name, kind).await,
        }
    };
    // The rules may change while the query is queued.
    let mut rules = dispatcher.rules.clone();
    let denied =
        async { rules.wait_for(|rules| is_denied || rules.judge_lookup(&name).is_err()).await.map(drop) };
    tokio::select! {
        biased;
        _ = denied => Err(ResponseCode::NXDomain),
        answer = lookup => answer,
    }
}

/// Every address that the host finds for `name`.
pub async fn real_addresses(dispatcher: &Dispatcher, name: &Name, timeout: Duration) -> Answer<IpAddr> {
    // The host's search list could expand a name that the rules allowed into one that they never checked.
    let may_search = !dispatcher.rules.borrow().locked && !dispatcher.rules.borrow().denies_names();
    let found = dispatcher.resolver.upstream.addresses(name, may_search, timeout).await?;
    Ok(found.into_iter().map(|address| address.to_canonical()).collect())
}

/// Whether the proxy may be asked for a name that the host could not resolve. A refusal is recorded.
fn may_leave_to_proxy(dispatcher: &Dispatcher, name: &Name) -> bool {
    let denial =
        dispatcher.rules.borrow().judge_unresolved(name).err().filter(|_| !dispatcher.proxies.are_trusted());
    let Some(denial) = denial else { return true };
    let outcome = Err(denial);
    dispatcher.record(Decision {
        protocol: "dns",
        host: name.to_string(),
        address: None,
        port: PORT,
        outcome,
    });
    false
}

/// The real addresses if the guest could use any, and otherwise synthetic addresses that map to them.
async fn addresses_for_guest(dispatcher: &Dispatcher, name: &Name) -> Answer<Ipv4Addr> {
    // The address that a proxy resolves cannot be checked, so names that are clearly private are kept from
    // it.
    let proxy_may_resolve = proxy::could_resolve(&dispatcher.proxies, name)
        && (!name.is_local() || dispatcher.rules.borrow().name_exactly(name));
    let timeout = if proxy_may_resolve { TIMEOUT_BEHIND_PROXY } else { Duration::MAX };
    let mut real = match real_addresses(dispatcher, name, timeout).await {
        Err(_) if proxy_may_resolve && may_leave_to_proxy(dispatcher, name) => vec![None],
        found => found?.into_iter().map(Some).collect(),
    };
    real.sort_by_key(|address| address.is_some_and(|address| address.is_ipv6()));
    real.dedup();
    real.truncate(MAX_ADDRESSES);

    let usable = |real: &Option<IpAddr>| {
        let Some(IpAddr::V4(address)) = *real else { return None };
        let is_open = |range| dispatcher.rules.borrow().opens_on_any_port(name, address.into(), range);
        let is_routed =
            !(address.is_loopback() || address.is_unspecified() || [GUEST, GATEWAY].contains(&address));
        (is_routed && Reserved::of(address.into(), host_address::is_own).is_none_or(is_open))
            .then_some((address, *real))
    };
    let mut given: Vec<_> = real.iter().filter_map(usable).collect();
    if given.is_empty() {
        given = real.iter().map(|real| (address_map::synthetic_address(name, *real), *real)).collect();
    }

    let mut address_map = dispatcher.resolver.address_map.lock();
    for (given, real) in &given {
        address_map.insert(*given, *real, name);
    }
    Ok(given.into_iter().map(|(given, _)| given).collect())
}
