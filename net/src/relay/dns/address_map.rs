//! Maps each address in a DNS answer to the guest back to its real address and its names.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr};

use crate::rules::Name;

/// Past these limits, the oldest entry is evicted, and the guest must look it up again.
const MAX_ADDRESSES: usize = 4096;
const MAX_NAMES_PER_ADDRESS: usize = 16;

#[derive(Default)]
pub struct AddressMap {
    entries: HashMap<Ipv4Addr, (Option<IpAddr>, Vec<Name>)>,
    order: VecDeque<Ipv4Addr>,
}

impl AddressMap {
    /// The real address behind `given`, and the names that resolved to it. The guest may also use an address
    /// that it never looked up, which maps to itself.
    pub fn reverse_lookup(&self, given: Ipv4Addr) -> (Option<IpAddr>, Vec<Name>) {
        self.entries.get(&given).cloned().unwrap_or((Some(given.into()), Vec::new()))
    }

    pub fn insert(&mut self, given: Ipv4Addr, real: Option<IpAddr>, name: &Name) {
        if !self.entries.contains_key(&given) {
            if self.order.len() == MAX_ADDRESSES
                && let Some(oldest) = self.order.pop_front()
            {
                self.entries.remove(&oldest);
            }
            self.order.push_back(given);
        }

        let (address, names) = self.entries.entry(given).or_default();
        let is_shared = real == Some(given.into());
        names.retain(|known| is_shared && known != name);
        names.insert(0, name.clone());
        names.truncate(MAX_NAMES_PER_ADDRESS);
        *address = real;
    }
}

/// A synthetic address in 240.0.0.0/5, which no network routes. It replaces a real address that the guest
/// cannot use or may not learn.
pub fn synthetic_address(name: &Name, real: Option<IpAddr>) -> Ipv4Addr {
    let [a, b, c, d, ..] =
        BuildHasherDefault::<DefaultHasher>::default().hash_one((name, real)).to_le_bytes();
    Ipv4Addr::new(240 | a >> 5, b, c, d)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_only_the_latest() {
        let (mut map, name) = (AddressMap::default(), |number: u32| format!("n{number}").parse().unwrap());
        for number in 0..100_000 {
            let address = Ipv4Addr::from(number / 20);
            map.insert(address, Some(address.into()), &name(number));
        }
        assert_eq!((map.entries.len(), map.reverse_lookup(0.into()).1), (MAX_ADDRESSES, Vec::new()));
        assert_eq!(map.reverse_lookup(4999.into()).1, Vec::from_iter((99_984..100_000).rev().map(name)));
    }
}
