//! Moves an image between stores exactly as it is, so that its digest stays the same.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use base::Digest;

use super::{Image, Store, open_blob};
use crate::Error;
use crate::error::{At, Result};
use crate::oci::{Descriptor, MANIFEST_TYPE, Manifest};
use crate::source::{Source, read_document};

struct BlobFiles(BTreeMap<Digest, PathBuf>);

impl BlobFiles {
    fn path(&self, digest: Digest) -> Result<&PathBuf> {
        self.0.get(&digest).ok_or_else(|| Error::Corrupt(format!("its blob {digest} is missing")))
    }
}

impl Source for BlobFiles {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        open_blob(self.path(descriptor.digest)?)
    }
}

impl Store<'_> {
    /// Opens the manifest with this digest, and each blob that it names.
    pub fn open_blobs(&self, digest: Digest) -> Result<Vec<(Digest, File)>> {
        let _shared = self.lock(File::lock_shared)?;
        let manifest = Manifest::parse(&self.document(digest)?)?;
        if let Some(damaged) = manifest.blobs().into_iter().find(|blob| !self.is_intact(blob)) {
            return Err(Error::DamagedBlob(damaged.digest));
        }
        let open = |digest| Ok((digest, File::open(self.blob_path(digest)).at(self.blob_path(digest))?));
        manifest.blobs().into_iter().map(|blob| blob.digest).chain([digest]).map(open).collect()
    }

    /// Adds the image whose manifest has this digest, with no name. Each of `blobs` is checked as it is read.
    pub fn add_blobs(&self, digest: Digest, blobs: BTreeMap<Digest, PathBuf>) -> Result<Image> {
        let _shared = self.lock(File::lock_shared)?;
        let source = BlobFiles(blobs);
        let path = source.path(digest)?;
        let descriptor = Descriptor::new(MANIFEST_TYPE, digest, path.metadata().at(path)?.len());
        let image = self.add(&source, read_document(&descriptor, source.blob(&descriptor)?)?, None)?;
        image.listed.platform.require(&self.platform).map(|()| image)
    }

    /// Returns the [name](Self::disk_named) of a disk of `image` that has this hash. If ours differs, the file at `path`
    /// is moved in beside it, where only those who are given its name will use it.
    pub fn keep_disk(&self, image: &Image, path: &Path, sha256: Digest) -> Result<String> {
        if image.listed.disk_sha256 == sha256 {
            return Ok(image.listed.disk_path.file_name().unwrap_or_default().to_string_lossy().into());
        }
        let name = format!("{}.{}.ext4", image.listed.digest.hex(), sha256.hex());
        let (kept, folder) = (self.disk_named(&name), self.disk_named(""));
        let keep = || {
            File::open(path)?.sync_all()?;
            fs::rename(path, &kept)?;
            File::open(folder)?.sync_all()
        };
        keep().map(|()| name).at(&kept)
    }
}
