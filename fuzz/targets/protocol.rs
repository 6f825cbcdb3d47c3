//! What the host reads from init: frames of every kind of message, and trees of files.

#![no_main]

use std::ffi::OsStr;
use std::fs::{self, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use arbitrary::Arbitrary;
use microagent_fuzz::input::Number;
use protocol::agent::{Answer, Usage};
use protocol::frame::{self, Frame, Receiver, Stream};
use protocol::tree::{self, MAX_DEPTH, Rules};
use protocol::{control, exec, folder};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Debug, Arbitrary)]
enum Input {
    /// The tag and payload of each frame, and what follows the last.
    Frames(Vec<(u8, Vec<u8>)>, Vec<u8>),
    Tree(Transfer),
}

/// Reads to the first error. Data is passed on unchanged, and a message means the same when sent again.
fn read_frames<M: Serialize + DeserializeOwned>(wire: &[u8], frames: &[(u8, Vec<u8>)]) {
    let (mut receiver, mut frames) = (Receiver::new(wire), frames.iter());
    let encode = |message: &M| {
        let mut wire = Vec::new();
        frame::send(&mut wire, message).map(|()| wire).unwrap()
    };
    loop {
        match receiver.receive::<M>() {
            Ok(Some(Frame::Message(message))) => {
                let again = encode(&message);
                assert_eq!(encode(&Receiver::new(&again[..]).message().unwrap()), again);
            }
            Ok(Some(Frame::Data(_))) => {}
            Ok(None) => return assert!(frames.next().is_none()),
            Err(error) => {
                return assert!(matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof));
            }
        }
        assert!(frames.next().is_none_or(|(_, payload)| payload == receiver.data()));
    }
}

/// None of these leads out of the scratch folder, even for a receiver that obeys it.
#[derive(Debug, Clone, Copy, Arbitrary)]
struct Name(u8);

impl Name {
    fn within(self, scratch: &Path) -> Vec<u8> {
        let (absolute, long) = (scratch.join("outside"), "n".repeat(256));
        let lawful = ["a", "b", "link", "hard", ".microagent-copy-0", &long[1..]];
        let unlawful = ["", ".", "..", "a/", "a\0", &long, "link/file", "../outside", "../outside/file"];
        let names = [&lawful[..], &unlawful, &[absolute.to_str().unwrap()]].concat();
        names[usize::from(self.0) % names.len()].into()
    }
}

#[derive(Debug, Arbitrary)]
struct Entry(Name, u32, (i64, u32));

#[derive(Debug, Arbitrary)]
enum Part {
    Folder(Entry),
    Nest(u16),
    /// The lengths of its frames of data, and whether each is of zeros.
    File(Entry, Vec<(Number, bool)>),
    Symlink(Entry, Name),
    /// A message that is only this tag, which may be a special file or an end.
    Bare(u8),
    Failure(String),
    StrayData,
}

impl Part {
    /// The first field of each message is the place of its variant in the protocol's `Item`.
    fn send(&self, wire: &mut Vec<u8>, scratch: &Path) -> std::io::Result<()> {
        let entry = |Entry(name, mode, time): &Entry| (name.within(scratch), *mode, *time);
        match self {
            Self::Folder(folder) => frame::send(wire, &(0u8, entry(folder))),
            Self::Nest(depth) => (0..usize::from(*depth) % (MAX_DEPTH + 8))
                .try_for_each(|_| Self::Folder(Entry(Name(0), 0o700, (0, 0))).send(wire, scratch)),
            Self::File(file, chunks) => {
                frame::send(&mut *wire, &(1u8, entry(file)))?;
                for (len, is_zeros) in chunks.iter().take(4) {
                    frame::send_data(
                        &mut *wire,
                        Stream::Stdout,
                        &vec![u8::from(!is_zeros); len.up_to(8192)],
                    )?;
                }
                END.send(wire, scratch)
            }
            Self::Symlink(link, target) => frame::send(wire, &(2u8, entry(link), target.within(scratch))),
            Self::Bare(tag) => frame::send(wire, &(tag % 8)),
            Self::Failure(text) => frame::send(wire, &(5u8, 0u8, text)),
            Self::StrayData => frame::send_data(wire, Stream::Stdout, b"stray"),
        }
    }
}

const END: Part = Part::Bare(4);

#[derive(Debug, Arbitrary)]
struct Transfer {
    target_exists: bool,
    is_named: bool,
    follows: bool,
    spare_bytes: Option<Number>,
    /// So many bytes are lost from the end of the stream.
    lost: Option<Number>,
    parts: Vec<Part>,
}

/// Everything under `folder`, which is left open so that it can be read and removed.
fn survey(folder: &Path, found: &mut Vec<(PathBuf, Metadata)>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        if metadata.is_dir() && metadata.mode() & 0o700 != 0o700 {
            let _ = fs::set_permissions(entry.path(), Permissions::from_mode(0o700));
        }
        if metadata.is_dir() {
            survey(&entry.path(), found);
        }
        found.push((entry.path(), metadata));
    }
}

/// Nothing changes outside the target, although that may hold links to what is there.
fn receive_tree(copy: &Transfer) {
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let scratch = folder.path().join("scratch");
    let (target, outside) = (scratch.join("target"), scratch.join("outside"));
    fs::create_dir_all(&outside).and_then(|()| fs::write(outside.join("file"), "precious")).unwrap();
    if copy.target_exists {
        fs::create_dir(&target).and_then(|()| symlink(&outside, target.join("link"))).unwrap();
        fs::hard_link(outside.join("file"), target.join("hard")).unwrap();
    }
    let look = || {
        let mut all = Vec::new();
        survey(folder.path(), &mut all);
        let (inside, rest): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(path, _)| path.starts_with(&target));
        let facts = |(path, it): (PathBuf, Metadata)| {
            let contents = (path != scratch).then(|| (it.len(), it.modified().unwrap()));
            (path, it.ino(), it.mode(), contents)
        };
        (inside, std::collections::BTreeSet::from_iter(rest.into_iter().map(facts)))
    };

    let mut wire = Vec::new();
    let parts = copy.parts.iter().take(32).chain([&END; MAX_DEPTH + 8]);
    parts.for_each(|part| part.send(&mut wire, &scratch).unwrap());
    wire.truncate(wire.len() - copy.lost.map_or(0, |lost| lost.up_to(wire.len())));
    let (limit, (_, before)) = (copy.spare_bytes.map_or(u64::MAX, Number::get), look());
    let (name, rules) = (copy.is_named.then(|| OsStr::from_bytes(b"a")), Rules::on_host(limit));
    let totals = tree::receive(&mut Receiver::new(&wire[..]), &target, name, rules.following(copy.follows));

    let (inside, after) = look();
    assert_eq!(before, after, "something outside the target changed");
    assert!(inside.iter().all(|(_, it)| it.mode() & 0o6000 == 0), "something is setuid or setgid");
    let files = inside.iter().filter(|(_, it)| it.is_file() && it.nlink() == 1);
    let bytes: u64 = files.map(|(_, it)| it.len()).sum();
    assert!(bytes <= totals.map_or(limit, |totals| totals.bytes.min(limit)));
    assert!(!(copy.follows && target.is_symlink()));
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Tree(copy) => receive_tree(&copy),
    Input::Frames(frames, tail) => {
        let framed = |(tag, payload): &(u8, Vec<u8>)| {
            [&[tag % 5][..], &(payload.len() as u32).to_le_bytes(), payload].concat()
        };
        let wire = Vec::from_iter(frames.iter().flat_map(framed).chain(tail));
        read_frames::<control::Hello>(&wire, &frames);
        read_frames::<control::Reply>(&wire, &frames);
        read_frames::<exec::Event>(&wire, &frames);
        read_frames::<folder::Seen>(&wire, &frames);
        read_frames::<Answer<()>>(&wire, &frames);
        read_frames::<Answer<u16>>(&wire, &frames);
        read_frames::<Answer<Usage>>(&wire, &frames);
        read_frames::<Answer<Duration>>(&wire, &frames);
    }
});
