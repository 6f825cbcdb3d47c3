//! Takes objects from a guest into the host's repository.
//!
//! The guest sends them whole and uncompressed, so no pack or delta of its making is ever parsed. Each is checked
//! against its name, and as `git fsck` would for what can do harm. Only those that the wanted commits reach are
//! written, and each after all that it refers to.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::PathBuf;
use std::sync::Arc;

use gix_hash::ObjectId;
use gix_object::{CommitRef, Exists, Find, FindHeader, Kind, TreeRef, Write};
use gix_validate::path::component;

use super::repository::{Repository, git_error};
use crate::sync::item::Content;

const MAX_OBJECTS: usize = 2_000_000;

/// The longest commit or tree. Each is held in memory.
const MAX_PARSED_LEN: u64 = 32 << 20;

const MAX_HEADER_LEN: u64 = 128;
const FILES_SYNCED_AT_ONCE: usize = 32;

/// The host's objects.
pub struct Objects {
    store: gix_odb::Handle,
    folder: PathBuf,
    hash: gix_hash::Kind,
}

/// What a guest has sent.
pub struct Received(HashMap<ObjectId, (Kind, Content)>);

fn refuse<T>(why: impl std::fmt::Display) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::InvalidData, why.to_string()))
}

impl Received {
    /// Indexes the output of `git cat-file --batch`.
    pub fn index(file: File) -> io::Result<Self> {
        let (len, file) = (file.metadata()?.len(), Arc::new(file));
        let mut reader = BufReader::new(&*file);
        reader.rewind()?;

        let (mut objects, mut offset) = (HashMap::new(), 0);
        while offset < len {
            let mut header = String::new();
            offset += reader.by_ref().take(MAX_HEADER_LEN).read_line(&mut header)? as u64;
            let parse = || {
                let [id, kind, size] = header.split_ascii_whitespace().collect::<Vec<_>>()[..] else {
                    return None;
                };
                let size = size.parse::<u64>().ok().filter(|size| *size < len - offset)?;
                Some((ObjectId::from_hex(id.as_bytes()).ok()?, Kind::from_bytes(kind.as_bytes()).ok()?, size))
            };
            let Some((id, kind, size)) = parse() else { return refuse("it is not a series of objects") };
            if objects.len() == MAX_OBJECTS {
                return refuse(format_args!("it has more than {MAX_OBJECTS} objects"));
            }
            objects.insert(id, (kind, Content::within(&file, offset, size)));
            offset += size + 1;
            reader.seek_relative(size as i64 + 1)?;
        }
        Ok(Self(objects))
    }
}

impl Objects {
    pub fn of(repository: &Repository) -> io::Result<Self> {
        let (folder, hash) = (repository.common_dir.join("objects"), repository.hash_kind());
        Ok(Self { store: gix_odb::at(&folder, hash)?, folder, hash })
    }

    pub fn parse_id(&self, text: &str) -> Option<ObjectId> {
        ObjectId::from_hex(text.as_bytes()).ok().filter(|id| id.kind() == self.hash)
    }

    pub fn has(&self, id: ObjectId) -> bool {
        self.store.exists(&id)
    }

    /// The bytes of an object that is of this `kind`.
    fn read(&self, id: ObjectId, kind: Kind) -> io::Result<Vec<u8>> {
        let mut buffer = Vec::new();
        match self.store.try_find(&id, &mut buffer).map_err(git_error)? {
            Some(found) if found.kind == kind => Ok(found.data.into()),
            _ => Err(io::Error::other(format!("the {kind} {id} is missing"))),
        }
    }

    /// A commit's tree and its parents.
    pub fn commit(&self, id: ObjectId) -> io::Result<(ObjectId, Vec<ObjectId>)> {
        let bytes = self.read(id, Kind::Commit)?;
        let commit = CommitRef::from_bytes(&bytes, self.hash).map_err(git_error)?;
        Ok((commit.tree(), commit.parents().collect()))
    }

    pub fn tree(&self, id: ObjectId) -> io::Result<gix_object::Tree> {
        if id == self.hash.empty_tree() {
            return Ok(gix_object::Tree::empty());
        }
        Ok(TreeRef::from_bytes(&self.read(id, Kind::Tree)?, self.hash).map_err(git_error)?.into_owned())
    }

    /// Durably adds what it lacks of the commits `tips`. If any object is refused, none is written.
    pub fn add(&self, received: &Received, tips: &[ObjectId]) -> io::Result<()> {
        let loose = gix_odb::loose::Store::at(&self.folder, self.hash);
        let mut written = HashSet::new();
        for id in self.missing_in_order(received, tips)? {
            let (kind, content) = &received.0[&id];
            if loose.write_stream(*kind, content.len(), &mut content.reader()).map_err(git_error)? != id {
                return refuse(format_args!("the {kind} {id} has another hash"));
            }
            written.extend(loose.object_path(&id).ancestors().take(3).map(PathBuf::from));
        }

        for paths in Vec::from_iter(written).chunks(FILES_SYNCED_AT_ONCE) {
            base::durable::sync_together(&paths.iter().map(File::open).collect::<io::Result<Vec<_>>>()?)?;
        }
        Ok(())
    }

    /// Lists each object after those that it refers to.
    fn missing_in_order(&self, received: &Received, tips: &[ObjectId]) -> io::Result<Vec<ObjectId>> {
        let (mut order, mut seen) = (Vec::new(), HashSet::new());
        let mut pending: Vec<_> = tips.iter().map(|id| (*id, Kind::Commit, false)).collect();
        while let Some((id, kind, is_expanded)) = pending.pop() {
            if is_expanded {
                order.push(id);
            } else if seen.insert((id, kind)) {
                match (self.store.try_header(&id).map_err(git_error)?, received.0.get(&id)) {
                    (Some(own), _) if own.kind == kind => {}
                    (None, None) if kind == Kind::Tree && id == self.hash.empty_tree() => {}
                    (None, Some((sent, content))) if *sent == kind => {
                        pending.push((id, kind, true));
                        let links =
                            self.check(id, kind, content)?.into_iter().filter(|link| !seen.contains(link));
                        pending.extend(links.map(|(id, kind)| (id, kind, false)));
                        if pending.len() > 2 * MAX_OBJECTS {
                            return refuse("its trees have too many entries");
                        }
                    }
                    _ => return refuse(format_args!("the {kind} {id} is missing")),
                }
            }
        }
        Ok(order)
    }

    /// Returns the objects that this one refers to.
    fn check(&self, id: ObjectId, kind: Kind, content: &Content) -> io::Result<Vec<(ObjectId, Kind)>> {
        if kind != Kind::Blob && content.len() > MAX_PARSED_LEN {
            return refuse(format_args!("the {kind} {id} is over {} MiB", MAX_PARSED_LEN >> 20));
        }
        let mut hasher = gix_hash::io::Write::new(io::sink(), self.hash);
        io::copy(
            &mut gix_object::encode::loose_header(kind, content.len()).chain(content.reader()),
            &mut hasher,
        )?;
        if hasher.hash.try_finalize().ok() != Some(id) {
            return refuse(format_args!("the {kind} {id} has another hash"));
        }
        if kind == Kind::Blob {
            return Ok(Vec::new());
        }

        let mut bytes = Vec::new();
        content.reader().read_to_end(&mut bytes)?;
        let links =
            if kind == Kind::Commit { self.links_of_commit(&bytes) } else { self.links_of_tree(&bytes) };
        links.or_else(|fault| refuse(format_args!("the {kind} {id} {fault}")))
    }

    fn links_of_commit(&self, bytes: &[u8]) -> Result<Vec<(ObjectId, Kind)>, String> {
        let commit = CommitRef::from_bytes(bytes, self.hash).ok().filter(|_| !bytes.contains(&0));
        let commit = commit
            .filter(|commit| commit.author().is_ok() && commit.committer().is_ok())
            .ok_or("is malformed")?;
        Ok(commit
            .parents()
            .map(|parent| (parent, Kind::Commit))
            .chain([(commit.tree(), Kind::Tree)])
            .collect())
    }

    fn links_of_tree(&self, bytes: &[u8]) -> Result<Vec<(ObjectId, Kind)>, String> {
        let entries = TreeRef::from_bytes(bytes, self.hash).map_err(|_| "is malformed")?.entries;
        let names: HashSet<_> = entries.iter().map(|entry| entry.filename).collect();
        if names.len() != entries.len() || !entries.is_sorted() {
            return Err("has a name twice, or out of order".into());
        }

        let protection = component::Options { protect_windows: false, protect_hfs: true, protect_ntfs: true };
        let mut links = Vec::new();
        for entry in entries {
            let name = entry.filename;
            let mode = entry.mode.is_link().then_some(component::Mode::Symlink);
            if component(name, mode, protection).is_err() || matches!(&**name, b"." | b"..") {
                return Err(format!("has the name {:.100?}", name.to_string()));
            }
            match entry.mode.value() {
                0o040000 => links.push((entry.oid.into(), Kind::Tree)),
                0o100644 | 0o100664 | 0o100755 | 0o120000 => links.push((entry.oid.into(), Kind::Blob)),
                // A submodule's commit is in another repository.
                0o160000 => {}
                mode => return Err(format!("has the mode {mode:o}")),
            }
        }
        Ok(links)
    }
}
