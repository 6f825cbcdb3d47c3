//! What a workspace has changed, as an OCI layer.
//!
//! The root is compared with the image, as a program sees each. The upper folder alone would not do:
//! it hides renamed folders and shared hard links behind overlayfs's own records.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use protocol::agent::{Answer, Failure};
use protocol::frame::{self, CHUNK, Stream};
use rustix::fs::{lgetxattr, llistxattr, major, minor};
use socket2::Socket;
use tar::{EntryType, Header, HeaderMode};

use crate::root;

const WHITEOUT: &str = ".wh.";

/// Paths left out of a layer. Init writes the `etc` files at every boot, and hides `lost+found`.
const EXCLUDED: [&str; 5] = ["etc/hostname", "etc/hosts", "etc/mtab", "etc/resolv.conf", "lost+found"];

/// Linux's limit on one attribute, and on the list of their names.
const XATTR_MAX: usize = 64 << 10;

struct FrameWriter<'a>(&'a Socket);

impl Write for FrameWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(CHUNK);
        frame::send_data(self.0, Stream::Stdout, &bytes[..len]).map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Layer<'a> {
    tar: tar::Builder<BufWriter<FrameWriter<'a>>>,
    root: PathBuf,
    /// For each hard-linked file, by device and inode, the first path that it was written under.
    hard_links: HashMap<(u64, u64), PathBuf>,
    /// Folders still to compare, each with the matching folder in the image if there is one.
    pending: Vec<(PathBuf, Option<PathBuf>)>,
}

pub fn send(whole: bool, connection: &Socket) -> Answer<()> {
    let failure_at = |path: &Path, error| Failure::with(Path::new("/").join(path).display(), error);
    let root = root::detached_copy("/").map_err(|error| failure_at("".as_ref(), error))?;
    let mut layer = Layer {
        tar: tar::Builder::new(BufWriter::with_capacity(CHUNK, FrameWriter(connection))),
        root: root::path_of(&root),
        hard_links: HashMap::new(),
        pending: vec![(PathBuf::new(), root::original_image().filter(|_| !whole))],
    };

    while let Some((folder, image)) = layer.pending.pop() {
        let list = |path: &Path| names(path).map_err(|error| failure_at(&folder, error));
        let mut entries = list(&layer.root.join(&folder))?;
        if let Some(image) = &image {
            entries.extend(list(image)?);
        }
        entries.sort();
        entries.dedup();

        for name in entries {
            let path = folder.join(&name);
            let in_image = image.as_ref().map(|image| image.join(&name));
            layer.compare(&path, in_image).map_err(|error| failure_at(&path, error))?;
        }
    }
    layer.tar.into_inner().and_then(|mut sink| sink.flush()).map_err(|error| failure_at("".as_ref(), error))
}

fn names(folder: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
}

/// Any change updates the ctime. The inode number tells apart two of the image's files that a rename
/// has swapped.
fn is_same(now: &Metadata, then: &Metadata) -> bool {
    let identity = |file: &Metadata| {
        (file.mode(), file.ctime(), file.ctime_nsec(), (!file.is_dir()).then(|| file.ino()))
    };
    identity(now) == identity(then) && (now.uid(), now.gid()) == (then.uid(), then.gid())
}

impl Layer<'_> {
    fn compare(&mut self, path: &Path, in_image: Option<PathBuf>) -> io::Result<()> {
        let name = path.file_name().unwrap_or_default();
        if EXCLUDED.iter().any(|skipped| path == Path::new(skipped)) {
            return Ok(());
        }
        if name.as_bytes().starts_with(WHITEOUT.as_bytes()) {
            return Err(io::Error::other("an image cannot hold a name that starts with .wh."));
        }

        let then = in_image.as_ref().and_then(|path| path.symlink_metadata().ok());
        let now = match self.root.join(path).symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            // Tar has no way to hold a socket.
            found => Some(found?).filter(|found| !found.file_type().is_socket()),
        };

        match now {
            Some(now) => {
                if now.is_dir() {
                    let was_dir = then.as_ref().is_some_and(Metadata::is_dir);
                    self.pending.push((path.into(), in_image.filter(|_| was_dir)));
                }
                if then.is_some_and(|then| is_same(&now, &then)) { Ok(()) } else { self.add(path, &now) }
            }
            None if then.is_some() => {
                let mut header = Header::new_gnu();
                header.set_size(0);
                header.set_mode(0);
                header.set_uid(0);
                header.set_gid(0);
                let marker = path.with_file_name([WHITEOUT.as_ref(), name].join("".as_ref()));
                self.tar.append_data(&mut header, marker, io::empty())
            }
            None => Ok(()),
        }
    }

    fn add(&mut self, path: &Path, found: &Metadata) -> io::Result<()> {
        let source = self.root.join(path);
        let mut header = Header::new_gnu();
        header.set_metadata_in_mode(found, HeaderMode::Complete);
        header.set_mode(found.mode() & 0o7777);
        header.set_mtime(found.mtime().try_into().unwrap_or(0));

        if found.nlink() > 1 && !found.is_dir() {
            let first = self.hard_links.entry((found.dev(), found.ino())).or_insert_with(|| path.into());
            if first != path {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return self.tar.append_link(&mut header, path, &*first);
            }
        }

        let mut records = xattrs(&source)?;
        if found.is_symlink() {
            // The header's own field is short, and the tar crate would normalize the target.
            records.push(("linkpath".into(), fs::read_link(&source)?.as_os_str().as_bytes().into()));
        }
        self.tar.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), &value[..])))?;

        if found.is_file() {
            return self.tar.append_data(&mut header, path, File::open(source)?);
        }
        header.set_device_major(major(found.rdev()))?;
        header.set_device_minor(minor(found.rdev()))?;
        self.tar.append_data(&mut header, path, io::empty())
    }
}

fn xattrs(path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut names = Vec::with_capacity(XATTR_MAX);
    llistxattr(path, rustix::buffer::spare_capacity(&mut names))?;
    let record = |name: &[u8]| {
        let mut value = Vec::with_capacity(XATTR_MAX);
        lgetxattr(path, name, rustix::buffer::spare_capacity(&mut value))?;
        Ok((format!("SCHILY.xattr.{}", String::from_utf8_lossy(name)), value))
    };
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(record).collect()
}
