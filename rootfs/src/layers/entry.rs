//! What one tar entry asks for (OCI image specification, "Image Layer Filesystem Changeset").

use mkext4::{Meta, SpecialKind};
use tar_core::EntryType;

use super::archive::Entry;
use super::sparse::Shape;
use super::tree::{Kind, Node, Origin};
use crate::Error;
use crate::error::Result;
use crate::limits::{MAX_TIMESTAMP, MIN_TIMESTAMP};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";

/// Linux allows no longer target.
const MAX_TARGET: usize = 4095;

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
    /// The change, and the path that it applies to.
    pub fn of(entry: Entry, origin: Origin, has_whiteouts: bool) -> Result<(Vec<String>, Self)> {
        let mut path = components(&entry.path)?;
        if path.pop_if(|name| has_whiteouts && name == OPAQUE).is_some() {
            return Ok((path, Self::Opaque));
        }
        if let Some(name) = path.last_mut().filter(|name| has_whiteouts && name.starts_with(WHITEOUT)) {
            name.drain(..WHITEOUT.len());
            return Ok((path, Self::Whiteout));
        }

        let [major, minor] = entry.device;
        let kind = match entry.kind {
            EntryType::Link => return Ok((path, Self::Link(components(&entry.target)?))),
            EntryType::Directory => Kind::Folder(Default::default()),
            // Old archives mark a folder only by its trailing slash.
            EntryType::Regular if entry.path.ends_with('/') => Kind::Folder(Default::default()),
            EntryType::Regular | EntryType::Continuous | EntryType::GnuSparse => {
                Kind::File(Shape::new(entry.pieces.as_deref(), entry.len), origin)
            }
            EntryType::Symlink if entry.target.len() > MAX_TARGET => {
                return Err(Error::TooLarge(format!(
                    "{:?} links to a path of over {MAX_TARGET} bytes",
                    entry.path
                )));
            }
            EntryType::Symlink => Kind::Symlink(entry.target),
            EntryType::Char => Kind::Special(SpecialKind::Char { major, minor }),
            EntryType::Block => Kind::Special(SpecialKind::Block { major, minor }),
            EntryType::Fifo => Kind::Special(SpecialKind::Fifo),
            other => return Err(Error::Unsupported(format!("{:?} has the tar type {other:?}", entry.path))),
        };

        let malformed = |what| Error::Corrupt(format!("{:?} has {what}", entry.path));
        let [Ok(uid), Ok(gid)] = entry.owner.map(u32::try_from) else {
            return Err(malformed("an impossible owner"));
        };
        let kept = entry.xattrs.into_iter().filter(|(name, _)| is_kept(name));
        let on_disk = |(name, value): (String, Vec<u8>)| {
            let value = if name.starts_with(ACL) {
                pack_acl(&value).ok_or_else(|| malformed("a malformed ACL"))?
            } else {
                value
            };
            Ok((name, value))
        };
        let meta = Meta::new(
            (entry.mode & 0o7777) as u16,
            uid,
            gid,
            (entry.mtime.0.clamp(MIN_TIMESTAMP, MAX_TIMESTAMP), entry.mtime.1),
        );
        Ok((path, Self::Add(Node { meta, xattrs: kept.map(on_disk).collect::<Result<_>>()?, kind })))
    }
}

/// The names along `path`, which must not climb out of the root.
fn components(path: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => {
                if names.pop().is_none() {
                    return Err(Error::Corrupt(format!("{path:?} climbs out of the image")));
                }
            }
            name => names.push(name.to_owned()),
        }
    }
    Ok(names)
}

const ACL: &str = "system.posix_acl_";

/// Whether to keep an extended attribute. Other namespaces mean nothing to Linux, overlayfs would obey its
/// own attributes, and an SELinux label belongs to the host that built the image.
fn is_kept(xattr: &str) -> bool {
    ["user.", "security.", "trusted.", ACL].iter().any(|space| xattr.starts_with(space))
        && !xattr.starts_with("trusted.overlay.")
        && xattr != "security.selinux"
}

/// ext4 stores an ACL under another version number, with an ID only in the entries that need one.
fn pack_acl(xattr: &[u8]) -> Option<Vec<u8>> {
    const NAMED_USER: u8 = 2;
    const NAMED_GROUP: u8 = 8;
    let (entries, []) = xattr.strip_prefix(&2u32.to_le_bytes())?.as_chunks::<8>() else { return None };
    let packed = entries
        .iter()
        .flat_map(|entry| &entry[..if matches!(entry[0], NAMED_USER | NAMED_GROUP) { 8 } else { 4 }]);
    Some(1u32.to_le_bytes().into_iter().chain(packed.copied()).collect())
}
