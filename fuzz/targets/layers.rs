//! OCI layers merge into a true tree, with the files that a plain model gives, and ext4 has room for it.

#![no_main]
#![expect(dead_code, reason = "only a part of rootfs is compiled in")]

#[path = "../../rootfs/src/error.rs"]
mod error;
#[path = "../../rootfs/src/ext4/mod.rs"]
#[expect(unused_imports, reason = "as above")]
mod ext4;
#[path = "../../rootfs/src/layers/mod.rs"]
#[expect(unused_imports, reason = "as above")]
mod layers;
#[path = "../../rootfs/src/limits.rs"]
mod limits;
#[path = "../../rootfs/src/oci.rs"]
mod oci;
#[path = "../../rootfs/src/reference.rs"]
mod reference;

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::os::fd::AsRawFd;

use arbitrary::Arbitrary;
use base::Digest;
use base::{Amount, Progress, Silent};
use error::Error;
use layers::{Kind, Layer, NodeId, Origin, Tree};
use microagent_fuzz::input::{Number, stream};
use microagent_fuzz::memory_file;
use reference::ImageName;
use tar::{EntryType, Header};

const OPAQUE: &str = ".wh..wh..opq";

#[derive(Debug, Arbitrary)]
struct Path(Vec<u8>);

impl Path {
    fn text(&self) -> String {
        let (long, deep) = ("n".repeat(256), "d/".repeat(200));
        let common = ["a", "b", "c", ".wh.a", ".wh.b", OPAQUE, "..", "."];
        let rare = ["", ".wh.", ".wh...", "lost+found", "a\0b", &long, &long[1..], &deep];
        let name = |choice: &u8| if *choice < 224 { common } else { rare }[usize::from(choice % 8)];
        Vec::from_iter(self.0.iter().take(5).map(name)).join("/")
    }
}

#[derive(Debug, Arbitrary)]
enum What {
    File(Number),
    /// The hole before each piece, and its length. The map is in the headers or else in the data.
    Sparse(Vec<(Number, u8)>, bool),
    Folder,
    Symlink(Path),
    Link(Path),
    Other(u8),
}

#[derive(Debug, Arbitrary)]
enum Value {
    Number(Number),
    Bytes(Vec<u8>),
    Long(u16),
    Acl(Vec<[u8; 8]>),
}

const PAX_KEYS: &str = "mtime uid gid size path linkpath \
    SCHILY.xattr.user.a SCHILY.xattr.user.b SCHILY.xattr.user. SCHILY.xattr.security.capability \
    SCHILY.xattr.trusted.overlay.opaque SCHILY.xattr.system.posix_acl_access SCHILY.xattr.system.posix_acl_ \
    GNU.sparse.map GNU.sparse.size GNU.sparse.realsize GNU.sparse.offset GNU.sparse.numbytes \
    GNU.sparse.major GNU.sparse.minor GNU.sparse.name";

#[derive(Debug, Arbitrary)]
struct Entry {
    path: Path,
    what: What,
    records: Vec<(u8, Value)>,
    /// Bytes of its header to replace, before that is summed.
    pokes: Vec<(u16, u8)>,
}

fn append(archive: &mut Vec<u8>, kind: EntryType, data: &[u8], pokes: &[(u16, u8)]) {
    let mut header = Header::new_gnu();
    header.set_path("entry").and(header.set_device_major(1)).and(header.set_device_minor(3)).unwrap();
    header.set_entry_type(kind);
    header.set_size(data.len() as u64);
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    pokes.iter().for_each(|(at, byte)| header.as_mut_bytes()[usize::from(at % 512)] = *byte);
    header.set_cksum();
    archive.extend([header.as_bytes(), data].concat());
    archive.resize(archive.len().next_multiple_of(512), 0);
}

impl Entry {
    fn write(&self, archive: &mut Vec<u8>) {
        let mut pax = Vec::new();
        let mut record = |key: &str, value: &[u8]| {
            pax.extend(
                [format!("{:06} {key}=", key.len() + value.len() + 9).as_bytes(), value, b"\n"].concat(),
            );
        };
        record("path", self.path.text().as_bytes());
        if let What::Symlink(target) | What::Link(target) = &self.what {
            record("linkpath", target.text().as_bytes());
        }
        let (kind, data) = match &self.what {
            What::File(len) => (EntryType::Regular, stream(0, len.up_to(9000))),
            What::Sparse(pieces, is_in_headers) => {
                let (mut map, mut end, mut data) = (Vec::new(), 0u64, Vec::new());
                for (hole, len) in pieces {
                    map.extend(
                        [end.wrapping_add(hole.get()), (*len).into()].map(|number| number.to_string()),
                    );
                    end = end.wrapping_add(hole.get()).wrapping_add((*len).into());
                    data.extend(stream(0, (*len).into()));
                }
                if *is_in_headers {
                    record("GNU.sparse.size", end.to_string().as_bytes());
                    record("GNU.sparse.map", map.join(",").as_bytes());
                } else {
                    record("GNU.sparse.major", b"1");
                    record("GNU.sparse.minor", b"0");
                    record("GNU.sparse.realsize", end.to_string().as_bytes());
                    let mut map = format!("{}\n{}\n", pieces.len(), map.join("\n")).into_bytes();
                    map.resize(map.len().next_multiple_of(512), 0);
                    data.splice(..0, map);
                }
                (EntryType::Regular, data)
            }
            What::Folder => (EntryType::Directory, Vec::new()),
            What::Symlink(_) => (EntryType::Symlink, Vec::new()),
            What::Link(_) => (EntryType::Link, Vec::new()),
            What::Other(kind) => (EntryType::new(*kind), Vec::new()),
        };
        for (key, value) in self.records.iter().take(8) {
            let key = PAX_KEYS.split(' ').cycle().nth((*key).into()).unwrap();
            match value {
                Value::Number(number) => record(key, number.get().to_string().as_bytes()),
                Value::Bytes(bytes) => record(key, bytes),
                Value::Long(len) => record(key, &vec![b'v'; usize::from(len % 5000)]),
                Value::Acl(entries) => record(key, &[&[2, 0, 0, 0], entries.as_flattened()].concat()),
            }
        }
        append(archive, EntryType::XHeader, &pax, &[]);
        append(archive, kind, &data, &self.pokes);
    }
}

#[derive(Debug, Arbitrary)]
struct Blob {
    entries: Vec<Entry>,
    compression: u8,
    /// Where it is cut off, and what follows.
    ending: Option<(Number, Vec<u8>)>,
}

impl Blob {
    fn bytes(&self) -> std::io::Result<Vec<u8>> {
        let mut archive = Vec::new();
        self.entries.iter().for_each(|entry| entry.write(&mut archive));
        archive.extend([0; 1024]);
        let mut blob = match self.compression {
            254 => zstd::encode_all(&archive[..], 1)?,
            255 => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
                encoder.write_all(&archive).and_then(|()| encoder.finish())?
            }
            _ => archive,
        };
        if let Some((at, rest)) = &self.ending {
            blob.splice(at.up_to(blob.len()).., rest.iter().copied());
        }
        Ok(blob)
    }
}

/// All but the folders, by path. A regular file has the entry that holds its contents.
type Files = BTreeMap<Vec<String>, Option<Origin>>;

/// What the layers give by the specification, unless they are spoiled or lead through a symlink.
fn model(blobs: &[Blob]) -> Option<Files> {
    let mut files = BTreeMap::<Vec<String>, (usize, Option<Origin>)>::new();
    for (layer, blob) in blobs.iter().enumerate() {
        blob.ending.is_none().then_some(())?;
        for (position, entry) in blob.entries.iter().enumerate() {
            (entry.records.is_empty() && entry.pokes.is_empty()).then_some(())?;
            let names = |path: &Path| {
                let mut names = Vec::<String>::new();
                for name in path.text().split('/').filter(|name| !matches!(*name, "" | ".")) {
                    if name == ".." { _ = names.pop() } else { names.push(name.into()) }
                }
                (0..names.len()).all(|depth| !files.contains_key(&names[..depth])).then_some(names)
            };
            let mut path = names(&entry.path)?;
            let is_folder = entry.path.text().ends_with('/');
            let added = match &entry.what {
                What::Other(_) => return None,
                _ if path.last().is_some_and(|name| name.starts_with(".wh.")) => {
                    let marker = path.pop()?;
                    path.extend((marker != OPAQUE).then(|| marker[4..].into()));
                    files.retain(|file, (added_by, _)| *added_by == layer || !file.starts_with(&path));
                    continue;
                }
                What::File(_) | What::Sparse(..) if !is_folder => Some(Origin { layer, position }),
                What::Symlink(_) => None,
                What::Link(target) => files[&names(target)?].1,
                _ => {
                    files.remove(&path);
                    continue;
                }
            };
            files.retain(|file, _| !file.starts_with(&path));
            files.insert(path, (layer, added));
        }
    }
    Some(files.into_iter().map(|(path, (_, origin))| (path, origin)).collect())
}

fn walk(tree: &Tree, id: NodeId, path: &mut Vec<String>, folders: &mut HashSet<NodeId>, files: &mut Files) {
    let node = tree.node(id);
    assert!(path.len() <= limits::MAX_DEPTH + 1);
    assert!(node.xattrs.iter().all(|(name, _)| !name.starts_with("trusted.overlay.")));
    match &node.kind {
        Kind::Folder(names) => {
            assert!(folders.insert(id), "a folder has two names");
            for (name, entry) in names {
                assert!(!matches!(name.as_str(), "" | "." | "..") && !name.contains('/'));
                path.push(name.clone());
                walk(tree, entry.node, path, folders, files);
                path.pop();
            }
        }
        Kind::File(_, origin) => _ = files.insert(path.clone(), Some(*origin)),
        _ => _ = files.insert(path.clone(), None),
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Blob>)| {
    let (is_written, blobs) = (input.0, &input.1[..input.1.len().min(4)]);
    let (digest, stored) = (Digest::of(""), Vec::from_iter(blobs.iter().map(|_| memory_file(0))));
    let layers = Vec::from_iter(blobs.iter().zip(&stored).map(|(blob, mut file)| {
        let size = file.write(&blob.bytes().unwrap()).unwrap() as u64;
        Layer {
            digest,
            path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(),
            size,
            has_whiteouts: true,
        }
    }));
    let tree = match layers::merge(&layers, &*Silent.begin("", Amount::Items(0))) {
        Ok(tree) => tree,
        Err(error) => return assert!(!matches!(error, Error::Io(..)), "the host was blamed: {error}"),
    };
    let mut files = Files::new();
    walk(&tree, Tree::ROOT, &mut Vec::new(), &mut HashSet::new(), &mut files);
    model(blobs).inspect(|expected| assert_eq!(&files, expected));
    if is_written {
        let disk = (&memory_file(0), "disk".as_ref());
        // It may refuse a name or an attribute, but never the whole for want of room.
        let wants_room = |reason: &str| {
            ["image full", "too small", "inode table", "inodes needed"]
                .iter()
                .any(|words| reason.contains(words))
        };
        match ext4::write_image(&layers, digest, ext4::Purpose::Image(None), disk, &Silent) {
            Err(Error::Unsupported(reason)) => assert!(!wants_room(&reason), "{reason}"),
            written => written.unwrap(),
        }
    }
});
