//! A shell's recent output, which is replayed when a client reattaches.

use std::collections::VecDeque;

use anstyle_parse::{DefaultCharAccumulator, Params, Parser, Perform};

/// Several screens of text.
const CAPACITY: usize = 32 << 10;

#[derive(Default)]
pub struct History(VecDeque<u8>);

impl History {
    pub fn push(&mut self, output: &[u8]) {
        let output = &output[output.len().saturating_sub(CAPACITY)..];
        let excess = (self.0.len() + output.len()).saturating_sub(CAPACITY);
        self.0.drain(..excess);
        self.0.extend(output);
    }

    /// The buffered output, starting at a whole line. Bells and terminal queries are left out, since the shell
    /// would read the terminal's reply as input.
    pub fn replay(&self) -> Vec<u8> {
        let is_truncated = self.0.len() == CAPACITY;
        let first_line_end = self.0.iter().position(|byte| *byte == b'\n').filter(|_| is_truncated);

        let mut parser = Parser::<DefaultCharAccumulator>::new();
        let mut filter = Filter::default();
        for &byte in self.0.iter().skip(first_line_end.map_or(0, |end| end + 1)) {
            filter.pending.push(byte);
            parser.advance(&mut filter, byte);
        }
        filter.kept
    }
}

#[derive(Default)]
struct Filter {
    kept: Vec<u8>,
    /// The bytes of the character or the control sequence that is being read.
    pending: Vec<u8>,
}

impl Filter {
    fn end_sequence(&mut self, keep: bool) {
        if keep {
            self.kept.append(&mut self.pending);
        }
        self.pending.clear();
    }

    /// Drops an OSC or DCS string. If an escape ended it, that escape begins the next sequence.
    fn end_string(&mut self) {
        const ESCAPE: u8 = 0x1b;
        self.pending = self.pending.pop().filter(|last| *last == ESCAPE).into_iter().collect();
    }
}

impl Perform for Filter {
    fn print(&mut self, _: char) {
        self.end_sequence(true);
    }

    fn execute(&mut self, byte: u8) {
        const ENQUIRY: u8 = 0x05;
        const BELL: u8 = 0x07;
        self.end_sequence(!matches!(byte, ENQUIRY | BELL));
    }

    fn csi_dispatch(&mut self, _: &Params, intermediates: &[u8], _: bool, action: u8) {
        // Device attributes, status, window size and parameters; then modes, version and keyboard flags.
        let is_query = matches!(
            (intermediates, action),
            (_, b'c' | b'n' | b't' | b'x') | ([.., b'$'], b'p') | (b">", b'q') | (b"?", b'u' | b'm')
        );
        self.end_sequence(!is_query);
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, byte: u8) {
        // `ESC Z` asks for the terminal's identity, and `ESC \` ends a string that was dropped.
        self.end_sequence(!matches!((intermediates, byte), ([], b'Z' | b'\\')));
    }

    fn osc_dispatch(&mut self, _: &[&[u8]], _: bool) {
        self.end_string();
    }

    fn unhook(&mut self) {
        self.end_string();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_colours_are_replayed_and_queries_are_not() {
        let mut history = History::default();
        history.push(
            "\x1b[1mcafé\x1b[0m\x07\r\n\x1b]11;?\x1b\\\x1b]0;title\x1b[K\x1bP+q544e\x1b\\# \x1b[".as_bytes(),
        );
        history.push(b"6n\x1b[>c\x1b[?2026$p");
        assert_eq!(history.replay(), "\x1b[1mcafé\x1b[0m\r\n\x1b[K# ".as_bytes());
    }

    #[test]
    fn only_the_newest_whole_lines_are_kept() {
        let mut history = History::default();
        history.push(&vec![b'x'; 2 * CAPACITY]);
        history.push(b"\nlast\n# ");
        assert_eq!((history.0.len(), history.replay()), (CAPACITY, b"last\n# ".into()));
    }
}
