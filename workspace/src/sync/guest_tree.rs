//! The guest's copy of a folder, as the receiver of a push. Init makes each change, and checks first that the guest
//! still has what the host last saw there.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::{self, BufWriter, Read, Write};

use base::Digest;
use protocol::Feature;
use protocol::agent::AgentRequest;
use protocol::folder::{Change, Expected, Kind, Look, Seen};
use protocol::frame::{self, CHUNK, Frame, Receiver, Stream};

use super::baseline::Baseline;
use super::guest_changes::{MAX_ENTRIES, MAX_NAME, MAX_PATH, mode_on_host, refusal};
use super::item::{Edit, Item, Place};
use super::spool::Spool;
use super::tree::{Entry, Found, Tree};
use crate::Result;
use crate::config::Text;
use crate::guest::{AGENT_TIMEOUT, Agent, TimedReader, guest_error};
use crate::state::volume_serial;

/// Its I/O errors hold a [`crate::Error`], unless they are about the spool.
pub struct GuestTree<'a> {
    agent: &'a Agent<'a>,
    frames: RefCell<Receiver<TimedReader>>,
    spool: &'a Spool,
    /// The most that the spool may come to hold.
    spool_limit: u64,
    is_single_file: bool,
    umask: u32,
    /// The paths that have been changed since the last flush.
    written: RefCell<HashSet<Place>>,
}

struct GuestEntry<'a> {
    tree: &'a GuestTree<'a>,
    place: &'a [u8],
    found: Found,
}

fn unexpected() -> io::Error {
    io::Error::other(refusal("it is not an answer to what was asked"))
}

impl<'a> GuestTree<'a> {
    pub fn open(agent: &'a Agent<'a>, baseline: &Baseline, spool: &'a Spool) -> Result<Self> {
        agent.require(Feature::ChangeFolders)?;
        let frames =
            agent.begin(&AgentRequest::Browse { disk: volume_serial(baseline.index) }, AGENT_TIMEOUT)?;
        Ok(Self {
            agent,
            frames: RefCell::new(frames),
            spool,
            written: RefCell::default(),
            // A file is read up to three times when it is merged, beside the host's own.
            spool_limit: baseline.capacity.saturating_mul(8),
            is_single_file: baseline.volume.is_file,
            umask: base::os::files::umask().unwrap_or(0o022),
        })
    }

    fn request(&self, looks: &[Look], mut data: impl Read) -> io::Result<()> {
        let frames = self.frames.borrow();
        let mut sink = BufWriter::new(&*frames.source().stream);
        let broken = |error| io::Error::other(self.agent.connection_error(&error));
        frame::send(&mut sink, &looks).map_err(broken)?;

        let mut chunk = Vec::new();
        while data.by_ref().take(CHUNK as u64).read_to_end(&mut chunk)? > 0 {
            frame::send_data(&mut sink, Stream::Stdin, &chunk).map_err(broken)?;
            chunk.clear();
        }
        sink.flush().map_err(broken)
    }

    /// Returns the next message. Any data before it goes to the spool.
    fn receive(&self) -> io::Result<Seen> {
        let mut frames = self.frames.borrow_mut();
        loop {
            let frame = frames.receive().and_then(|frame| frame.ok_or(io::ErrorKind::UnexpectedEof.into()));
            match frame.map_err(|error| io::Error::other(self.agent.connection_error(&error)))? {
                Frame::Message(seen) => return Ok(seen),
                Frame::Data(_) if frames.data().is_empty() || self.spool.len()? > self.spool_limit => {
                    return Err(unexpected());
                }
                Frame::Data(_) => _ = self.spool.add(frames.data())?,
            }
        }
    }

    /// Takes the end of an answer. Returns false if the path is gone, or something is in the way.
    fn end_of(&self, seen: Seen) -> io::Result<bool> {
        match seen {
            Seen::End => Ok(true),
            Seen::Gone | Seen::Blocked => Ok(false),
            Seen::Failed(failure) => Err(io::Error::other(guest_error(failure))),
            Seen::Entry(_) => Err(unexpected()),
        }
    }

    /// A file's mode is given as it would be on the host, where it has `host_mode`.
    fn read(&self, place: &[u8], host_mode: Option<u32>) -> io::Result<Found> {
        self.request(&[Look::Describe(place.into()), Look::Read(place.into())], io::empty())?;
        let (entry, described) = match self.receive()? {
            Seen::Entry(entry) => (Some(entry), self.receive()?),
            other => (None, other),
        };
        let start = self.spool.len()?;
        let read = self.receive()?;

        let entry = match (entry, described) {
            (Some(entry), Seen::End) => entry,
            (_, Seen::Blocked) => return Err(io::ErrorKind::NotADirectory.into()),
            (_, other) => return self.end_of(other).map(|_| Found::Nothing),
        };
        Ok(match entry.kind {
            Kind::Folder => Found::Item(Item::Folder),
            Kind::Symlink(target) if target.len() <= MAX_PATH => Found::Item(Item::Symlink(Text::of(target))),
            Kind::Symlink(_) | Kind::Special => Found::Special,
            Kind::File(_) if !self.end_of(read)? => Found::Nothing,
            Kind::File(_) => Found::Item(Item::File {
                mode: mode_on_host(entry.mode, host_mode, self.umask),
                content: self.spool.since(start)?,
            }),
        })
    }

    /// The names in a folder. One that is missing has none.
    pub fn names(&self, place: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.request(&[Look::List(place.into())], io::empty())?;
        let mut names = Vec::new();
        loop {
            match self.receive()? {
                Seen::Entry(entry) if entry.name.len() <= MAX_NAME && names.len() < MAX_ENTRIES => {
                    names.push(entry.name)
                }
                end => return self.end_of(end).map(|_| names),
            }
        }
    }

    /// Returns false if the guest does not have `found` there.
    pub fn change(&self, place: &[u8], found: &Found, new: Option<&Item>) -> io::Result<bool> {
        let expected = match found {
            Found::Nothing => Expected::Nothing,
            Found::Special => return Ok(false),
            Found::Item(Item::Folder) => Expected::Folder,
            Found::Item(Item::Symlink(target)) => Expected::Symlink(target.bytes()),
            Found::Item(Item::File { content, .. }) => {
                Expected::File(*Digest::copy(content.reader(), io::sink())?.0.as_bytes())
            }
        };
        let (new, data): (_, Box<dyn Read>) = match new {
            Some(Item::File { mode, content }) => {
                (Some((Kind::File(content.len()), *mode)), Box::new(content.reader()))
            }
            Some(Item::Symlink(target)) => {
                (Some((Kind::Symlink(target.bytes()), 0o777)), Box::new(io::empty()))
            }
            Some(Item::Folder) => (Some((Kind::Folder, 0o755)), Box::new(io::empty())),
            None => (None, Box::new(io::empty())),
        };

        let change = Change { path: place.into(), expected, new, is_in_place: self.is_single_file };
        self.request(&[Look::Change(change)], data)?;
        let is_made = self.end_of(self.receive()?)?;
        self.written.borrow_mut().extend(is_made.then(|| place.into()));
        Ok(is_made)
    }
}

impl Tree for GuestTree<'_> {
    /// Init makes the parents of whatever is put.
    fn look_up<'a>(&'a self, edit: &'a Edit, _: bool) -> io::Result<Box<dyn Entry + 'a>> {
        let host_mode = [&edit.old, &edit.new].into_iter().flatten().find_map(Item::mode);
        Ok(Box::new(GuestEntry { tree: self, place: &edit.place, found: self.read(&edit.place, host_mode)? }))
    }

    fn flush(&self, done: &[&Edit]) -> io::Result<()> {
        let written = self.written.take();
        let is_all_ours = done.iter().all(|edit| written.contains(&edit.place));
        self.request(&[if is_all_ours { Look::FlushChanges } else { Look::Flush }], io::empty())?;
        if self.end_of(self.receive()?)? { Ok(()) } else { Err(unexpected()) }
    }
}

impl Entry for GuestEntry<'_> {
    fn read_item(&self) -> io::Result<Found> {
        Ok(self.found.clone())
    }

    fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        self.tree.names(self.place)
    }

    fn remove(&self) -> io::Result<bool> {
        self.tree.change(self.place, &self.found, None)
    }

    fn put(&self, item: &Item) -> io::Result<bool> {
        self.tree.change(self.place, &self.found, Some(item))
    }
}
