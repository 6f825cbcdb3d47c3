//! Brings one image into the store, whole or not at all.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::Store;
use crate::error::{At, Result};
use crate::layers::Layer;
use crate::limits::MAX_EXPANDED_BYTES;
use crate::oci::{self, Config, Descriptor, Manifest, Platform};
use crate::source::{Source, read_document};
use crate::{Amount, Digest, Error, LockedFolder, Progress, Tracked, ext4};

pub fn ingest(
    store: &Store,
    source: &dyn Source,
    manifest_json: &[u8],
    progress: &dyn Progress,
) -> Result<()> {
    let digest = Digest::of(manifest_json);
    let manifest = Manifest::parse(manifest_json)?;
    let size = manifest.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.size));
    if size > MAX_EXPANDED_BYTES {
        return Err(Error::TooLarge(format!(
            "its layers come to more than {} GiB",
            MAX_EXPANDED_BYTES >> 30
        )));
    }

    let all_staging = store.root.join("staging");
    LockedFolder::collect_abandoned(&all_staging);
    let folder = LockedFolder::acquire(&all_staging.join(digest.hex())).at(&all_staging)?;
    let disk = store.disk_path(digest);
    if disk.exists() {
        // Another process did the work while we waited.
        return Ok(());
    }
    let mut staging = Staging { store, folder, moves: Vec::new() };

    let config_json = read_document(&manifest.config, source.blob(&manifest.config)?)?;
    let (found, wanted) =
        (oci::parse::<Config>("configuration", &config_json)?.platform, Platform::of_guests());
    if !found.runs_on(&wanted) {
        return Err(Error::Platform { found: found.to_string(), wanted: wanted.to_string() });
    }
    staging.blob(&manifest.config, || Ok(config_json.as_slice()))?;
    staging.blob(&Descriptor::new("", digest, manifest_json.len() as u64), || Ok(manifest_json))?;

    let mut layers = Vec::new();
    for layer in &manifest.layers {
        let task =
            progress.begin(&format!("Fetching layer {}", layer.digest.short()), Amount::Bytes(layer.size));
        let path = staging.blob(layer, || Ok(Tracked(source.blob(layer)?, &*task)))?;
        layers.push(Layer { digest: layer.digest, path });
    }

    let staged_disk = staging.folder.path().join("disk");
    let task = progress.begin("Building the root filesystem", Amount::Items(2 * size));
    ext4::write_image(&layers, digest, &staged_disk, &*task)?;
    staging.moves.push((staged_disk, disk));
    staging.commit()
}

struct Staging<'a> {
    store: &'a Store,
    folder: LockedFolder,
    /// Finished files, and where each belongs.
    moves: Vec<(PathBuf, PathBuf)>,
}

impl Staging<'_> {
    /// Where the blob can be read. Unless it is at hand, it is copied from `open` and checked.
    fn blob<R: Read>(
        &mut self,
        descriptor: &Descriptor,
        open: impl FnOnce() -> Result<R>,
    ) -> Result<PathBuf> {
        let stored = self.store.blob_path(descriptor.digest);
        let staged = self.folder.path().join(descriptor.digest.hex());
        if stored.exists() {
            return Ok(stored);
        }
        if !self.moves.iter().any(|(from, _)| *from == staged) {
            let (source, file) = (open()?.take(descriptor.size + 1), File::create(&staged).at(&staged)?);
            descriptor.check(Digest::copy(source, &file).at(&staged)?)?;
            file.sync_all().at(&staged)?;
            self.moves.push((staged.clone(), stored));
        }
        Ok(staged)
    }

    fn commit(self) -> Result<()> {
        self.moves.iter().try_for_each(|(from, to)| move_durably(from, to).at(to))
    }
}

fn move_durably(from: &Path, to: &Path) -> std::io::Result<()> {
    let folder = to.parent().unwrap_or(to);
    fs::create_dir_all(folder)?;
    fs::rename(from, to)?;
    File::open(folder)?.sync_all()
}
