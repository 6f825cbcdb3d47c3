//! The merged tree of an image, without its files' contents.

use std::collections::BTreeMap;

use mkext4::{Meta, SpecialKind};

use super::entry::Change;
use super::sparse::Shape;
use crate::Error;
use crate::error::Result;
use crate::limits::{BLOCK_SIZE, MAX_DEPTH, MAX_ENTRIES, MAX_FOLDERS, MAX_METADATA_BYTES, MAX_SYMLINKS};

pub type NodeId = usize;

/// Which entry of which layer holds a file's contents.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub layer: usize,
    pub position: usize,
}

/// An inode. Hard links are several names for one node.
pub struct Node {
    pub meta: Meta,
    pub xattrs: Vec<(String, Vec<u8>)>,
    pub kind: Kind,
}

pub enum Kind {
    Folder(BTreeMap<String, DirEntry>),
    File(Shape, Origin),
    Symlink(String),
    Special(SpecialKind),
}

/// An entry of a folder.
#[derive(Clone, Copy)]
pub struct DirEntry {
    pub node: NodeId,
    /// The last layer to add this, or anything under it. A whiteout does not remove what its own layer added.
    layer: usize,
}

pub struct Tree {
    nodes: Vec<Node>,
    /// Entries applied, and names that opaque markers have had to look through.
    changes: usize,
    folders: usize,
    metadata_bytes: usize,
}

fn implied_folder() -> Node {
    Node { meta: Meta::new(0o755, 0, 0, (0, 0)), xattrs: Vec::new(), kind: Kind::Folder(BTreeMap::new()) }
}

impl Default for Tree {
    fn default() -> Self {
        Self { nodes: vec![implied_folder()], changes: 0, folders: 0, metadata_bytes: 0 }
    }
}

impl Tree {
    pub const ROOT: NodeId = 0;

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }

    pub(super) fn apply(&mut self, path: &[String], change: Change, layer: usize) -> Result<()> {
        self.count_against_limits(path, &change)?;
        let corrupt = |reason: &str| Error::Corrupt(format!("{:?} {reason}", path.join("/")));
        match (path.split_last(), change) {
            (_, Change::Opaque) => {
                if let Some(folder) = self.find(&self.resolve(path)?) {
                    self.remove_lower(folder, None, layer);
                }
            }
            (Some((name, parents)), Change::Whiteout) => {
                if let Some(folder) = self.find(&self.resolve(parents)?) {
                    self.remove_lower(folder, Some(name), layer);
                }
            }
            (Some((name, parents)), Change::Add(node)) => self.add(parents, name, node, layer)?,
            (Some((name, parents)), Change::Link(target)) => {
                let node = self.find_file(&target)?.ok_or_else(|| corrupt("is a hard link to no file"))?;
                let folder = self.make_folders(parents, layer)?;
                self.insert(folder, name, DirEntry { node, layer });
            }
            (None, Change::Add(node @ Node { kind: Kind::Folder(_), .. })) => {
                self.update_folder(Self::ROOT, node);
            }
            (None, _) => return Err(corrupt("replaces the root with something that is not a folder")),
        }
        Ok(())
    }

    fn count_against_limits(&mut self, path: &[String], change: &Change) -> Result<()> {
        self.changes += 1;
        self.metadata_bytes += path.last().map_or(0, String::len);
        if let Change::Add(node) = change {
            // What does not fit in an inode takes a whole block, in memory as on the disk.
            let in_blocks =
                |len: usize| if len < 60 { len } else { len.next_multiple_of(BLOCK_SIZE as usize) };
            self.metadata_bytes +=
                in_blocks(node.xattrs.iter().map(|(name, value)| 16 + name.len() + value.len()).sum());
            self.metadata_bytes += match &node.kind {
                Kind::Symlink(target) => in_blocks(target.len()),
                Kind::File(shape, _) => shape.index_len() as usize,
                _ => 0,
            };
        }

        if self.changes.max(self.nodes.len()) > MAX_ENTRIES {
            Err(Error::TooLarge(format!("it has more than {MAX_ENTRIES} entries")))
        } else if self.folders > MAX_FOLDERS {
            Err(Error::TooLarge(format!("it has more than {MAX_FOLDERS} folders")))
        } else if self.metadata_bytes > MAX_METADATA_BYTES {
            Err(Error::TooLarge(format!(
                "it has more than {} MiB of names and attributes",
                MAX_METADATA_BYTES >> 20
            )))
        } else {
            Ok(())
        }
    }

    /// A folder over a folder keeps the contents. Anything else replaces what was there.
    fn add(&mut self, parents: &[String], name: &str, node: Node, layer: usize) -> Result<()> {
        let folder = self.make_folders(parents, layer)?;
        let id = match self.child(folder, name).filter(|old| self.is_folder(*old)) {
            Some(old) if matches!(node.kind, Kind::Folder(_)) => self.update_folder(old, node),
            _ => self.push(node),
        };
        self.insert(folder, name, DirEntry { node: id, layer });
        Ok(())
    }

    fn update_folder(&mut self, id: NodeId, node: Node) -> NodeId {
        self.nodes[id].meta = node.meta;
        self.nodes[id].xattrs = node.xattrs;
        id
    }

    /// Follows the symlinks in `path` as if the image were the whole filesystem, so that neither
    /// `..` nor an absolute target leaves it. Names that do not exist are kept.
    fn resolve(&self, path: &[String]) -> Result<Vec<String>> {
        let mut remaining: Vec<&str> = path.iter().rev().map(String::as_str).collect();
        let mut walked: Vec<(&str, Option<NodeId>)> = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = remaining.pop() {
            let here = walked.last().map_or(Some(Self::ROOT), |(_, node)| *node);
            let found = here.and_then(|folder| self.child(folder, name));
            match (name, found.map(|id| &self.nodes[id].kind)) {
                ("" | ".", _) => {}
                ("..", _) => _ = walked.pop(),
                (_, Some(Kind::Symlink(target))) => {
                    symlinks += 1;
                    if target.starts_with('/') {
                        walked.clear();
                    }
                    remaining.extend(target.rsplit('/'));
                }
                _ => walked.push((name, found)),
            }
            if symlinks > MAX_SYMLINKS {
                return Err(Error::Corrupt(format!("{:?} leads through a loop of symlinks", path.join("/"))));
            }
            if walked.len() > MAX_DEPTH {
                return Err(Error::TooLarge(format!("its folders nest more than {MAX_DEPTH} deep")));
            }
        }
        Ok(walked.into_iter().map(|(name, _)| name.to_owned()).collect())
    }

    fn make_folders(&mut self, path: &[String], layer: usize) -> Result<NodeId> {
        self.resolve(path)?.iter().try_fold(Self::ROOT, |folder, name| {
            let node = self.child(folder, name).unwrap_or_else(|| {
                self.metadata_bytes += name.len();
                self.push(implied_folder())
            });
            if !self.is_folder(node) {
                return Err(Error::Corrupt(format!(
                    "{:?} is used as a folder, and is not one",
                    path.join("/")
                )));
            }
            self.insert(folder, name, DirEntry { node, layer });
            Ok(node)
        })
    }

    /// Removes what lower layers put in `folder`: all of it, or only at and under `name`.
    fn remove_lower(&mut self, folder: NodeId, name: Option<&String>, layer: usize) {
        let Kind::Folder(names) = &mut self.nodes[folder].kind else { return };
        let kept: Vec<NodeId> = match name {
            Some(name) if names.get(name).is_some_and(|entry| entry.layer == layer) => vec![names[name].node],
            Some(name) => {
                names.remove(name);
                return;
            }
            None => {
                self.changes += names.len();
                names.retain(|_, entry| entry.layer == layer);
                names.values().map(|entry| entry.node).collect()
            }
        };
        for node in kept {
            self.remove_lower(node, None, layer);
        }
    }

    /// The node at `path`, unless it is a folder. A symlink there is not followed.
    fn find_file(&self, path: &[String]) -> Result<Option<NodeId>> {
        let Some((name, parents)) = path.split_last() else { return Ok(None) };
        let node = self.find(&self.resolve(parents)?).and_then(|folder| self.child(folder, name));
        Ok(node.filter(|node| !self.is_folder(*node)))
    }

    fn find(&self, resolved: &[String]) -> Option<NodeId> {
        resolved.iter().try_fold(Self::ROOT, |folder, name| self.child(folder, name))
    }

    fn child(&self, folder: NodeId, name: &str) -> Option<NodeId> {
        let Kind::Folder(names) = &self.nodes[folder].kind else { return None };
        names.get(name).map(|entry| entry.node)
    }

    fn is_folder(&self, id: NodeId) -> bool {
        matches!(self.nodes[id].kind, Kind::Folder(_))
    }

    fn insert(&mut self, folder: NodeId, name: &str, entry: DirEntry) {
        if let Kind::Folder(names) = &mut self.nodes[folder].kind {
            names.insert(name.to_owned(), entry);
        }
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.folders += usize::from(matches!(node.kind, Kind::Folder(_)));
        self.nodes.push(node);
        self.nodes.len() - 1
    }
}
