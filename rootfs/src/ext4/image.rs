//! An image's layers as one filesystem. The same image always gives the same bytes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::path::Path;

use base::{Amount, Digest, Progress};
use mkext4::{FsBuilder, InodeCount, InodeHandle, Options, ROOT};

use super::{LOST_AND_FOUND, SparseFile, convert_error, writable_options};
use crate::Error;
use crate::error::{At, Result};
use crate::layers::{self, Kind, Layer, Node, NodeId, Origin, Shape, Tree};
use crate::limits::BLOCK_SIZE;

/// The version of this conversion. Change it whenever the same image would give different bytes.
pub const BUILDER: &str = "1-mkext4-0.0.3";

/// The smallest journal that Linux accepts. Nothing writes to an image.
const JOURNAL_BLOCKS: u32 = 1024;
const INODES_PER_BLOCK: u64 = 16;

/// The folder of a bundle's disk that holds its files, apart from `lost+found`.
pub const BUNDLE_FOLDER: &str = "files";

/// What a filesystem is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// An image's tree. It is just large enough, unless a size in MiB is given.
    Image(Option<u32>),
    /// A plain archive's tree, with so many MiB to spare if it will be written to.
    Bundle(Option<u32>),
}

/// Writes the tar file at `archive`, compressed or not, as a new disk at `path`.
pub fn write_bundle(
    archive: &Path,
    path: &Path,
    spare_mib: Option<u32>,
    progress: &dyn Progress,
) -> Result<()> {
    let (digest, size) =
        File::open(archive).and_then(|file| Digest::copy(file, std::io::sink())).at(archive)?;
    let file = File::create_new(path).at(path)?;
    let layer = Layer { digest, path: archive.into(), size, has_whiteouts: false };
    write_image(&[layer], digest, Purpose::Bundle(spare_mib), (&file, path), progress)
}

/// Writes the filesystem into the empty `file`, which errors call `path`.
pub fn write_image(
    layers: &[Layer],
    digest: Digest,
    purpose: Purpose,
    (file, path): (&File, &Path),
    progress: &dyn Progress,
) -> Result<()> {
    // The layers are read twice, since all sizes must be known before any contents are placed.
    let work = Amount::Items(2 * layers.iter().map(|layer| layer.size).sum::<u64>());
    let task = &*progress.begin("Building the filesystem", work);
    let failed = |error| convert_error(path, error);
    let tree = layers::merge(layers, task)?;

    let mut options = plan(&tree, digest);
    // Room for the larger journal and inode tables of a disk that will be written to.
    let enough = (options.size_bytes + options.size_bytes / 4).div_ceil(1 << 20);
    match purpose {
        Purpose::Image(Some(mib)) if u64::from(mib) < enough => return Err(Error::TooSmall(mib, enough)),
        Purpose::Image(Some(mib)) => options = writable_options(mib, options.fs_uuid),
        Purpose::Bundle(Some(spare)) => options = writable_options(spare + enough as u32, options.fs_uuid),
        Purpose::Image(None) | Purpose::Bundle(None) => {}
    }
    file.set_len(options.size_bytes).at(path)?;

    let mut builder = FsBuilder::new(options).map_err(failed)?;
    let top = match purpose {
        Purpose::Image(_) => ROOT,
        Purpose::Bundle(_) => {
            builder.mkdir(ROOT, BUNDLE_FOLDER, tree.node(Tree::ROOT).meta).map_err(failed)?
        }
    };
    let mut contents = declare(&tree, &mut builder, top)?;
    drop(tree);

    let layout = builder.seal().map_err(failed)?;
    let mut writer = layout.writer(SparseFile(file)).map_err(failed)?;
    for (layer, blob) in layers.iter().enumerate() {
        blob.scan(&Default::default(), task, |position, entry, mut stored| {
            if let Some(handle) = contents.remove(&Origin { layer, position }) {
                match &entry.pieces {
                    Some(pieces) => writer.fill(handle, &mut layers::whole_blocks(pieces, entry.len, stored)),
                    None => writer.fill(handle, &mut stored),
                }
                .map_err(failed)?;
            }
            Ok(contents.first_key_value().is_some_and(|(next, _)| next.layer == layer))
        })?;
    }
    writer.finish().map(drop).map_err(failed)
}

/// Yields the parent, name and node of every entry in the tree, each folder before its contents.
fn walk(tree: &Tree) -> impl Iterator<Item = (NodeId, &str, NodeId)> {
    let children = |folder: NodeId| {
        let names = if let Kind::Folder(names) = &tree.node(folder).kind { Some(names) } else { None };
        let names = names.into_iter().flatten().rev();
        let entries = names.map(move |(name, entry)| (folder, name.as_str(), entry.node));
        entries.filter(|(folder, name, _)| (*folder, *name) != (Tree::ROOT, LOST_AND_FOUND))
    };
    let mut stack: Vec<_> = children(Tree::ROOT).collect();
    std::iter::from_fn(move || stack.pop().inspect(|(.., node)| stack.extend(children(*node))))
}

/// Options for a filesystem that is sure to hold the tree. The file is sparse, so spare room costs nothing.
fn plan(tree: &Tree, digest: Digest) -> Options {
    let mut seen = HashSet::new();
    let mut bytes = 0;
    for (_, name, id) in walk(tree) {
        bytes += 2 * (name.len() as u64 + 12);
        if seen.insert(id) {
            let node = tree.node(id);
            bytes += if node.xattrs.is_empty() { 0 } else { BLOCK_SIZE };
            bytes += match &node.kind {
                Kind::File(shape, _) => shape.stored_len().next_multiple_of(BLOCK_SIZE) + shape.index_len(),
                _ => BLOCK_SIZE,
            };
        }
    }

    let inodes = seen.len() as u64 + 32;
    // A block group holds no more inodes than blocks.
    let blocks = (bytes.div_ceil(BLOCK_SIZE) + inodes / INODES_PER_BLOCK).max(inodes);
    let blocks = blocks + blocks / 32 + 4 * u64::from(JOURNAL_BLOCKS);

    let mut uuid = [0; 16];
    uuid.copy_from_slice(&digest.as_bytes()[..16]);
    let mut options = Options::new(blocks.next_multiple_of(2048) * BLOCK_SIZE, uuid, 0);
    options.inodes = InodeCount::Exact(inodes as u32);
    options.journal_blocks = Some(JOURNAL_BLOCKS);
    options.reserved_percent = 0;
    options
}

/// Describes the tree to `builder`, and returns the files that await their contents.
fn declare(tree: &Tree, builder: &mut FsBuilder, top: InodeHandle) -> Result<BTreeMap<Origin, InodeHandle>> {
    let refused = |name: &str, error| Error::Unsupported(format!("ext4 cannot hold {name:?}: {error}"));
    let root = tree.node(Tree::ROOT);
    builder
        .set_meta(top, root.meta)
        .and_then(|()| set_xattrs(builder, top, root))
        .map_err(|e| refused("/", e))?;

    let mut handles = HashMap::from([(Tree::ROOT, top)]);
    let mut contents = BTreeMap::new();
    for (folder, name, id) in walk(tree) {
        let (parent, node) = (handles[&folder], tree.node(id));
        if let Some(existing) = handles.get(&id) {
            builder.hardlink(parent, name, *existing).map_err(|error| refused(name, error))?;
            continue;
        }
        let handle = create(builder, parent, name, node).map_err(|error| refused(name, error))?;
        handles.insert(id, handle);
        if let Kind::File(shape, origin) = &node.kind
            && shape.stored_len() > 0
        {
            contents.insert(*origin, handle);
        }
    }
    Ok(contents)
}

fn create(
    builder: &mut FsBuilder,
    parent: InodeHandle,
    name: &str,
    node: &Node,
) -> mkext4::Result<InodeHandle> {
    let handle = match &node.kind {
        Kind::Folder(_) => builder.mkdir(parent, name, node.meta),
        Kind::File(Shape::Whole(len), _) => builder.file(parent, name, node.meta, *len),
        Kind::File(Shape::Sparse(pieces), _) => builder.file_sparse(parent, name, node.meta, pieces),
        Kind::Symlink(target) => {
            builder.symlink(parent, name, target, mkext4::Meta { mode: 0o777, ..node.meta })
        }
        Kind::Special(kind) => builder.mknod(parent, name, node.meta, *kind),
    }?;
    set_xattrs(builder, handle, node).map(|()| handle)
}

fn set_xattrs(builder: &mut FsBuilder, handle: InodeHandle, node: &Node) -> mkext4::Result<()> {
    node.xattrs.iter().try_for_each(|(name, value)| builder.set_xattr(handle, name, value))
}
