//! A workspace's own disks, each a raw file under the layers that snapshots have stacked on it.
//!
//! Only the top of a stack is ever written. The rest is frozen, and shared with snapshots and forks by
//! hard links, so the filesystem counts the references and frees a layer with the last of them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base::text::random_id;
use devices::disk::{Backing, Layer};
use serde::{Deserialize, Serialize};

use super::memory::seal;
use super::{Definition, WorkspaceDir};
use crate::Result;
use crate::config::VolumeKind;
use crate::error::Cannot;

pub const ROOT_DISK: &str = "disk.ext4";
const STACKS: &str = "layers.json";

/// A read may have to ask each layer, so a stack this deep has some merged.
const MAX_LAYERS: usize = 8;

/// This is a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DiskStack {
    /// The name of its raw file.
    pub base: String,
    /// One that is never written needs no layers.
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
        self.layers.last().map_or_else(|| Ok(folder.join(&self.base).metadata()?.len()), |top| Ok(top.len))
    }

    /// This with an empty layer on top, which makes it at least `len` long. That is not yet synced.
    pub fn covered(&self, folder: &Path, len: u64) -> io::Result<Self> {
        let mut covered = self.clone();
        if !self.read_only {
            covered.add_layer(folder, len.max(self.size(folder)?))?;
        }
        Ok(covered)
    }

    fn add_layer(&mut self, folder: &Path, len: u64) -> io::Result<Layer> {
        let name = format!("{}.{:.12}.qcow2", self.base.trim_end_matches(".ext4"), random_id());
        let layer = Layer::create(File::create_new(folder.join(&name))?, len, self.as_backing())?;
        self.layers.push(LayerFile { name, len });
        Ok(layer)
    }

    fn as_backing(&self) -> Backing<'_> {
        self.layers.last().map_or(Backing::Raw(&self.base), |top| Backing::Layer(&top.name))
    }

    /// The same disk with room for another layer. Its top may be in use.
    fn compacted(mut self, folder: &Path) -> io::Result<Self> {
        if self.layers.len() < MAX_LAYERS {
            return Ok(self);
        }
        let top = self.layers.split_off(self.layers.len() - 1).remove(0);
        let size = |layer: &LayerFile| Ok(folder.join(&layer.name).metadata()?.blocks());
        let sizes = self.layers.iter().map(size).collect::<io::Result<Vec<_>>>()?;
        // A layer that is much larger than all those over it is left alone, so no data is copied often.
        let is_small = |index: &usize| sizes[*index] <= 2 * sizes[index + 1..].iter().sum::<u64>();
        let merged = self.layers.split_off((0..sizes.len()).find(is_small).unwrap_or(sizes.len() - 2));
        let open = |layer: &LayerFile| Layer::open(File::open(folder.join(&layer.name))?, layer.len);
        let len = merged.last().map_or(0, |layer| layer.len);
        self.add_layer(folder, len)?.absorb(merged.iter().map(open).collect::<io::Result<_>>()?)?;
        Layer::open(File::options().write(true).open(folder.join(&top.name))?, top.len)?
            .set_backing(self.as_backing())?;
        self.layers.push(top);
        Ok(self)
    }
}

/// Gives `to` a share in each of these files of `from`, in place of any that it has by those names.
pub fn link<'a>(names: impl IntoIterator<Item = &'a str>, from: &Path, to: &Path) -> Result<()> {
    names.into_iter().try_for_each(|name| {
        let (source, target) = (from.join(name), to.join(name));
        let linked = match fs::hard_link(&source, &target) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let draft = to.join(format!(".{}", random_id()));
                // Renaming a file onto itself leaves both names.
                (
                    fs::hard_link(&source, &draft).and_then(|()| fs::rename(&draft, target)),
                    fs::remove_file(draft),
                )
                    .0
            }
            linked => linked,
        };
        linked.cannot(format_args!("link {}", source.display()))
    })
}

/// The steps by which an owner freezes its disks. Whatever is not committed is removed with this.
pub struct Freeze<'a> {
    folder: &'a WorkspaceDir,
    /// What the disks hold now.
    pub frozen: Vec<DiskStack>,
    /// The same, under the layers that take later writes.
    pub covered: Vec<DiskStack>,
}

impl<'a> Freeze<'a> {
    /// The guest may run meanwhile.
    pub fn prepare(folder: &'a WorkspaceDir, definition: &Definition) -> Result<Self> {
        let mut freeze = Self { folder, frozen: Vec::new(), covered: Vec::new() };
        for stack in folder.disks().list(definition)? {
            let frozen = stack.compacted(folder.path()).cannot("merge the layers of a disk")?;
            freeze.covered.push(frozen.covered(folder.path(), 0).cannot("add a layer to a disk")?);
            freeze.frozen.push(frozen);
        }
        folder.disks().sync_tops(&freeze.covered).map(|()| freeze)
    }

    /// The old tops must have been flushed. Nothing may write to them after this has succeeded.
    pub fn commit(&self) -> Result<()> {
        self.folder.disks().write(&self.covered)
    }

    pub fn is_listed(&self) -> bool {
        let listed = self.folder.read::<Stacks>(STACKS).ok().flatten();
        listed.is_some_and(|listed| {
            listed.disks.first().map(DiskStack::top) == self.covered.first().map(DiskStack::top)
        })
    }

    /// Gives the frozen files to the snapshot in `folder`.
    pub fn share(&self, folder: &Path) -> Result<()> {
        for stack in &self.frozen {
            for path in stack.names().map(|name| self.folder.path().join(name)) {
                let is_new = !stack.read_only && path.ends_with(stack.top());
                if is_new || path.metadata().is_ok_and(|file| file.mtime_nsec() != 0) {
                    seal(&path).cannot("freeze a disk")?;
                }
            }
        }
        link(self.frozen.iter().flat_map(DiskStack::names), self.folder.path(), folder)
    }
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        self.folder.disks().sweep_layers();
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
    /// The root's comes first.
    pub fn list(&self, definition: &Definition) -> Result<Vec<DiskStack>> {
        let bundles =
            definition.volumes.iter().enumerate().filter(|(_, volume)| volume.kind != VolumeKind::Disk);
        let bases = [(ROOT_DISK.into(), false)]
            .into_iter()
            .chain(bundles.map(|(index, volume)| (bundle_name(index), volume.read_only)));
        let plain =
            || bases.map(|(base, read_only)| DiskStack { base, read_only, layers: Vec::new() }).collect();
        Ok(self
            .0
            .read::<Stacks>(STACKS)?
            .map(|stacks| stacks.disks)
            .filter(|disks| !disks.is_empty())
            .unwrap_or_else(plain))
    }

    pub fn write(&self, disks: &[DiskStack]) -> Result<()> {
        self.0.write(STACKS, &Stacks { disks: disks.to_vec() })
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

    /// Makes its disks those that are `frozen` in the folder `source`, under new layers.
    pub fn adopt(&self, frozen: &[DiskStack], source: &Path) -> Result<()> {
        let adopt = || {
            link(frozen.iter().flat_map(DiskStack::names), source, self.0.path())?;
            let covered =
                frozen.iter().map(|stack| stack.covered(self.0.path(), 0)).collect::<io::Result<Vec<_>>>();
            let covered = covered.cannot("add a layer to a disk")?;
            self.sync_tops(&covered).and_then(|()| self.write(&covered))
        };
        (adopt(), self.sweep_layers()).0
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
                stack
                    .clone()
                    .compacted(self.0.path())?
                    .covered(self.0.path(), stack.size(self.0.path())? + more)
            };
            *stack = grown().cannot("grow the disk")?;
        }
        self.sync_tops(disks).and_then(|()| self.write(disks))?;
        self.sweep_layers();
        Ok(())
    }

    /// Puts back disks that are linked in the folder `source`, with the tops that they had.
    pub fn restore(&self, disks: &[DiskStack], source: &Path) -> Result<()> {
        link(disks.iter().flat_map(DiskStack::names).chain([STACKS]), source, self.0.path())?;
        File::open(self.0.path()).and_then(|folder| folder.sync_all()).cannot("sync a disk")?;
        self.sweep_layers();
        Ok(())
    }

    /// Links its disks and their list into the folder `target`, for [`restore_disks`](Self::restore).
    pub fn set_aside(&self, disks: &[DiskStack], target: &Path) -> Result<()> {
        if !self.0.path().join(STACKS).exists() {
            self.write(disks)?;
        }
        link(disks.iter().flat_map(DiskStack::names).chain([STACKS]), self.0.path(), target)
    }

    /// The list must never name a file that a power cut could lose.
    fn sync_tops(&self, disks: &[DiskStack]) -> Result<()> {
        let paths = disks.iter().map(|stack| self.0.path().join(stack.top())).chain([self.0.path().into()]);
        paths
            .filter(|_| !self.0.is_temporary())
            .try_for_each(|path| File::open(path)?.sync_all())
            .cannot("sync a disk")
    }

    /// Removes the layers that the list does not name.
    fn sweep_layers(&self) {
        let Ok(stacks) = self.0.read::<Stacks>(STACKS) else { return };
        let wanted: Vec<_> =
            stacks.iter().flat_map(|stacks| &stacks.disks).flat_map(DiskStack::names).collect();
        for entry in fs::read_dir(self.0.path()).into_iter().flatten().flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.ends_with(".qcow2") && !wanted.contains(&name))
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
