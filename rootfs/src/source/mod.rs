//! The places that images come from.

mod files;
mod local;

use std::io::{self, Read};

use base::Digest;

use crate::Error;
use crate::error::{At, Result};
use crate::limits::{MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH};
use crate::oci::{self, Descriptor, Index, Outline, Platform};

pub use self::local::Local;

/// Serves blobs by digest. Nothing it returns has been checked.
pub trait Source: Sync {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>>;

    /// The blob from `offset` on.
    fn blob_from(&self, descriptor: &Descriptor, offset: u64) -> Result<Box<dyn Read + '_>> {
        let mut blob = self.blob(descriptor)?;
        io::copy(&mut blob.by_ref().take(offset), &mut io::sink()).at(descriptor.digest.to_string())?;
        Ok(blob)
    }

    /// Registries keep manifests and indexes apart from other blobs.
    fn manifest(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        self.blob(descriptor)
    }
}

/// Reads a whole JSON document, within the limit.
pub fn read_bounded(name: &str, source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_DOCUMENT_BYTES + 1).read_to_end(&mut bytes).at(name)?;
    if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
        return Err(Error::TooLarge(format!(
            "{name} has more than {} MiB of JSON",
            MAX_DOCUMENT_BYTES >> 20
        )));
    }
    Ok(bytes)
}

/// Reads a JSON document and checks it against its descriptor.
pub fn read_document(descriptor: &Descriptor, source: impl Read) -> Result<Vec<u8>> {
    let bytes = read_bounded(&descriptor.digest.to_string(), source.take(descriptor.size.saturating_add(1)))?;
    descriptor.check((Digest::of(&bytes), bytes.len() as u64))?;
    Ok(bytes)
}

/// Follows `document`, a manifest or an index, to the manifest for `platform`.
pub fn choose_manifest(source: &dyn Source, mut document: Vec<u8>, platform: &Platform) -> Result<Vec<u8>> {
    for _ in 0..=MAX_INDEX_DEPTH {
        if oci::parse::<Outline>("manifest", &document)?.manifests.is_none() {
            return Ok(document);
        }
        let index: Index = oci::parse("index", &document)?;
        let entry = index.entry_for(platform)?;
        document = read_document(entry, source.manifest(entry)?)?;
    }
    Err(Error::TooLarge(format!("its indexes nest more than {MAX_INDEX_DEPTH} deep")))
}
