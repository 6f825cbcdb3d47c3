//! The images that a host keeps.
//!
//! ```text
//! blobs/HEX                 manifests, configurations and layers, shared by digest
//! disks/HEX.BUILDER.ext4    the filesystem of the manifest with that digest
//! tags/HEX.json             a name, filed under its hash, and the manifest it stands for
//! staging/HEX/              an image on its way in, locked by the process that is adding it
//! ```
//!
//! Files are written in `staging` and renamed into place, the disk last and then the tag, so
//! whatever a reader finds is whole.

mod ingest;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{At, Result};
use crate::oci::{self, CONFIG_TYPE, Config, Descriptor, LAYER_TYPE, Manifest, Platform, RootFs};
use crate::source::{Local, LocalImage, Registry, Source, choose_manifest};
use crate::{Digest, Error, ImageName, ImageRef, Progress, RunConfig, ext4, versioned};

/// A folder of images. Any number of processes can share one.
#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

/// An image that is ready to boot.
#[derive(Debug)]
pub struct Image {
    /// Its names.
    pub tagged: Tagged,
    /// How it is meant to be run.
    pub config: RunConfig,
    /// `OS/ARCHITECTURE`.
    pub platform: String,
    /// Where its filesystem is.
    pub disk_path: PathBuf,
    /// Its filesystem, open for reading.
    pub disk: File,
}

/// A name, and what it stood for when it was looked up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tagged {
    /// The name in full.
    pub image_ref: String,
    /// A name that will always give this image.
    pub resolved_ref: String,
    /// The digest of its manifest.
    pub digest: Digest,
}

impl Store {
    /// The store at `root`, which is created when something is first added.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// The image, fetched and converted if it is not here yet.
    pub fn get(&self, reference: &ImageRef, progress: &dyn Progress) -> Result<Image> {
        match reference {
            ImageRef::Named(name) => self.find(name, progress)?.map_or_else(|| self.pull(name, progress), Ok),
            ImageRef::Path(path, tag) => {
                let source = Local::open(path, &self.root)?;
                let digest = self.add_local(&source, source.find(tag.as_deref())?, progress)?;
                let image_ref = path.display().to_string();
                self.open(Tagged { resolved_ref: format!("{image_ref}@{digest}"), image_ref, digest })
            }
        }
    }

    /// The image with this name, if the store has it. This makes no network request.
    pub fn find(&self, name: &ImageName, progress: &dyn Progress) -> Result<Option<Image>> {
        let Some(tagged) = versioned::read::<Tagged>(&self.tag_path(name))? else { return Ok(None) };
        // A release that converts images differently makes its own disk from the same blobs.
        if !self.disk_path(tagged.digest).exists() {
            self.add(self, self.document(tagged.digest)?, progress)?;
        }
        self.open(tagged).map(Some)
    }

    fn pull(&self, name: &ImageName, progress: &dyn Progress) -> Result<Image> {
        let remote =
            name.remote().ok_or_else(|| Error::NotFound(format!("{name} is not in the image store")))?;
        let (registry, root) = Registry::open(&remote)?;
        let digest = self.add(&registry, root, progress)?;
        self.tag(name, digest)
    }

    /// Adds the images in a folder or an archive: one under `tag`, or all under their own names.
    pub fn load(&self, path: &Path, tag: Option<&ImageName>, progress: &dyn Progress) -> Result<Vec<Image>> {
        let source = Local::open(path, &self.root)?;
        let wanted = match tag {
            Some(tag) => vec![(source.find(None)?, vec![tag.clone()])],
            None => source.images().iter().map(|image| (image, image.references())).collect(),
        };
        if wanted.iter().any(|(_, names)| names.is_empty()) {
            return Err(Error::Ambiguous(format!("an image in {} has no name", path.display())));
        }
        let mut loaded = Vec::new();
        for (image, mut names) in wanted {
            let digest = self.add_local(&source, image, progress)?;
            names.dedup();
            for name in names {
                loaded.push(self.tag(&name, digest)?);
            }
        }
        Ok(loaded)
    }

    /// Adds an image whose one layer is the uncompressed tar file at `layer`.
    pub fn import(
        &self,
        layer: &Path,
        config: RunConfig,
        name: &ImageName,
        progress: &dyn Progress,
    ) -> Result<Image> {
        let (digest, size) =
            File::open(layer).and_then(|file| Digest::copy(file, std::io::sink())).at(layer)?;
        let rootfs = RootFs { kind: "layers".into(), diff_ids: vec![digest] };
        let json = serde_json::json!(Config { platform: Platform::of_guests(), config, rootfs }).to_string();
        let manifest = Manifest {
            config: Descriptor::new(CONFIG_TYPE, Digest::of(&json), json.len() as u64),
            layers: vec![Descriptor::new(LAYER_TYPE, digest, size)],
        };
        let digest = self.add(&Imported { layer, config: json }, manifest.to_json(), progress)?;
        self.tag(name, digest)
    }

    fn add_local(&self, source: &Local, image: &LocalImage, progress: &dyn Progress) -> Result<Digest> {
        self.add(source, source.root(image)?, progress)
    }

    /// Makes sure of the disk for `root`, a manifest or an index, and returns the manifest's digest.
    fn add(&self, source: &dyn Source, root: Vec<u8>, progress: &dyn Progress) -> Result<Digest> {
        let manifest = choose_manifest(source, root, &Platform::of_guests())?;
        let digest = Digest::of(&manifest);
        if !self.disk_path(digest).exists() {
            ingest::ingest(self, source, &manifest, progress)?;
        }
        Ok(digest)
    }

    /// Files the image under `name`, and under the name that pins it.
    fn tag(&self, name: &ImageName, digest: Digest) -> Result<Image> {
        let pinned = name.pinned(digest);
        let tagged = |name: &ImageName| Tagged {
            image_ref: name.to_string(),
            resolved_ref: pinned.to_string(),
            digest,
        };
        versioned::write(&self.tag_path(&pinned), &tagged(&pinned))?;
        versioned::write(&self.tag_path(name), &tagged(name))?;
        self.open(tagged(name))
    }

    fn open(&self, tagged: Tagged) -> Result<Image> {
        let manifest = Manifest::parse(&self.document(tagged.digest)?)?;
        let Config { platform, config, .. } =
            oci::parse("configuration", &self.document(manifest.config.digest)?)?;
        let disk_path = self.disk_path(tagged.digest);
        let disk = File::open(&disk_path).at(&disk_path)?;
        Ok(Image { tagged, config, platform: platform.to_string(), disk_path, disk })
    }

    fn document(&self, digest: Digest) -> Result<Vec<u8>> {
        let path = self.blob_path(digest);
        let bytes = fs::read(&path).at(&path)?;
        if Digest::of(&bytes) != digest {
            return Err(Error::DamagedState(path, "it does not match its digest".into()));
        }
        Ok(bytes)
    }

    fn blob_path(&self, digest: Digest) -> PathBuf {
        self.root.join("blobs").join(digest.hex())
    }

    fn disk_path(&self, digest: Digest) -> PathBuf {
        self.root.join("disks").join(format!("{}.{}.ext4", digest.hex(), ext4::BUILDER))
    }

    fn tag_path(&self, name: &ImageName) -> PathBuf {
        self.root.join("tags").join(format!("{}.json", Digest::of(name.to_string()).hex()))
    }
}

impl Source for Store {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        let path = self.blob_path(descriptor.digest);
        Ok(Box::new(File::open(&path).at(&path)?))
    }
}

struct Imported<'a> {
    layer: &'a Path,
    config: String,
}

impl Source for Imported<'_> {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        Ok(match descriptor.media_type.as_str() {
            CONFIG_TYPE => Box::new(self.config.as_bytes()),
            _ => Box::new(File::open(self.layer).at(self.layer)?),
        })
    }
}
