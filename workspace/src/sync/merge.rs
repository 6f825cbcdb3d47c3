//! Merges the host's and the guest's changes to one text file.

use std::io::{self, Read};

use base::Digest;
use serde::{Deserialize, Serialize};
use similar::{MergeResolution, TextMerge};

use super::item::Item;

/// Matching lines has no deadline, so these bound the time that it takes.
const MAX_LEN: u64 = 8 << 20;
const MAX_LINES: usize = 200_000;

/// A side of a copied folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Side {
    /// The folder on the host.
    Host,
    /// Its copy in the workspace.
    Guest,
}

pub struct Merge {
    /// The merged text, in parts.
    parts: Vec<Part>,
}

enum Part {
    Agreed(Vec<u8>),
    /// The host's lines and the guest's.
    Conflict([Vec<u8>; 2]),
}

impl Merge {
    /// Returns `None` unless all three are text files.
    pub fn of(base: &Option<Item>, host: &Option<Item>, guest: &Option<Item>) -> io::Result<Option<Self>> {
        let (Some(base), Some(host), Some(guest)) = (text_of(base)?, text_of(host)?, text_of(guest)?) else {
            return Ok(None);
        };
        Ok(Some(Self::of_texts(&base, &host, &guest)))
    }

    fn of_texts(base: &[u8], host: &[u8], guest: &[u8]) -> Self {
        let merge = TextMerge::from_lines(base, host, guest);
        let mut parts = Vec::new();
        for region in merge.regions() {
            let base: Vec<_> = region.base_range().filter_map(|line| merge.base_line(line)).collect();
            let host: Vec<_> = region.ours_range().filter_map(|line| merge.ours_line(line)).collect();
            let guest: Vec<_> = region.theirs_range().filter_map(|line| merge.theirs_line(line)).collect();
            match region.resolution() {
                MergeResolution::Theirs => parts.push(Part::Agreed(guest.concat())),
                // Changes to neighbouring lines make one region. If neither side added or removed a line there, they can be told apart.
                MergeResolution::Conflict if host.len() == base.len() && guest.len() == base.len() => {
                    parts.extend(
                        (0..base.len()).map(|line| Part::of_line(base[line], host[line], guest[line])),
                    );
                }
                MergeResolution::Conflict => parts.push(Part::Conflict([host.concat(), guest.concat()])),
                _ => parts.push(Part::Agreed(host.concat())),
            }
        }
        Self { parts }
    }

    /// A digest of what `side` has at each conflict.
    pub fn conflicts(&self, side: Side) -> Vec<Digest> {
        let digest = |part: &Part| match part {
            Part::Agreed(_) => None,
            Part::Conflict(sides) => Some(Digest::of(&sides[side as usize])),
        };
        self.parts.iter().filter_map(digest).collect()
    }

    /// The merged text, with the lines of `winner` at each conflict. Returns `None` if one needs a winner.
    pub fn text(&self, winner: Option<Side>) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        for part in &self.parts {
            text.extend(match part {
                Part::Agreed(lines) => lines,
                Part::Conflict(sides) => &sides[winner? as usize],
            });
        }
        Some(text)
    }
}

impl Part {
    fn of_line(base: &[u8], host: &[u8], guest: &[u8]) -> Self {
        if host == base {
            Self::Agreed(guest.into())
        } else if guest == base || guest == host {
            Self::Agreed(host.into())
        } else {
            Self::Conflict([host.into(), guest.into()])
        }
    }
}

fn text_of(item: &Option<Item>) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    match item {
        Some(Item::File { content, .. }) if content.len() <= MAX_LEN => {
            content.reader().read_to_end(&mut bytes)?
        }
        _ => return Ok(None),
    };
    let lines = [b'\n', b'\r'].map(|end| bytes.iter().filter(|byte| **byte == end).count());
    Ok((!bytes.contains(&0) && lines.iter().all(|count| *count <= MAX_LINES)).then_some(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(base: &str, host: &str, guest: &str, winner: Option<Side>) -> Option<String> {
        let [base, host, guest] = [base, host, guest].map(|text| text.replace(' ', "\r\n").into_bytes());
        Some(
            String::from_utf8(Merge::of_texts(&base, &host, &guest).text(winner)?)
                .unwrap()
                .replace("\r\n", " "),
        )
    }

    #[test]
    fn edits_to_different_lines_both_survive() {
        for (host, guest, expected) in [
            ("A b c d", "a b c D", Some("A b c D")),
            ("A b C d", "a B c d", Some("A B C d")),
            ("A B c d", "a B c d", Some("A B c d")),
            ("x a b c d", "a b d", Some("x a b d")),
            ("A b c d", "1 b c d", None),
            ("a x b c d", "a y b c d", None),
            ("a c d", "a B c d", None),
        ] {
            assert_eq!(merged("a b c d", host, guest, None).as_deref(), expected, "{host} and {guest}");
        }
    }

    #[test]
    fn a_winner_takes_only_the_lines_in_conflict() {
        let settle = |winner| merged("a b c d e", "1 b C d e", "2 b c d E", Some(winner)).unwrap();
        assert_eq!([Side::Host, Side::Guest].map(settle), ["1 b C d E", "2 b C d E"]);
        assert_eq!(merged("a b c", "1 B c", "2 b C", Some(Side::Guest)).unwrap(), "2 B C");
    }
}
