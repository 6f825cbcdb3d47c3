//! Adds one image to the store, atomically.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;

use base::{Amount, Digest, ScratchFolder, Tracked, versioned};
use parking_lot::Mutex;

use super::{DiskRecord, Store};
use crate::error::{At, Result};
use crate::ext4;
use crate::layers::{Layer, check_expanded};
use crate::oci::{self, Config, Descriptor, Manifest};
use crate::source::{Source, read_document};

const PARALLEL_DOWNLOADS: usize = 4;

pub fn ingest(
    store: &Store<'_>,
    source: &dyn Source,
    manifest: &Manifest,
    manifest_json: &[u8],
) -> Result<()> {
    let digest = Digest::of(manifest_json);
    let size = manifest.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.size));
    check_expanded(size)?;

    let folder = store.root.join("staging").join(digest.hex());
    let staging = Staging { store, folder: ScratchFolder::acquire(&folder).at(&folder)? };
    if store.disk_path(digest).exists() {
        // Another process did the work while we waited.
        return Ok(());
    }

    let config_json = read_document(&manifest.config, source.blob(&manifest.config)?)?;
    oci::parse::<Config>("configuration", &config_json)?.platform().require(&store.platform)?;
    for json in [&config_json[..], manifest_json] {
        let path = staging.path(Digest::of(json));
        fs::write(&path, json).at(path)?;
    }
    staging.fetch_all(source, &manifest.blobs()[1..])?;

    let layers = Layer::all(manifest, |blob| staging.readable_path(blob));
    let (disk_path, record_path) = (folder.join("disk"), folder.join("disk.json"));
    let disk =
        File::options().read(true).write(true).create(true).truncate(true).open(&disk_path).at(&disk_path)?;
    ext4::write_image(&layers, digest, ext4::Purpose::Image(None), (&disk, &disk_path), store.progress)?;

    let blobs = manifest.blobs().into_iter().map(|blob| blob.digest).chain([digest]);
    let mut moves: Vec<_> = blobs
        .map(|blob| (staging.path(blob), store.blob_path(blob)))
        .filter(|(from, _)| from.exists())
        .collect();
    moves.extend([
        (record_path.clone(), store.disk_record_path(digest)),
        (disk_path.clone(), store.disk_path(digest)),
    ]);

    // Hashing is CPU-bound and syncing is I/O-bound, so they run in parallel.
    let sha256 = thread::scope(|scope| {
        let hashing = scope.spawn(|| Digest::copy(&disk, io::sink()));
        for (from, _) in moves.iter().filter(|(from, _)| *from != record_path) {
            File::open(from)?.sync_all()?;
        }
        hashing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    versioned::write(&record_path, &DiskRecord { sha256: sha256.at(&disk_path)?.0 })?;
    moves.iter().try_for_each(|(from, to)| move_durably(from, to).at(to))
}

/// The folder of an image that is being added. If the process is killed, the folder stays, and the next
/// attempt resumes its downloads.
struct Staging<'a> {
    store: &'a Store<'a>,
    folder: ScratchFolder,
}

impl Staging<'_> {
    fn path(&self, blob: Digest) -> PathBuf {
        self.folder.path().join(blob.hex())
    }

    fn readable_path(&self, blob: Digest) -> PathBuf {
        let staged = self.path(blob);
        if staged.exists() { staged } else { self.store.blob_path(blob) }
    }

    /// Fetches the blobs that the store lacks. The first failure stops the rest.
    fn fetch_all(&self, source: &dyn Source, blobs: &[&Descriptor]) -> Result<()> {
        let queue = Mutex::new(blobs.iter());
        let failure = Mutex::new(None);
        let work = || {
            while let Some(blob) = { queue.lock().next() } {
                if let Err(error) = self.fetch(source, blob, &|| failure.lock().is_some()) {
                    failure.lock().get_or_insert(error);
                    return;
                }
            }
        };
        thread::scope(|scope| {
            for _ in 0..PARALLEL_DOWNLOADS.min(blobs.len()) {
                scope.spawn(work);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn fetch(&self, source: &dyn Source, blob: &Descriptor, cancelled: &dyn Fn() -> bool) -> Result<()> {
        let path = self.path(blob.digest);
        if self.store.is_intact(blob) {
            let _ = fs::remove_file(path);
            return Ok(());
        }

        let task = self
            .store
            .progress
            .begin(&format!("Fetching layer {}", blob.digest.short()), Amount::Bytes(blob.size));
        let file = File::options().append(true).create(true).open(&path).at(&path)?;
        let attempt = |offset: u64| {
            file.set_len(offset).at(&path)?;
            let kept = File::open(&path).at(&path)?.take(offset);
            let rest = Cancellable(source.blob_from(blob, offset)?.take(blob.size - offset + 1), cancelled);
            blob.check(Digest::copy(Tracked(kept.chain(Tee(rest, &file)), &*task), io::sink()).at(&path)?)
        };
        // A partial download from an earlier attempt may be corrupt, so on failure start once more from zero.
        match file.metadata().at(&path)?.len().min(blob.size) {
            0 => attempt(0),
            offset => attempt(offset).or_else(|_| attempt(0)),
        }
    }
}

/// Writes to a file what is read through it.
struct Tee<'a, R>(R, &'a File);

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        io::Write::write_all(&mut self.1, &buffer[..len]).map(|()| len)
    }
}

struct Cancellable<'a, R>(R, &'a dyn Fn() -> bool);

impl<R: Read> Read for Cancellable<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1() { Err(io::Error::other("cancelled")) } else { self.0.read(buffer) }
    }
}

fn move_durably(from: &Path, to: &Path) -> io::Result<()> {
    let folder = to.parent().unwrap_or(to);
    fs::create_dir_all(folder)?;
    fs::rename(from, to)?;
    File::open(folder)?.sync_all()
}
