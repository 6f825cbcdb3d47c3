//! A workspace's own disks, each a raw file under the layers that snapshots have stacked on it.
//!
//! Only the top of a stack is ever written. The rest is frozen, and shared with snapshots and forks by
//! hard links, so the filesystem counts the references and frees a layer with the last of them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base::text::random_id;
use base::versioned;
use devices::disk::{Backing, Layer};
use serde::{Deserialize, Serialize};

use super::saved_machine::seal;
use super::{Definition, WorkspaceDir};
use crate::Result;
use crate::config::VolumeKind;
use crate::error::Cannot;

pub const ROOT_DISK: &str = "disk.ext4";
const STACKS: &str = "layers.json";

/// A read may have to search every layer, so some layers are merged when a stack gets this deep.
const MAX_LAYERS: usize = 8;

/// One disk: a raw base file and the qcow2 layers over it. This is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DiskStack {
    /// The name of its raw file.
    pub base: String,
    /// A read-only disk never gets layers.
    pub read_only: bool,
    /// The lowest first.
    pub layers: Vec<LayerFile>,
}

/// A qcow2 file, and the length of the disk that it presents.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LayerFile {
    pub name: String,
    pub len: u64,
}

#[derive(Serialize, Deserialize)]
struct Stacks {
    disks: Vec<DiskStack>,
}

pub fn volume_serial(index: usize) -> String {
    format!("volume{index}")
}

/// The file of a volume that is the workspace's own.
pub fn bundle_name(index: usize) -> String {
    volume_serial(index) + ".ext4"
}

impl DiskStack {
    /// Its files, the lowest first.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&*self.base].into_iter().chain(self.layers.iter().map(|layer| &*layer.name))
    }

    pub fn top(&self) -> &str {
        self.names().last().unwrap_or_default()
    }

    pub fn size(&self, folder: &Path) -> io::Result<u64> {
        match self.layers.last() {
            Some(top) => Ok(top.len),
            None => Ok(folder.join(&self.base).metadata()?.len()),
        }
    }

    /// Returns this stack with a new empty layer on top, at least `len` long. The new file is not yet synced.
    pub fn covered(&self, folder: &Path, len: u64) -> io::Result<Self> {
        let mut covered = self.clone();
        if !self.read_only {
            covered.add_layer(folder, len.max(self.size(folder)?))?;
        }
        Ok(covered)
    }

    /// [Seals](seal) its top file, and any other that is not sealed yet.
    pub fn seal(&self, folder: &Path) -> Result<()> {
        for path in self.names().map(|name| folder.join(name)) {
            let is_new = !self.read_only && path.ends_with(self.top());
            if is_new || path.metadata().is_ok_and(|file| file.mtime_nsec() != 0) {
                seal(&path).cannot("freeze a disk")?;
            }
        }
        Ok(())
    }

    fn new_layer_name(&self) -> String {
        format!("{}.{:.12}.qcow2", self.base.trim_end_matches(".ext4"), random_id())
    }

    /// Moves the layer at `path` onto this stack. Its header is written anew, so it names no other file.
    pub fn add_foreign_layer(&mut self, folder: &Path, path: &Path, len: u64) -> io::Result<()> {
        if self.read_only || len < self.size(folder)? || len > path.metadata()?.len() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Layer::open(File::options().write(true).open(path)?, len)?.set_backing(self.as_backing())?;
        let name = self.new_layer_name();
        fs::rename(path, folder.join(&name))?;
        self.layers.push(LayerFile { name, len });
        Ok(())
    }

    fn add_layer(&mut self, folder: &Path, len: u64) -> io::Result<Layer> {
        let name = self.new_layer_name();
        let layer = Layer::create(File::create_new(folder.join(&name))?, len, self.as_backing())?;
        self.layers.push(LayerFile { name, len });
        Ok(layer)
    }

    fn as_backing(&self) -> Backing<'_> {
        self.layers.last().map_or(Backing::Raw(&self.base), |top| Backing::Layer(&top.name))
    }

    /// Merges lower layers if the stack is full, to make room for another. The top layer may be in use.
    fn compacted(mut self, folder: &Path) -> io::Result<Self> {
        if self.layers.len() < MAX_LAYERS {
            return Ok(self);
        }

        let top = self.layers.split_off(self.layers.len() - 1).remove(0);
        let size = |layer: &LayerFile| Ok(folder.join(&layer.name).metadata()?.blocks());
        let sizes = self.layers.iter().map(size).collect::<io::Result<Vec<_>>>()?;
        // A layer that is much larger than all those over it is left alone, so no data is copied often.
        let is_small = |index: &usize| sizes[*index] <= 2 * sizes[index + 1..].iter().sum::<u64>();
        let first_merged = (0..sizes.len()).find(is_small).unwrap_or(sizes.len() - 2);
        let merged = self.layers.split_off(first_merged);

        let open = |layer: &LayerFile| Layer::open(File::open(folder.join(&layer.name))?, layer.len);
        let len = merged.last().map_or(0, |layer| layer.len);
        self.add_layer(folder, len)?.absorb(merged.iter().map(open).collect::<io::Result<_>>()?)?;

        let top_file = File::options().write(true).open(folder.join(&top.name))?;
        Layer::open(top_file, top.len)?.set_backing(self.as_backing())?;
        self.layers.push(top);
        Ok(self)
    }
}

/// Hard-links each of `names` from the folder `from` into `to`, replacing any file of the same name.
pub fn link<'a>(names: impl IntoIterator<Item = &'a str>, from: &Path, to: &Path) -> Result<()> {
    for name in names {
        let (source, target) = (from.join(name), to.join(name));
        let linked = match fs::hard_link(&source, &target) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let temp_path = to.join(format!(".{}", random_id()));
                let replaced =
                    fs::hard_link(&source, &temp_path).and_then(|()| fs::rename(&temp_path, target));
                // If both names already link to the same file, the rename leaves both.
                let _ = fs::remove_file(temp_path);
                replaced
            }
            linked => linked,
        };
        linked.cannot(format_args!("link {}", source.display()))?;
    }
    Ok(())
}

/// Freezes a workspace's disks for a snapshot. Dropping it removes any new layers that were not committed.
pub struct Freeze<'a> {
    folder: &'a WorkspaceDir,
    /// What the disks hold now.
    pub frozen: Vec<DiskStack>,
    /// The frozen stacks, each with a new top layer for later writes.
    pub covered: Vec<DiskStack>,
}

impl<'a> Freeze<'a> {
    /// Creates the new top layers, without switching to them. The guest may keep running.
    pub fn prepare(folder: &'a WorkspaceDir, definition: &Definition) -> Result<Self> {
        let mut freeze = Self { folder, frozen: Vec::new(), covered: Vec::new() };
        for stack in folder.disks().list(definition)? {
            let frozen = stack.compacted(folder.path()).cannot("merge the layers of a disk")?;
            freeze.covered.push(frozen.covered(folder.path(), 0).cannot("add a layer to a disk")?);
            freeze.frozen.push(frozen);
        }
        Ok(freeze)
    }

    /// Records the new top layers. While they are empty, a machine may go on writing to the old ones.
    pub fn commit(&self) -> Result<()> {
        self.folder.disks().write(&self.covered)
    }

    /// Whether `layers.json` names the new top layers.
    pub fn is_listed(&self) -> bool {
        let listed = self.folder.read::<Stacks>(STACKS).ok().flatten();
        listed.is_some_and(|listed| {
            listed.disks.first().map(DiskStack::top) == self.covered.first().map(DiskStack::top)
        })
    }

    /// Hard-links the frozen files into the snapshot in `folder`. They must have been flushed, and must not be written again.
    pub fn share(&self, folder: &Path) -> Result<()> {
        self.frozen.iter().try_for_each(|stack| stack.seal(self.folder.path()))?;
        link(self.frozen.iter().flat_map(DiskStack::names), self.folder.path(), folder)
    }
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        self.folder.disks().remove_unlisted_layers();
    }
}

/// A workspace's own disks.
pub struct Disks<'a>(pub(super) &'a WorkspaceDir);

impl WorkspaceDir {
    pub fn disks(&self) -> Disks<'_> {
        Disks(self)
    }
}

impl Disks<'_> {
    /// Returns the stack of each disk, with the root disk first.
    pub fn list(&self, definition: &Definition) -> Result<Vec<DiskStack>> {
        if let Some(stacks) = self.0.read::<Stacks>(STACKS)?
            && !stacks.disks.is_empty()
        {
            return Ok(stacks.disks);
        }

        let mut disks = vec![DiskStack { base: ROOT_DISK.into(), read_only: false, layers: Vec::new() }];
        for (index, volume) in definition.volumes.iter().enumerate() {
            if volume.kind != VolumeKind::Disk {
                disks.push(DiskStack {
                    base: bundle_name(index),
                    read_only: volume.read_only,
                    layers: Vec::new(),
                });
            }
        }
        Ok(disks)
    }

    /// Each top layer and the folder are synced first, so that `layers.json` never names a file that a power cut could lose.
    pub fn write(&self, disks: &[DiskStack]) -> Result<()> {
        let stacks = Stacks { disks: disks.to_vec() };
        if self.0.is_temporary() {
            return self.0.write(STACKS, &stacks);
        }
        let tops = disks.iter().map(|stack| self.0.path().join(stack.top()));
        let needed = tops.chain([self.0.path().into()]).map(File::open).collect::<io::Result<Vec<_>>>();
        Ok(versioned::replace_after(&self.0.path().join(STACKS), &stacks, &needed.cannot("sync a disk")?)?)
    }

    /// Puts a layer over the disk of each writable folder, so that the copy under it stays as we wrote it.
    pub fn cover_folders(&self, definition: &Definition) -> Result<()> {
        let bases: Vec<_> = definition.writable_folders().map(|(index, _)| bundle_name(index)).collect();
        if bases.is_empty() {
            return Ok(());
        }
        let cover = |stack: DiskStack| {
            if bases.contains(&stack.base) { stack.covered(self.0.path(), 0) } else { Ok(stack) }
        };
        let disks = self.list(definition)?.into_iter().map(cover).collect::<io::Result<Vec<_>>>();
        self.write(&disks.cannot("add a layer to a disk")?)
    }

    /// Replaces the workspace's disks with the `frozen` stacks in the folder `source`, each under a new layer.
    pub fn adopt(&self, frozen: &[DiskStack], source: &Path) -> Result<()> {
        let adopt = || {
            link(frozen.iter().flat_map(DiskStack::names), source, self.0.path())?;
            let covered =
                frozen.iter().map(|stack| stack.covered(self.0.path(), 0)).collect::<io::Result<Vec<_>>>();
            self.write(&covered.cannot("add a layer to a disk")?)
        };
        let result = adopt();
        self.remove_unlisted_layers();
        result
    }

    /// The length of the disk of the volume at `index`.
    pub fn volume_size(&self, index: usize) -> Result<u64> {
        let stacks = self.0.read::<Stacks>(STACKS)?.map_or(Vec::new(), |stacks| stacks.disks);
        let stack = stacks.into_iter().find(|stack| stack.base == bundle_name(index));
        let stack =
            stack.unwrap_or(DiskStack { base: bundle_name(index), read_only: true, layers: Vec::new() });
        stack.size(self.0.path()).cannot("open a volume's disk")
    }

    /// Lengthens the root's disk to `len`, and gives each other writable disk as much more free space.
    pub fn grow(&self, disks: &mut [DiskStack], len: u64) -> Result<()> {
        let more = len.saturating_sub(disks[0].size(self.0.path()).cannot("grow the disk")?);
        if more == 0 {
            return Ok(());
        }

        if disks[0].layers.is_empty() && disks[1..].iter().all(|stack| stack.read_only) {
            let file = File::options().write(true).open(self.0.disk());
            return file
                .and_then(|file| file.set_len(len).and_then(|()| file.sync_all()))
                .cannot("grow the disk");
        }

        // New layers make all the disks grow in one step, when they are listed.
        for (index, stack) in disks.iter_mut().enumerate().filter(|(_, stack)| !stack.read_only) {
            let more = if index == 0 { more } else { rootfs::with_overhead_mib(more >> 20) << 20 };
            let grown = || {
                let compacted = stack.clone().compacted(self.0.path())?;
                compacted.covered(self.0.path(), stack.size(self.0.path())? + more)
            };
            *stack = grown().cannot("grow the disk")?;
        }
        self.write(disks)?;
        self.remove_unlisted_layers();
        Ok(())
    }

    /// Restores the disks that [`set_aside`](Self::set_aside) linked into `source`, with the same top layers.
    pub fn restore(&self, disks: &[DiskStack], source: &Path) -> Result<()> {
        link(disks.iter().flat_map(DiskStack::names).chain([STACKS]), source, self.0.path())?;
        File::open(self.0.path()).and_then(|folder| folder.sync_all()).cannot("sync a disk")?;
        self.remove_unlisted_layers();
        Ok(())
    }

    /// Links the disks and `layers.json` into the folder `target`, for [`restore`](Self::restore).
    pub fn set_aside(&self, disks: &[DiskStack], target: &Path) -> Result<()> {
        if !self.0.path().join(STACKS).exists() {
            self.write(disks)?;
        }
        link(disks.iter().flat_map(DiskStack::names).chain([STACKS]), self.0.path(), target)
    }

    /// Removes the layer files that `layers.json` does not name.
    fn remove_unlisted_layers(&self) {
        let Ok(stacks) = self.0.read::<Stacks>(STACKS) else { return };
        let wanted: Vec<_> =
            stacks.iter().flat_map(|stacks| &stacks.disks).flat_map(DiskStack::names).collect();
        for entry in fs::read_dir(self.0.path()).into_iter().flatten().flatten() {
            if let Some(name) = entry.file_name().to_str()
                && name.ends_with(".qcow2")
                && !wanted.contains(&name)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
