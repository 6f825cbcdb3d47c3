//! What each address that the guest was given stands for.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr};

use crate::rules::Name;

/// Past these, the earliest is forgotten, and must be looked up again.
const MAX_ADDRESSES: usize = 4096;
const MAX_NAMES_EACH: usize = 16;

#[derive(Default)]
pub struct Book {
    entries: HashMap<Ipv4Addr, (Option<IpAddr>, Vec<Name>)>,
    order: VecDeque<Ipv4Addr>,
}

impl Book {
    /// The real address, and the names that led to it. The guest may use any address unprompted.
    pub fn meaning_of(&self, given: Ipv4Addr) -> (Option<IpAddr>, Vec<Name>) {
        self.entries.get(&given).cloned().unwrap_or((Some(given.into()), Vec::new()))
    }

    pub fn note(&mut self, given: Ipv4Addr, real: Option<IpAddr>, name: &Name) {
        if !self.entries.contains_key(&given) {
            let is_full = self.order.len() == MAX_ADDRESSES;
            self.order.pop_front_if(|_| is_full).and_then(|earliest| self.entries.remove(&earliest));
            self.order.push_back(given);
        }
        let (address, names) = self.entries.entry(given).or_default();
        let is_shared = real == Some(given.into());
        names.retain(|known| is_shared && known != name);
        names.insert(0, name.clone());
        names.truncate(MAX_NAMES_EACH);
        *address = real;
    }
}

/// An address in 240.0.0.0/5, which no network routes, for what the guest cannot or may not be told.
pub fn stand_in(name: &Name, real: Option<IpAddr>) -> Ipv4Addr {
    let [a, b, c, d, ..] =
        BuildHasherDefault::<DefaultHasher>::default().hash_one((name, real)).to_le_bytes();
    Ipv4Addr::new(240 | a >> 5, b, c, d)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_only_the_latest() {
        let (mut book, name) = (Book::default(), |number: u32| format!("n{number}").parse().unwrap());
        for number in 0..100_000 {
            let address = Ipv4Addr::from(number / 20);
            book.note(address, Some(address.into()), &name(number));
        }
        assert_eq!((book.entries.len(), book.meaning_of(0.into()).1), (MAX_ADDRESSES, Vec::new()));
        assert_eq!(book.meaning_of(4999.into()).1, Vec::from_iter((99_984..100_000).rev().map(name)));
    }
}
