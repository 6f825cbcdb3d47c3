//! Finds the saved machine that a guest goes on from, if there is one.

use std::fs;
use std::path::{Path, PathBuf};

use super::warm;
use crate::Result;
use crate::process::messages::{Launch, Origin, SavedParts};
use crate::state::{Folder, SavedMachine, Stamped, link};

#[derive(Default)]
pub struct Found {
    pub parts: Option<SavedParts>,
    pub layers: Vec<Stamped>,
    /// Its place in the cache, if it is a blank guest.
    pub warm: Option<PathBuf>,
}

pub fn find(folder: &Folder, launch: &Launch) -> Result<Found> {
    let (saved, path) = match &launch.origin {
        Origin::Saved(path) => (Some(SavedMachine::open(path.as_ref(), folder.path())?), path.into()),
        Origin::Warm(cache) => warm::entry(cache.as_ref(), launch)
            .map(|entry| (warm::obtain(&entry, launch), entry))
            .unwrap_or_default(),
        Origin::Cold => (None, PathBuf::new()),
    };
    let Some(SavedMachine { state, layers, files }) = saved else { return Ok(Found::default()) };
    if !folder.is_temporary() && launch.opening.is_some() && path != folder.origin() {
        keep_share(&layers, &path, &folder.origin());
    }
    let is_warm = matches!(launch.origin, Origin::Warm(_));
    let parts =
        SavedParts { state, layers: files.into_iter().map(Into::into).collect(), is_optional: is_warm };
    Ok(Found { parts: Some(parts), layers, warm: is_warm.then_some(path) })
}

/// Its own snapshots can then share those layers, whatever becomes of where they came from. If this
/// fails, they only have more to save.
fn keep_share(layers: &[Stamped], from: &Path, to: &Path) {
    let _ = fs::create_dir(to);
    let _ = link(layers.iter().map(|layer| &*layer.name), from, to);
}
