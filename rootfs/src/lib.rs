//! OCI images as ext4 disks.
//!
//! A [`Store`] fetches an image's blobs from its source, merges the layers' headers into one tree,
//! and streams the files that survive into one read-only ext4 for each manifest digest. That takes
//! no root and no mount, and nothing is unpacked on the host. Images are treated as hostile.

mod error;
mod ext4;
mod http;
mod layers;
mod limits;
mod oci;
mod reference;
mod registry;
mod source;
mod store;

pub use error::Error;
pub use ext4::{
    BUNDLE_FOLDER, FolderEntry, FolderEntryKind, FolderError, format_overlay_disk, with_overhead_mib,
    write_bundle, write_folder,
};
pub use http::{cause as http_failure, http_client, proxy_failure};
pub use oci::{Platform, RunConfig};
pub use reference::{ImageName, ImageRef};
pub use registry::{Guard, Mirror, RegistryOptions};
pub use store::{Document, Image, Listed, OpenBlob, Pinned, Pull, Reclaimed, Store};

/// Reads a small text file that a user wrote, however their editor encoded it.
pub(crate) fn read_text(path: &std::path::Path) -> std::io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&std::fs::read(path)?).0.into_owned())
}
