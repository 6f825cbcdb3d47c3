//! Reads one key of a `.env` file. An error gives a line's number, and never its text.

use std::cell::Cell;
use std::io::{self, Read};
use std::path::Path;

use crate::config::text_file::read_text;
use crate::{Error, ErrorKind, Result};

const MAX_KIB: u64 = 1024;

/// Returns the value of `key`. If it is set more than once, the last line wins, as in a shell.
pub fn value_of(path: &Path, key: &str) -> Result<Vec<u8>> {
    let text = read_text("the file", path, MAX_KIB)?;
    let shown = path.display();
    let rest = Cell::new(text.as_bytes());
    let mut start = 0;
    let mut found = None;

    for entry in dotenvy::from_read_iter(LineByLine(&rest)) {
        let end = text.len() - rest.get().len();
        let lines = text[start..end].split_inclusive('\n');
        let is_skipped = |line: &&str| line.trim().is_empty() || line.trim_start().starts_with('#');
        start += lines.take_while(is_skipped).map(str::len).sum::<usize>();

        let (name, value) = entry.map_err(|_| {
            Error::invalid(
                format!("{shown}: line {} is not NAME=VALUE", line_at(&text, start)),
                "Correct it. Put a value that holds spaces, quotes or backslashes in single quotes.",
            )
        })?;
        if name == key {
            found = Some((value, start..end));
        }
        start = end;
    }

    let missing =
        || Error::new(ErrorKind::NotFound, format!("{shown} has no {key}"), "Add it, or name another key.");
    let (value, span) = found.ok_or_else(missing)?;
    if has_bare_dollar(&text[span.clone()]) {
        return Err(Error::invalid(
            format!("{shown}: line {} has a $ that could be text or a variable", line_at(&text, span.start)),
            "Put the value in single quotes, or write a variable as ${NAME}.",
        ));
    }
    Ok(value.into())
}

fn line_at(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

/// Whether `entry` has an ambiguous `$`. Some parsers read `pa$word` literally, and others expand `$word`.
fn has_bare_dollar(entry: &str) -> bool {
    let mut chars = entry.chars().peekable();
    let mut quote = None;
    while let Some(c) = chars.next() {
        match (c, quote) {
            (_, Some(open)) if c == open => quote = None,
            (_, Some('\'')) => {}
            ('\'' | '"', None) => quote = Some(c),
            ('\\', _) => _ = chars.next(),
            (' ' | '\t', None) if chars.peek() == Some(&'#') => return false,
            ('$', _) if chars.peek() != Some(&'{') => return true,
            _ => {}
        }
    }
    false
}

/// Feeds dotenvy one line at a time. It does not report positions, but the unread rest shows where an entry ends.
struct LineByLine<'a, 'text>(&'a Cell<&'text [u8]>);

impl Read for LineByLine<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let rest = self.0.get();
        let mut line = rest.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
        let len = line.read(buffer)?;
        self.0.set(&rest[len..]);
        Ok(len)
    }
}
