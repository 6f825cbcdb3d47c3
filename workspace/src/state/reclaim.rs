//! Frees the disk space of frozen data that nothing can read any more.
//!
//! A frozen file that no snapshot or fork shares is read only through the layers over it in this workspace. So
//! whatever those hold can be freed in it, even while the guest runs.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base::Progress;
use devices::disk::Layer;

use super::disks::{Disks, LayerFile};
use super::state_dir::StateDir;
use super::{DiskStack, bundle_name};
use crate::Result;
use crate::error::Cannot;

impl StateDir {
    /// Reclaims space in every kept workspace. A failure in one is reported as a notice, and does not stop
    /// the rest.
    pub fn reclaim_workspace_space(&self, progress: &dyn Progress) {
        for folder in self.folders().unwrap_or_default().iter().filter(|folder| !folder.is_temporary()) {
            if let Err(error) = folder.disks().reclaim_space() {
                progress.notice(&error.to_string());
            }
        }
    }
}

impl Disks<'_> {
    /// Keeps [`reclaim_space`](Self::reclaim_space) from running until the returned file is dropped. Hold it while
    /// recording the frozen files' mtimes, or changing the layers over them.
    pub fn hold_frozen_files(&self) -> Result<File> {
        let lock = self.0.open_definition()?;
        lock.lock_shared().cannot(format_args!("lock {}", self.0.path().display()))?;
        Ok(lock)
    }

    /// Frees the frozen data that upper layers hide. Does nothing during a snapshot or a rollback.
    pub fn reclaim_space(&self) -> Result<()> {
        let lock = self.0.open_definition()?;
        if lock.try_lock().is_err() {
            return Ok(());
        }
        let definition = self.0.definition()?;
        for stack in self.list(&definition)? {
            // A folder's changes are measured from its base.
            let is_baseline =
                definition.writable_folders().any(|(index, _)| bundle_name(index) == stack.base);
            free_covered(&stack, self.0.path(), is_baseline)
                .cannot(format_args!("free space in {}", self.0.path().display()))?;
        }
        Ok(())
    }
}

fn free_covered(stack: &DiskStack, folder: &Path, keeps_base: bool) -> io::Result<()> {
    // Read each layer's ranges from its file, because the top's unflushed writes could still be lost.
    let held_ranges =
        |layer: &LayerFile| Layer::open(File::open(folder.join(&layer.name))?, layer.len)?.held_ranges();
    let held = stack.layers.iter().map(held_ranges).collect::<io::Result<Vec<_>>>()?;

    let frozen = stack.names().take(stack.layers.len()).enumerate().skip(keeps_base.into());
    for (depth, name) in frozen {
        let file = File::options().read(true).write(true).open(folder.join(name))?;
        let before = file.metadata()?;
        if before.nlink() > 1 {
            continue;
        }

        let mut covered = held[depth..].iter().flatten().cloned();
        let freed = match depth.checked_sub(1) {
            Some(index) => {
                let layer = Layer::open(file.try_clone()?, stack.layers[index].len)?;
                covered.try_for_each(|range| layer.free(range))
            }
            None => covered.try_for_each(|range| {
                base::os::files::punch_hole(&file, range.start, range.end - range.start)
            }),
        };
        // Restore the mtime, which saved memory uses to check that its disks are unchanged.
        file.set_modified(before.modified()?).and(freed)?;
    }
    Ok(())
}
