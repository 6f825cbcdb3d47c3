//! Finds the saved machine that a guest goes on from, if there is one.

use std::fs;
use std::path::{Path, PathBuf};

use base::text::printable;

use super::warm;
use crate::Result;
use crate::state::{SavedMachine, Stamped, WorkspaceDir, link};
use crate::vm::messages::{Launch, Origin, SavedState};

#[derive(Default)]
pub struct Found {
    pub parts: Option<SavedState>,
    pub layers: Vec<Stamped>,
    /// Its place in the cache, if it is a blank guest.
    pub warm: Option<PathBuf>,
    /// Why a start that should have been warm is cold.
    pub notice: Option<String>,
}

pub fn find(folder: &WorkspaceDir, launch: &Launch) -> Result<Found> {
    let (saved, path) = match &launch.origin {
        Origin::Saved(path) => (Some(SavedMachine::open(path.as_ref(), folder.path())?), path.into()),
        Origin::Warm(cache) => match warm::obtain(cache.as_ref(), launch) {
            Ok(found) => found,
            Err(error) => {
                let notice = format!(
                    "the guest was booted cold, which is slower, because no warm start could be saved in {}: {error}",
                    cache.display()
                );
                return Ok(Found { notice: Some(printable(&notice)), ..Found::default() });
            }
        },
        Origin::Cold => (None, PathBuf::new()),
    };
    let Some(SavedMachine { state, layers, files }) = saved else { return Ok(Found::default()) };
    log::debug!("restoring the memory that is saved in {}", path.display());
    if !folder.is_temporary() && launch.boot_record.is_some() && path != folder.origin() {
        keep_share(&layers, &path, &folder.origin());
    }
    let is_warm = matches!(launch.origin, Origin::Warm(_));
    let parts = SavedState { state, layers: files.into_iter().map(Into::into).collect() };
    Ok(Found { parts: Some(parts), layers, warm: is_warm.then_some(path), notice: None })
}

/// Its own snapshots can then share those layers, whatever becomes of where they came from. If this
/// fails, they only have more to save.
fn keep_share(layers: &[Stamped], from: &Path, to: &Path) {
    let _ = fs::create_dir(to);
    let _ = link(layers.iter().map(|layer| &*layer.name), from, to);
}
