//! Giving the host back the space of frozen data that nothing can read any more.
//!
//! A frozen file that no snapshot or fork shares is read only through the layers over it in this workspace. So
//! whatever those hold can be freed in it, even while the guest runs.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use devices::disk::Layer;

use super::disks::Tier;
use super::{Folder, Stack, bundle_name};
use crate::Result;
use crate::error::Cannot;

impl crate::Host {
    /// A workspace that cannot be read does not keep the others' space from coming back.
    pub(crate) fn reclaim_workspace_space(&self) {
        for folder in self.folders().unwrap_or_default().iter().filter(|folder| !folder.is_temporary()) {
            if let Err(error) = folder.reclaim_space() {
                self.progress.notice(&error.to_string());
            }
        }
    }
}

impl Folder {
    /// Keeps [`reclaim_space`](Self::reclaim_space) away from its frozen files, until this is dropped. It is
    /// for whoever records how they look, or changes which layers are over them.
    pub fn hold_frozen_files(&self) -> Result<File> {
        let lock = self.open_definition()?;
        lock.lock_shared().cannot(format_args!("lock {}", self.path().display()))?;
        Ok(lock)
    }

    /// Does nothing while a snapshot is being made or gone back to.
    pub fn reclaim_space(&self) -> Result<()> {
        let lock = self.open_definition()?;
        if lock.try_lock().is_err() {
            return Ok(());
        }
        let definition = self.definition()?;
        for stack in self.disks(&definition)? {
            // A folder's changes are measured from its base.
            let is_baseline =
                definition.writable_folders().any(|(index, _)| bundle_name(index) == stack.base);
            free_covered(&stack, self.path(), is_baseline)
                .cannot(format_args!("free space in {}", self.path().display()))?;
        }
        Ok(())
    }
}

fn free_covered(stack: &Stack, folder: &Path, keeps_base: bool) -> io::Result<()> {
    // What each layer holds, as its file says: the top's unflushed writes could still be lost.
    let held = |tier: &Tier| Layer::open(File::open(folder.join(&tier.name))?, tier.len)?.held_ranges();
    let held = stack.layers.iter().map(held).collect::<io::Result<Vec<_>>>()?;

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
        // Saved memory knows its disks by their times.
        file.set_modified(before.modified()?).and(freed)?;
    }
    Ok(())
}
