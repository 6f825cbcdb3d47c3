//! Output for a model, which is cut in the middle: a command says what it is doing first, and how it ended last.

/// The room for the line that stands for what was cut.
const MARKER_LEN: usize = 48;

/// A smaller limit has no room for two ends and the marker.
const MIN_LIMIT: usize = 1024;

/// The two ends of a stream, within a limit on both together.
pub struct Excerpt {
    limit: usize,
    head: Vec<u8>,
    /// The newest bytes after the head. It may hold more than will be kept.
    tail: Vec<u8>,
    total: u64,
    keeps_tail: bool,
}

impl Excerpt {
    pub fn new(limit: usize, keeps_tail: bool) -> Self {
        Self {
            limit,
            head: Vec::new(),
            tail: Vec::new(),
            total: 0,
            keeps_tail: keeps_tail && limit >= MIN_LIMIT,
        }
    }

    /// `text` with its middle cut out, if it is over `limit`.
    pub fn of(text: &str, limit: usize) -> (String, bool) {
        let mut excerpt = Self::new(limit, true);
        excerpt.add(text.as_bytes());
        let (bytes, is_cut) = excerpt.finish();
        (String::from_utf8_lossy(&bytes).into(), is_cut)
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(self.limit - self.head.len()));
        self.head.extend(head);
        if self.keeps_tail {
            self.tail.extend(rest);
            if self.tail.len() > 2 * self.limit {
                self.tail.drain(..self.tail.len() - self.limit);
            }
        }
    }

    /// What is kept, and whether anything was cut. No character is split.
    pub fn finish(mut self) -> (Vec<u8>, bool) {
        let is_cut = self.total > self.limit as u64;
        if !is_cut || !self.keeps_tail {
            return (self.head, is_cut);
        }
        let half = (self.limit - MARKER_LEN) / 2;
        let start_of_character =
            |bytes: &[u8], at: usize| (at..at + 4).find(|at| bytes[*at] & 0xc0 != 0x80).unwrap_or(at);
        let rest = [self.head.split_off(start_of_character(&self.head, half - 4)), self.tail].concat();
        let tail = &rest[start_of_character(&rest, rest.len() - half)..];

        let left_out = self.total - (self.head.len() + tail.len()) as u64;
        ([&self.head, format!("\n[{left_out} bytes left out]\n").as_bytes(), tail].concat(), true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_are_kept_whole_and_within_the_limit_however_the_bytes_come() {
        for (count, piece_len) in [(341, 1), (342, 7), (700, 3000), (100_000, 1000)] {
            let text = format!("<{}>", "€".repeat(count)).replacen('<', "", usize::from(count == 341));
            let mut excerpt = Excerpt::new(1024, true);
            text.as_bytes().chunks(piece_len).for_each(|piece| excerpt.add(piece));
            let (bytes, is_cut) = excerpt.finish();
            let kept = String::from_utf8(bytes).unwrap();
            assert!(kept.len() <= 1024 && is_cut == (text.len() > 1024), "{count}");

            let Some((head, rest)) = kept.split_once("\n[") else {
                assert_eq!(kept, text);
                continue;
            };
            let (left_out, tail) = rest.split_once(" bytes left out]\n").unwrap();
            assert!(text.starts_with(head) && text.ends_with(tail) && head.len().min(tail.len()) > 480);
            assert_eq!(head.len() + left_out.parse::<usize>().unwrap() + tail.len(), text.len());
        }
    }
}
