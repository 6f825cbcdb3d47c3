//! Hides secrets in replies. Each byte becomes an asterisk, so no length or framing changes.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use memchr::memmem::Finder;
use parking_lot::RwLock;

/// Shorter runs of base64 would turn up by chance.
const MIN_ENCODED: usize = 6;

/// The texts to hide. Clones share them, so a secret that is replaced is hidden on connections that are already open.
#[derive(Clone, Default)]
pub struct Masks(Arc<RwLock<Vec<Finder<'static>>>>);

/// Hides the [`Masks`] in a stream, even where a match spans two chunks.
pub struct Masker {
    masks: Masks,
    /// The end of the stream so far, which may be the start of a secret.
    held: Vec<u8>,
    /// For each held byte, whether it is already part of a match.
    held_hidden: Vec<bool>,
}

impl Masks {
    pub fn of<'a>(secrets: impl Iterator<Item = &'a [u8]>) -> Self {
        let masks = Self::default();
        masks.set(secrets);
        masks
    }

    /// Hides each secret as it is, and as it appears at any offset within base64, which Basic auth uses.
    pub fn set<'a>(&self, secrets: impl Iterator<Item = &'a [u8]>) {
        let encoded = |secret: &[u8], offset: usize| {
            let text = BASE64_STANDARD_NO_PAD.encode([&vec![0; offset], secret].concat()).into_bytes();
            // The characters at each end also depend on the neighbouring bytes.
            let own = text.get((offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6)?;
            (own.len() >= MIN_ENCODED).then(|| own.to_vec())
        };
        let forms = secrets.flat_map(|secret| {
            (0..3).filter_map(move |offset| encoded(secret, offset)).chain([secret.to_vec()])
        });
        *self.0.write() =
            forms.filter(|form| !form.is_empty()).map(|form| Finder::new(&form).into_owned()).collect();
    }

    pub fn masker(&self) -> Masker {
        Masker { masks: self.clone(), held: Vec::new(), held_hidden: Vec::new() }
    }

    pub fn hide_in_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut().filter(|_| !self.0.read().is_empty()) {
            let mut masker = self.masker();
            let hidden = [masker.pass(Bytes::copy_from_slice(value.as_bytes())), masker.finish()].concat();
            *value = HeaderValue::from_bytes(&hidden).unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// The length of the longest suffix of `bytes` that is the start of a text to hide.
    fn partial_match_len(&self, bytes: &[u8]) -> usize {
        let longest = |text: &[u8]| {
            let tail = bytes.get(bytes.len().saturating_sub(text.len() - 1)..)?;
            let mut ends = memchr::memchr_iter(*text.first()?, tail).filter_map(|start| tail.get(start..));
            ends.find(|end| text.starts_with(end)).map(<[u8]>::len)
        };
        self.0.read().iter().filter_map(|finder| longest(finder.needle())).max().unwrap_or(0)
    }
}

impl Masker {
    pub fn masks(&self) -> &Masks {
        &self.masks
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Takes the stream's next chunk, and returns the masked bytes that are safe to send now.
    pub fn pass(&mut self, next: Bytes) -> Bytes {
        let bytes =
            if self.is_empty() { next } else { [&std::mem::take(&mut self.held), &*next].concat().into() };
        let mut hidden = std::mem::take(&mut self.held_hidden);
        for finder in self.masks.0.read().iter() {
            // Matches may overlap.
            let after = |start: usize| Some(start + finder.find(bytes.get(start..)?)?);
            for start in std::iter::successors(after(0), |last| after(last + 1)) {
                hidden.resize(bytes.len(), false);
                hidden.iter_mut().skip(start).take(finder.needle().len()).for_each(|hidden| *hidden = true);
            }
        }

        let mut ready = bytes;
        self.held = ready.split_off(ready.len() - self.masks.partial_match_len(&ready)).into();
        self.held_hidden = hidden.split_off(ready.len().min(hidden.len()));
        if hidden.contains(&true) { starred(ready.into(), &hidden) } else { ready }
    }

    /// Returns the held bytes, masked. Call it at the end of the stream.
    pub fn finish(&mut self) -> Bytes {
        starred(std::mem::take(&mut self.held), &std::mem::take(&mut self.held_hidden))
    }
}

fn starred(mut bytes: Vec<u8>, hidden: &[bool]) -> Bytes {
    bytes.iter_mut().zip(hidden).filter(|(_, hidden)| **hidden).for_each(|(byte, _)| *byte = b'*');
    bytes.into()
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn masked(secrets: &[&str], text: &str, piece: usize) -> String {
        let mut masker = Masks::of(secrets.iter().map(|secret| secret.as_bytes())).masker();
        let passed: Vec<_> =
            text.as_bytes().chunks(piece).map(|piece| masker.pass(piece.to_vec().into())).collect();
        String::from_utf8([passed.concat(), masker.finish().into()].concat()).unwrap()
    }

    #[test]
    fn basic_auth_is_hidden_whatever_the_user() {
        for user in ["", "a", "ab", "x-access-token"] {
            let text = masked(&["s3cr3t-t0ken"], &BASE64_STANDARD.encode(format!("{user}:s3cr3t-t0ken")), 5);
            assert!(text.contains(&"*".repeat(15)), "{text}");
        }
    }

    #[test]
    fn only_what_could_start_a_secret_waits() {
        let mut masker = Masks::of([&b"sk-123"[..]].into_iter()).masker();
        assert_eq!(
            ["data: sk-1\n\n", "a sk-1", "23!"].map(|next| masker.pass(next.into())),
            ["data: sk-1\n\n", "a ", "******!"]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_byte_of_every_match_is_hidden_wherever_the_stream_is_cut(
            (one, other) in ("[ab]{1,4}", "[abc]{2,4}"), text in "[abc]{0,40}", piece in 1..9usize,
        ) {
            let is_hidden = |at: usize| [&one, &other].iter().any(|secret| {
                (at.saturating_sub(secret.len() - 1)..=at).any(|start| text[start..].starts_with(*secret))
            });
            let expected: String = text.char_indices().map(|(at, c)| if is_hidden(at) { '*' } else { c }).collect();
            prop_assert_eq!(masked(&[&one, &other], &text, piece), expected);
        }
    }
}
