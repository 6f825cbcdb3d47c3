//! Finds the saved machine that a guest is restored from, if there is one.

use std::fs;
use std::path::{Path, PathBuf};

use base::text::printable;

use super::warm;
use crate::Result;
use crate::state::{FileIdentity, SavedMachine, WorkspaceDir, link};
use crate::vm::messages::{Launch, Origin, SavedState};

#[derive(Default)]
pub struct RestorePoint {
    pub saved: Option<SavedState>,
    pub layers: Vec<FileIdentity>,
    /// The entry in the warm cache, if this is a warm start.
    pub warm: Option<PathBuf>,
    /// Why a start that should have been warm is cold.
    pub notice: Option<String>,
}

pub fn find(folder: &WorkspaceDir, launch: &Launch) -> Result<RestorePoint> {
    let (saved, path) = match &launch.origin {
        Origin::Saved(path) => (Some(SavedMachine::open(path.as_ref(), folder.path())?), path.into()),
        Origin::Warm(cache) => match warm::obtain(cache.as_ref(), launch) {
            Ok(found) => found,
            Err(error) => {
                let notice = format!(
                    "the guest was booted cold, which is slower, because no warm start could be saved in {}: {error}",
                    cache.display()
                );
                return Ok(RestorePoint { notice: Some(printable(&notice)), ..RestorePoint::default() });
            }
        },
        Origin::Cold => (None, PathBuf::new()),
    };
    let Some(SavedMachine { state, layers, files }) = saved else { return Ok(RestorePoint::default()) };

    log::debug!("restoring the memory that is saved in {}", path.display());
    if !folder.is_temporary() && launch.boot_record.is_some() && path != folder.origin() {
        link_layers(&layers, &path, &folder.origin());
    }

    let is_warm = matches!(launch.origin, Origin::Warm(_));
    let saved = SavedState { state, layers: files.into_iter().map(Into::into).collect() };
    Ok(RestorePoint { saved: Some(saved), layers, warm: is_warm.then_some(path), notice: None })
}

/// Hard-links the memory layers into the workspace, so that its own snapshots can share them even if the source is
/// deleted. If this fails, those snapshots only have more to save.
fn link_layers(layers: &[FileIdentity], from: &Path, to: &Path) {
    let _ = fs::create_dir(to);
    let _ = link(layers.iter().map(|layer| &*layer.name), from, to);
}
