//! What a builder needs from the store: the blobs of its base images, and a place for its result.

use std::fs::File;
use std::io::{self, Read};

use base::Digest;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Image, Listed, Store};
use crate::error::{At, Result};
use crate::oci::{Descriptor, INDEX_TYPE};
use crate::source::{Source, choose_manifest, read_bounded};
use crate::{Error, ImageName};

/// Opens a blob of a builder's result. Nothing that it returns is trusted.
pub type OpenBlob<'a> = &'a (dyn Fn(Digest) -> io::Result<Box<dyn Read + 'a>> + Sync);

struct Built<'a>(OpenBlob<'a>);

impl Source for Built<'_> {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        self.0(descriptor.digest).at(descriptor.digest.to_string())
    }
}

/// A manifest or an index, as a registry serves it.
pub struct Document {
    /// Its `Content-Type`.
    pub media_type: &'static str,
    /// Its contents.
    pub json: Vec<u8>,
}

impl Image {
    /// An index that lists only this image, and then its manifest. With the index, a builder that wants another
    /// platform fails, and does not take this one.
    pub fn documents(&self) -> [Document; 2] {
        let media_type = self.manifest.media_type();
        let mut entry =
            json!(Descriptor::new(media_type, self.listed.digest, self.manifest_json.len() as u64));
        entry["platform"] = json!(self.listed.platform);
        let index = json!({ "schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": [entry] });
        [
            Document { media_type: INDEX_TYPE, json: index.to_string().into_bytes() },
            Document { media_type, json: self.manifest_json.clone() },
        ]
    }

    /// Whether `blob` is its configuration or one of its layers.
    pub fn has_blob(&self, blob: Digest) -> bool {
        self.manifest.blobs().iter().any(|own| own.digest == blob)
    }
}

impl Store<'_> {
    /// Opens a blob of an image that the caller holds.
    pub fn open_blob(&self, blob: Digest) -> Result<File> {
        File::open(self.blob_path(blob)).map_err(|_| Error::DamagedBlob(blob))
    }

    /// Whether `image` has `ONBUILD` instructions.
    pub fn has_build_triggers(&self, image: &Image) -> bool {
        #[derive(Deserialize)]
        struct Configuration {
            config: Option<Triggers>,
        }
        #[derive(Deserialize)]
        struct Triggers {
            #[serde(rename = "OnBuild")]
            instructions: Option<Vec<IgnoredAny>>,
        }

        let json = self.document(image.manifest.config.digest).unwrap_or_default();
        let parsed = serde_json::from_slice::<Configuration>(&json).ok();
        parsed.and_then(|parsed| parsed.config?.instructions).is_some_and(|list| !list.is_empty())
    }

    /// Adds the image whose manifest or index is `root`, with every check that a pulled one gets.
    pub fn add_built(&self, root: Digest, open: OpenBlob<'_>, names: &[ImageName]) -> Result<Vec<Listed>> {
        let _shared = self.lock(File::lock_shared)?;
        let document = read_bounded("its manifest", open(root).at(root.to_string())?)?;
        let source = Built(open);
        let image = self.add(&source, choose_manifest(&source, document, &self.platform)?, None)?;
        image.listed.platform.require(&self.platform)?;
        names.iter().map(|name| self.tag(&image, name)).collect()
    }
}
