//! Edits in the form that `git apply` reads.

use std::io::{self, Cursor, Read, Write};
use std::path::Path;
use std::time::Instant;

use base::text::is_terminal_control;
use flate2::Compression;
use flate2::read::ZlibEncoder;
use sha1::{Digest, Sha1};
use similar::TextDiff;

use super::item::{Edit, Item, as_path};

/// A larger file is given as binary, which is written as it is read.
const MAX_TEXT_LEN: u64 = 16 << 20;
const MAX_LINES: usize = 1_000_000;

/// The digits of RFC 1924, which git uses.
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// The old and the new item. A folder counts as `None`, since git does not track folders.
type Sides<'a> = [Option<&'a Item>; 2];

pub fn sides(edit: &Edit) -> Sides<'_> {
    [&edit.old, &edit.new].map(|item| item.as_ref().filter(|item| !matches!(item, Item::Folder)))
}

fn bytes_of(side: Option<&Item>) -> (u64, Box<dyn Read>) {
    match side {
        Some(Item::File { content, .. }) => (content.len(), Box::new(content.reader())),
        Some(Item::Symlink(target)) => (target.bytes().len() as u64, Box::new(Cursor::new(target.bytes()))),
        _ => (0, Box::new(io::empty())),
    }
}

fn mode_of(item: &Item) -> &'static str {
    match item {
        Item::File { mode, .. } if mode & 0o100 == 0 => "100644",
        Item::File { .. } => "100755",
        _ => "120000",
    }
}

/// The differing lines of two texts.
pub struct Hunks(String);

impl Hunks {
    /// Returns `None` unless both sides are text, and what differs is safe to show on a terminal.
    pub fn between(sides: Sides<'_>, deadline: Instant) -> io::Result<Option<Self>> {
        let text = |(len, mut reader): (u64, Box<dyn Read>)| -> io::Result<Option<String>> {
            if len > MAX_TEXT_LEN {
                return Ok(None);
            }
            let mut bytes = Vec::new();
            reader.read_to_end(&mut bytes)?;
            let text = String::from_utf8(bytes).ok();
            Ok(text.filter(|text| !text.contains('\0') && text.lines().count() <= MAX_LINES))
        };
        let (Some(old), Some(new)) = (text(bytes_of(sides[0]))?, text(bytes_of(sides[1]))?) else {
            return Ok(None);
        };

        let [old, new]: [Vec<_>; 2] = [&old, &new].map(|text| text.split_inclusive('\n').collect());
        let lines = TextDiff::configure().deadline(deadline).newline_terminated(true).diff_slices(&old, &new);
        let hunks = lines.unified_diff().to_string();

        let ends_in_return =
            [&old, &new].iter().any(|lines| lines.last().is_some_and(|line| line.ends_with('\r')));
        let is_safe =
            !hunks.replace("\r\n", "").contains(|c| is_terminal_control(c) && !"\n\t\x0c".contains(c));
        Ok((is_safe && !ends_in_return).then_some(Self(hunks)))
    }

    pub fn count(&self, sign: char) -> usize {
        self.0.lines().filter(|line| line.starts_with(sign)).count()
    }
}

pub fn write(within: &Path, edit: &Edit, deadline: Instant, sink: &mut impl Write) -> io::Result<()> {
    let place = &within.join(as_path(&edit.place)).into_os_string().into_encoded_bytes();
    match sides(edit) {
        [None, None] => Ok(()),
        [Some(old), Some(new)] if matches!(old, Item::Symlink(_)) != matches!(new, Item::Symlink(_)) => {
            write_one(place, [Some(old), None], deadline, sink)?;
            write_one(place, [None, Some(new)], deadline, sink)
        }
        sides => write_one(place, sides, deadline, sink),
    }
}

fn write_one(place: &[u8], sides: Sides<'_>, deadline: Instant, sink: &mut impl Write) -> io::Result<()> {
    let [a, b] = ["a/", "b/"].map(|side| quoted(side, place));
    let old = blob_id(sides[0])?;
    let new = blob_id(sides[1])?;
    let modes = match sides.map(|side| side.map(mode_of)) {
        [None, Some(mode)] => format!("new file mode {mode}\n"),
        [Some(mode), None] => format!("deleted file mode {mode}\n"),
        [Some(old), Some(new)] if old != new => format!("old mode {old}\nnew mode {new}\n"),
        // Git does not record the permissions that differ.
        _ if old == new => return Ok(()),
        _ => String::new(),
    };

    write!(sink, "diff --git {a} {b}\n{modes}")?;
    if old == new {
        return Ok(());
    }

    let same_mode = match sides[0] {
        Some(item) if modes.is_empty() => format!(" {}", mode_of(item)),
        _ => String::new(),
    };
    writeln!(sink, "index {old}..{new}{same_mode}")?;
    match Hunks::between(sides, deadline)? {
        Some(Hunks(hunks)) if hunks.is_empty() => Ok(()),
        Some(Hunks(hunks)) => {
            let a = if sides[0].is_some() { a.as_str() } else { "/dev/null" };
            let b = if sides[1].is_some() { b.as_str() } else { "/dev/null" };
            write!(sink, "--- {a}\n+++ {b}\n{hunks}")
        }
        None => writeln!(sink, "GIT binary patch").and_then(|()| write_literal(sides[1], sink)),
    }
}

/// Quotes a name that is not plain ASCII, as git does. A space is quoted too, so that no name is ambiguous.
fn quoted(side: &str, place: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let escape = |byte: &u8| {
        if is_plain(byte) || *byte == b' ' { char::from(*byte).into() } else { format!("\\{byte:03o}") }
    };
    let name: String = place.iter().map(escape).collect();
    if place.iter().all(is_plain) { format!("{side}{name}") } else { format!("\"{side}{name}\"") }
}

/// Git's object ID for a blob. A binary patch is refused without it.
fn blob_id(side: Option<&Item>) -> io::Result<String> {
    let (len, mut reader) = bytes_of(side);
    let mut buffer = vec![0; 64 << 10];
    let mut hash = Sha1::new_with_prefix(format!("blob {len}\0"));
    while let read @ 1.. = reader.read(&mut buffer)? {
        hash.update(&buffer[..read]);
    }
    Ok(side.map_or("0".repeat(40), |_| hex::encode(hash.finalize())))
}

/// Lines of up to 52 compressed bytes, each after a letter that says how many.
fn write_literal(side: Option<&Item>, sink: &mut impl Write) -> io::Result<()> {
    let (len, reader) = bytes_of(side);
    writeln!(sink, "literal {len}")?;

    let mut packed = io::BufReader::new(ZlibEncoder::new(reader, Compression::fast()));
    let mut bytes = Vec::new();
    while let count @ 1.. = packed.by_ref().take(52).read_to_end(&mut bytes)? {
        bytes.resize(count.next_multiple_of(4), 0);
        let words = bytes.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word));
        let digits = words
            .flat_map(|word| (0..5).rev().map(move |place| BASE85[(word / 85u32.pow(place) % 85) as usize]));
        let mut line = vec![BASE85[9 + count]];
        line.extend(digits);
        line.push(b'\n');
        sink.write_all(&line)?;
        bytes.clear();
    }
    writeln!(sink)
}
