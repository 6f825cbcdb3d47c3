//! Finds the saved machine that a guest is restored from, if there is one.

use std::fs;
use std::path::{Path, PathBuf};

use super::warm::{self, WarmGuest};
use crate::Result;
use crate::state::{FileIdentity, SavedMachine, WorkspaceDir, link};
use crate::vm::messages::{Launch, Origin, SavedState};

#[derive(Default)]
pub struct RestorePoint {
    pub saved: Option<SavedState>,
    pub layers: Vec<FileIdentity>,
    /// The entry in the warm cache, if this is a warm start.
    pub warm: Option<PathBuf>,
    /// What went wrong with that cache.
    pub notices: Vec<String>,
}

pub fn find(folder: &WorkspaceDir, launch: &Launch) -> Result<RestorePoint> {
    let mut notices = Vec::new();
    let found = match &launch.origin {
        Origin::Saved(path) => Some((SavedMachine::open(path.as_ref(), folder.path())?, path.into(), None)),
        Origin::Warm { cache, image } => warm::obtain(cache.as_ref(), *image, launch, &mut notices)?
            .map(|WarmGuest { machine, entry, working_set, .. }| (machine, entry, working_set)),
        Origin::Cold => None,
    };
    let Some((machine, path, working_set)) = found else {
        return Ok(RestorePoint { notices, ..RestorePoint::default() });
    };

    log::debug!("restoring the memory that is saved in {}", path.display());
    let layers = machine.layers.clone();
    if !folder.is_temporary() && launch.boot_record.is_some() && path != folder.origin() {
        link_layers(&layers, &path, &folder.origin());
    }

    let is_warm = matches!(launch.origin, Origin::Warm { .. });
    let saved = SavedState { working_set: working_set.map(Into::into), ..machine.into() };
    Ok(RestorePoint { saved: Some(saved), layers, warm: is_warm.then_some(path), notices })
}

/// Hard-links the memory layers into the workspace, so that its own snapshots can share them even if the source is
/// deleted. If this fails, those snapshots only have more to save.
fn link_layers(layers: &[FileIdentity], from: &Path, to: &Path) {
    let _ = fs::create_dir(to);
    let _ = link(layers.iter().map(|layer| &*layer.name), from, to);
}
