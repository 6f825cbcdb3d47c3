//! Values that are likelier to be interesting than uniform ones.

use arbitrary::Arbitrary;

/// A number that is often small, or next to a power of two.
#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Number {
    /// One byte.
    Small(u8),
    /// Two bytes.
    Medium(u16),
    /// An exponent, and a distance from that power of two.
    Edge(u8, i8),
    /// Any at all.
    Any(u64),
}

impl Number {
    /// Its value.
    pub fn get(self) -> u64 {
        match self {
            Self::Small(number) => number.into(),
            Self::Medium(number) => number.into(),
            Self::Edge(exponent, distance) => {
                1u64.unbounded_shl(u32::from(exponent) % 65).wrapping_add_signed(distance.into())
            }
            Self::Any(number) => number,
        }
    }

    /// Its low half.
    pub fn word(self) -> u32 {
        self.get() as u32
    }

    /// Its value as a length of at most `limit`.
    pub fn up_to(self, limit: usize) -> usize {
        self.get() as usize % (limit + 1)
    }
}

/// `len` bytes of an endless stream from its position `from`. The period is prime, so that a block
/// which is lost, repeated or moved shows.
pub fn stream(from: usize, len: usize) -> Vec<u8> {
    let mut period = Vec::from_iter(0..PERIOD as u8);
    period.rotate_left(from % PERIOD);
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

const PERIOD: usize = 251;

/// Checks that what it is shown is one unbroken part of a [`stream`].
#[derive(Debug, Default)]
pub struct Follower(Option<usize>);

impl Follower {
    /// Panics unless `bytes` come next.
    pub fn follow(&mut self, bytes: &[u8]) {
        let Some(first) = bytes.first() else { return };
        let from = self.0.unwrap_or(usize::from(*first));
        assert!(bytes == stream(from, bytes.len()), "bytes were lost, repeated or mixed");
        self.0 = Some(from + bytes.len());
    }
}
