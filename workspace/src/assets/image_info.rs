//! An image in the store, as callers see it.

use std::path::PathBuf;

use base::text::{printable, timestamp};
use rootfs::Listed;
use schemars::JsonSchema;
use serde::Serialize;

/// An image, under one of its names.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ImageInfo {
    /// The name in full, or the digest of an image that has none.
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
    /// The SHA-256 of that file, as it was built.
    pub rootfs_sha256: String,
    /// When it was last fetched or booted, in RFC 3339 form.
    pub last_used_at: String,
}

impl ImageInfo {
    pub(crate) fn of(image: Listed) -> Self {
        Self {
            image_ref: image.image_ref,
            resolved_ref: image.resolved_ref,
            digest: image.digest.to_string(),
            platform: printable(&image.platform.to_string()),
            output_path: image.disk_path,
            size_bytes: image.disk_len,
            rootfs_sha256: image.disk_sha256.hex(),
            last_used_at: timestamp(image.last_used),
        }
    }
}
