//! Exports images: to a registry, an archive or a plain filesystem.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::thread;

use atomic_write_file::AtomicWriteFile;
use base::{Amount, Digest, Tracked};
use serde_json::json;

use super::{Image, Store, open_blob};
use crate::error::{At, Result};
use crate::layers::Layer;
use crate::oci::{CONTAINERD_NAME, Descriptor, INDEX_TYPE, MANIFEST_TYPE, REF_NAME};
use crate::reference::Version;
use crate::registry::{Access, Registry};
use crate::{Error, ImageName, ext4};

/// Replaces the file at `path` atomically.
fn replace<T>(path: &Path, write: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, "it is not a regular file")).at(path);
    }
    let mut file = AtomicWriteFile::options().read(true).open(path).at(path)?;
    let value = write(file.as_file_mut())?;
    file.commit().map(|()| value).at(path)
}

impl Store<'_> {
    /// Uploads `image` as `name`. Its manifest goes as it is, so its digest stays the same.
    pub fn push(&self, image: &Image, name: &ImageName) -> Result<()> {
        if name.registry.is_none() {
            return Err(Error::Reference(
                name.to_string(),
                "a name in local/ never goes to a registry".into(),
            ));
        }
        let registry = Registry::connect(name, None, Access::Push, self.registries, self.progress)?;
        for blob in image.manifest.blobs() {
            let task =
                self.progress.begin(&format!("Pushing {}", blob.digest.short()), Amount::Bytes(blob.size));
            registry.push_blob(blob, &self.blob_path(blob.digest), task.into())?;
        }
        registry.push_manifest(&name.version, image.manifest.media_type(), &image.manifest_json)
    }

    /// Writes one archive that is both an OCI layout and what `docker load` reads.
    pub fn save(&self, images: &[Image], path: &Path) -> Result<()> {
        let in_layout = |digest: Digest| format!("blobs/sha256/{}", digest.hex());
        let (mut documents, mut blobs) = (BTreeMap::new(), BTreeMap::new());
        let (mut index, mut docker_manifests) = (Vec::new(), Vec::new());
        for image in images {
            let (mut json, mut manifest) = (image.manifest_json.clone(), image.manifest.clone());
            // Tools that read OCI layouts skip Docker's media types.
            if manifest.media_type() != MANIFEST_TYPE {
                manifest = manifest.into_oci();
                json = manifest.to_json();
            }

            let name = image
                .listed
                .image_ref
                .parse::<ImageName>()
                .ok()
                .filter(|name| matches!(name.version, Version::Tag(_)));
            let names: Vec<_> = name.iter().map(ImageName::to_string).collect();
            let mut entry = json!(Descriptor::new(MANIFEST_TYPE, Digest::of(&json), json.len() as u64));
            if let [name] = &names[..] {
                entry["annotations"] = json!({ REF_NAME: name, CONTAINERD_NAME: name });
            }
            index.push(entry);

            let layers: Vec<_> = manifest.layers.iter().map(|layer| in_layout(layer.digest)).collect();
            docker_manifests.push(
                json!({ "Config": in_layout(manifest.config.digest), "RepoTags": names, "Layers": layers }),
            );
            blobs.extend(manifest.blobs().into_iter().map(|blob| (blob.digest, blob.clone())));
            documents.insert(in_layout(Digest::of(&json)), json);
        }

        let index = json!({ "schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": index });
        let top = [
            ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
            ("index.json", index),
            ("manifest.json", json!(docker_manifests)),
        ];
        documents.extend(top.map(|(name, json)| (name.to_owned(), json.to_string().into_bytes())));

        if let Some(damaged) = blobs.values().find(|blob| !self.is_intact(blob)) {
            return Err(Error::DamagedBlob(damaged.digest));
        }
        let task = self.progress.begin("Saving", Amount::Bytes(blobs.values().map(|blob| blob.size).sum()));
        replace(path, |file| {
            let mut archive = tar::Builder::new(BufWriter::with_capacity(256 << 10, file));
            let mut add = |name: &str, len, contents: &mut dyn Read| {
                let mut header = tar::Header::new_ustar();
                header.set_mode(0o644);
                header.set_size(len);
                header.set_uid(0);
                header.set_gid(0);
                archive.append_data(&mut header, name, contents).at(path)
            };
            for (name, json) in &documents {
                add(name, json.len() as u64, &mut &json[..])?;
            }
            for (digest, blob) in &blobs {
                add(
                    &in_layout(*digest),
                    blob.size,
                    &mut Tracked(open_blob(&self.blob_path(*digest))?, &*task),
                )?;
            }
            archive.into_inner().and_then(|mut writer| writer.flush()).at(path)
        })
    }

    /// Writes the image's filesystem to `path`, with room to spare if `size_mib` is given. Returns
    /// its hash and length.
    pub fn write_filesystem(
        &self,
        image: &Image,
        path: &Path,
        size_mib: Option<u32>,
    ) -> Result<(Digest, u64)> {
        replace(path, |file| {
            if size_mib.is_none() {
                return copy_checked(image, file, path);
            }
            let layers = Layer::all(&image.manifest, |blob| self.blob_path(blob));
            ext4::write_image(
                &layers,
                image.listed.digest,
                ext4::Purpose::Image(size_mib),
                (file, path),
                self.progress,
            )?;
            file.rewind().and_then(|()| Digest::copy(file, io::sink())).at(path)
        })
    }
}

/// Copies the image's disk, which must still have the hash that it was built with.
fn copy_checked(image: &Image, copy: &mut File, path: &Path) -> Result<(Digest, u64)> {
    let source = &image.listed.disk_path;
    let found = thread::scope(|scope| {
        let hashing = scope.spawn(|| Digest::copy(File::open(source)?, io::sink()));
        io::copy(&mut &image.disk, copy).and_then(|_| copy.sync_all()).at(path)?;
        hashing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).at(source)
    })?;
    if found.0 != image.listed.disk_sha256 {
        let reason = "it has changed since it was built";
        return Err(base::versioned::Error::Damaged(source.clone(), reason.into()).into());
    }
    Ok(found)
}
