//! Managing the image store.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::error::printable;
use crate::{Host, Result};

/// An image in the store.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ImageInfo {
    /// The name that it was asked for by, in full.
    pub image_ref: String,
    /// A name that will always give this image.
    pub resolved_ref: String,
    /// The digest of its manifest.
    pub digest: String,
    /// `OS/ARCHITECTURE`.
    pub platform: String,
    /// Its ext4 file.
    pub output_path: PathBuf,
    /// The length of that file.
    pub size_bytes: u64,
}

impl ImageInfo {
    pub(crate) fn of(image: &rootfs::Image) -> Self {
        Self {
            image_ref: image.tagged.image_ref.clone(),
            resolved_ref: image.tagged.resolved_ref.clone(),
            digest: image.tagged.digest.to_string(),
            platform: printable(&image.platform),
            output_path: image.disk_path.clone(),
            size_bytes: image.disk.metadata().map_or(0, |metadata| metadata.len()),
        }
    }
}

impl Host {
    /// Adds the images in an OCI layout, an OCI archive or the output of `docker save`. With `tag`
    /// there must be one image; without, each keeps its own names.
    pub fn load_images(&self, path: &Path, tag: Option<&str>) -> Result<Vec<ImageInfo>> {
        let tag = tag.map(str::parse).transpose()?;
        Ok(self.images().load(path, tag.as_ref(), &*self.progress)?.iter().map(ImageInfo::of).collect())
    }
}
