//! What one tar entry asks for (OCI image specification, "Image Layer Filesystem Changeset").

use std::io::{self, Read};

use mkext4::{Meta, SpecialKind};
use tar::{Entry, EntryType, Header};

use super::tree::{Kind, Node, Origin};
use crate::Error;
use crate::error::Result;

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
const XATTR: &str = "SCHILY.xattr.";

pub enum Change {
    Add(Node),
    /// Adds another name for the file at this path.
    Link(Vec<String>),
    /// Removes what lower layers have at the path.
    Whiteout,
    /// Removes what lower layers have inside the path.
    Opaque,
}

impl Change {
    /// The change and the path it applies to, or nothing for an entry that is not part of the tree.
    pub fn read(entry: &mut Entry<'_, impl Read>, origin: Origin) -> Result<Option<(Vec<String>, Self)>> {
        if entry.header().entry_type() == EntryType::XGlobalHeader {
            return Ok(None);
        }
        let name = text(&entry.path_bytes())?;
        let mut path = components(&name)?;
        match path.last_mut() {
            Some(last) if last == OPAQUE => {
                path.pop();
                return Ok(Some((path, Self::Opaque)));
            }
            Some(last) if last.starts_with(WHITEOUT) => {
                last.drain(..WHITEOUT.len());
                return Ok(Some((path, Self::Whiteout)));
            }
            _ => {}
        }
        let malformed =
            |error: io::Error| Error::Corrupt(format!("the header of {name:?} is malformed: {error}"));
        let target = text(&entry.link_name_bytes().unwrap_or_default())?;
        let header = entry.header();
        let kind = match header.entry_type() {
            EntryType::Link => return Ok(Some((path, Self::Link(components(&target)?)))),
            // Old archives mark a folder only by its trailing slash.
            EntryType::Directory => Kind::Folder(Default::default()),
            EntryType::Regular if name.ends_with('/') => Kind::Folder(Default::default()),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                Kind::File(entry.size(), origin)
            }
            EntryType::Symlink => Kind::Symlink(target),
            EntryType::Char | EntryType::Block | EntryType::Fifo => {
                Kind::Special(special(header).map_err(malformed)?)
            }
            other => {
                return Err(Error::Unsupported(format!(
                    "{name:?} has the tar type {:?}",
                    other.as_byte() as char
                )));
            }
        };
        let mut node = Node { meta: meta(header).map_err(malformed)?, xattrs: Vec::new(), kind };
        for extension in entry.pax_extensions().map_err(malformed)?.into_iter().flatten() {
            let extension = extension.map_err(malformed)?;
            let (key, value) = (text(extension.key_bytes())?, extension.value_bytes());
            if key.starts_with("GNU.sparse.") {
                return Err(Error::Unsupported(format!("{name:?} is a sparse file in PAX form")));
            }
            node.xattrs.extend(
                key.strip_prefix(XATTR).filter(|name| is_kept(name)).map(|name| (name.into(), value.into())),
            );
        }
        Ok(Some((path, Self::Add(node))))
    }
}

fn text(bytes: &[u8]) -> Result<String> {
    let not_text = |_| Error::Unsupported(format!("the name \"{}\" is not UTF-8", bytes.escape_ascii()));
    str::from_utf8(bytes).map(str::to_owned).map_err(not_text)
}

/// The names along `path`, which must not climb out of the root.
fn components(path: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => {
                _ = names.pop().ok_or_else(|| Error::Corrupt(format!("{path:?} climbs out of the image")))?
            }
            name => names.push(name.to_owned()),
        }
    }
    Ok(names)
}

fn meta(header: &Header) -> io::Result<Meta> {
    let id = |id: u64| u32::try_from(id).map_err(io::Error::other);
    let mode = (header.mode()? & 0o7777) as u16;
    Ok(Meta::new(mode, id(header.uid()?)?, id(header.gid()?)?, (header.mtime()? as i64, 0)))
}

fn special(header: &Header) -> io::Result<SpecialKind> {
    if header.entry_type() == EntryType::Fifo {
        return Ok(SpecialKind::Fifo);
    }
    let (major, minor) = (header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0));
    Ok(if header.entry_type() == EntryType::Char {
        SpecialKind::Char { major, minor }
    } else {
        SpecialKind::Block { major, minor }
    })
}

/// Other namespaces mean nothing to Linux, and overlayfs would obey its own attributes.
fn is_kept(xattr: &str) -> bool {
    ["user.", "security.", "trusted."].iter().any(|space| xattr.starts_with(space))
        && !xattr.starts_with("trusted.overlay.")
}
