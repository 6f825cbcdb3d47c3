//! The images that a host keeps.
//!
//! ```text
//! blobs/HEX                 manifests, configurations and layers, shared by digest
//! disks/HEX.BUILDER.ext4    the filesystem of the manifest with that digest
//! disks/HEX.BUILDER.json    its hash; the file's mtime is the image's last use
//! disks/HEX.BUILDER.stamp   how the filesystem's file looked when it was last hashed
//! tags/HEX.json             a name, filed under its hash, and the manifest it stands for
//! staging/HEX/              an image on its way in, locked by the process that is adding it
//! ```
//!
//! Files are written in `staging` and renamed into place, the disk last and then the tag, so
//! whatever a reader finds is whole.
//!
//! Two file locks keep removal safe. A removal locks the store's folder exclusively, and everything else
//! takes a shared lock on it. An open [`Image`] holds a shared lock on its disk, which follows the descriptor
//! into other processes.

mod builds;
mod export;
mod import;
mod ingest;
mod pull;
mod removal;
mod transfer;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use base::{Digest, Progress, versioned};
use serde::{Deserialize, Serialize};

use self::pull::Pulled;
use crate::error::{At, Result};
use crate::oci::{self, Config, Descriptor, Manifest, Platform};
use crate::source::{Local, Source, choose_manifest};
use crate::{Error, ImageName, ImageRef, RegistryOptions, RunConfig, ext4};

pub use self::builds::{Document, OpenBlob};
pub use self::removal::{Pinned, Reclaimed};

/// A folder of images. Any number of processes can share one.
#[derive(Clone)]
pub struct Store<'a> {
    root: PathBuf,
    registries: &'a RegistryOptions,
    progress: &'a dyn Progress,
    platform: Platform,
}

/// When to ask a registry for an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pull {
    /// If the store does not have it.
    Missing,
    /// Every time, in case its tag has moved.
    Always,
    /// Not at all.
    Never,
}

/// An image that is ready to boot. It cannot be removed while its disk is open.
#[derive(Debug)]
pub struct Image {
    /// What is known of it.
    pub listed: Listed,
    /// How it is meant to be run.
    pub config: RunConfig,
    /// Its filesystem, open for reading.
    pub disk: File,
    manifest_json: Vec<u8>,
    manifest: Manifest,
}

impl Image {
    /// How many layers it has.
    pub fn layer_count(&self) -> usize {
        self.manifest.layers.len()
    }
}

/// One name of an image in the store.
#[derive(Debug, Clone)]
pub struct Listed {
    /// The name in full, or the digest if it has none.
    pub image_ref: String,
    /// A name that will always give this image.
    pub resolved_ref: String,
    /// The digest of its manifest.
    pub digest: Digest,
    /// What its programs run on.
    pub platform: Platform,
    /// Where its filesystem is.
    pub disk_path: PathBuf,
    /// The length of that file.
    pub disk_len: u64,
    /// The hash that it had when it was built.
    pub disk_sha256: Digest,
    /// When it was last fetched or booted.
    pub last_used: SystemTime,
}

#[derive(Serialize, Deserialize)]
struct Tag {
    name: String,
    digest: Digest,
    /// The digest of the index or manifest that a registry last gave for the name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    root: Option<Digest>,
}

#[derive(Serialize, Deserialize)]
struct DiskRecord {
    sha256: Digest,
}

impl<'a> Store<'a> {
    /// The store at `root`, for images that this host's guests can run.
    pub fn new(root: PathBuf, registries: &'a RegistryOptions, progress: &'a dyn Progress) -> Self {
        Self { root, registries, progress, platform: Platform::of_guests() }
    }

    /// Switches to images of another platform. Those are never given names in the store.
    pub fn for_platform(self, platform: Platform) -> Self {
        Self { platform, ..self }
    }

    /// The image, fetched and converted if need be. This counts as a use of it.
    pub fn get(&self, reference: &ImageRef, pull: Pull) -> Result<Image> {
        let image = self.find(reference, pull)?;
        // The time is only for people to read, so a store that cannot be written to is no trouble.
        let _ = File::open(self.disk_record_path(image.listed.digest))
            .and_then(|record| record.set_modified(SystemTime::now()));
        Ok(image)
    }

    /// Like [`get`](Self::get), but does not update the image's last-used time.
    pub fn find(&self, reference: &ImageRef, pull: Pull) -> Result<Image> {
        let _shared = self.lock(File::lock_shared)?;
        self.with_manifest(reference, pull, |source, manifest, pulled_as| {
            let image = self.add(source, manifest, Some(reference))?;
            image.listed.platform.require(&self.platform)?;
            if let Some(Pulled { name, root }) = pulled_as.filter(|_| self.platform == Platform::of_guests())
            {
                self.write_tag(name, image.listed.digest, Some(root))?;
            }
            Ok(image)
        })
    }

    /// The stored image with this manifest.
    pub fn by_digest(&self, digest: Digest) -> Result<Image> {
        let _shared = self.lock(File::lock_shared)?;
        self.add(self, self.document(digest)?, None)
    }

    /// Where the disk with this file name is. It stays for as long as its image does.
    pub fn disk_named(&self, name: &str) -> PathBuf {
        self.root.join("disks").join(name)
    }

    /// A reference that pins what `reference` gives now. No layer is fetched.
    pub fn resolve(&self, reference: &ImageRef, pull: Pull) -> Result<ImageRef> {
        let _shared = self.lock(File::lock_shared)?;
        self.with_manifest(reference, pull, |_, manifest, _| Ok(reference.pinned(Digest::of(manifest))))
    }

    /// Whether the store has an image of this name.
    pub fn has(&self, name: &ImageName) -> Result<bool> {
        Ok(self.look_up(name)?.is_some())
    }

    /// Gives `image` another name.
    pub fn tag(&self, image: &Image, name: &ImageName) -> Result<Listed> {
        if name.digest().is_some() {
            return Err(Error::Reference(name.to_string(), "a new name takes a tag, not a digest".into()));
        }
        let _shared = self.lock(File::lock_shared)?;
        self.write_tag(name, image.listed.digest, None)?;
        Ok(self.add(self, image.manifest_json.clone(), Some(&ImageRef::Named(name.clone())))?.listed)
    }

    /// Every name in order, and then the images that have none.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let _shared = self.lock(File::lock_shared)?;
        let tags = self.tags()?;
        let mut listed = Vec::new();
        for (name, digest) in &tags {
            let reference = ImageRef::Named(name.clone());
            listed.push(self.add(self, self.document(*digest)?, Some(&reference))?.listed);
        }
        for (digest, path) in self.files("disks") {
            if path == self.disk_path(digest) && tags.iter().all(|(_, tagged)| *tagged != digest) {
                listed.push(self.add(self, self.document(digest)?, None)?.listed);
            }
        }
        Ok(listed)
    }

    /// Calls `work` with the source of `reference`'s blobs, its manifest, and the name that it was pulled
    /// under, if it came from a registry.
    fn with_manifest<T>(
        &self,
        reference: &ImageRef,
        pull: Pull,
        work: impl Fn(&dyn Source, Vec<u8>, Option<Pulled<'_>>) -> Result<T>,
    ) -> Result<T> {
        let name = match reference {
            ImageRef::Named(name) => name,
            ImageRef::Path(at) => {
                let source = Local::open(&at.path, &self.root)?;
                let root = source.select(at.version.as_ref(), &self.platform)?;
                return work(&source, choose_manifest(&source, root, &self.platform)?, None);
            }
        };

        // Names in the store stand for this host's images, so another platform's need the registry.
        let prefers_registry =
            pull == Pull::Always || pull == Pull::Missing && self.platform != Platform::of_guests();
        match self.look_up(name)? {
            Some(digest) if !prefers_registry || name.registry.is_none() => {
                work(self, self.document(digest)?, None)
            }
            _ if pull == Pull::Never => Err(Error::not_stored(name)),
            _ => self.pull(name, work),
        }
    }

    /// A digest finds its image under any repository's name.
    fn look_up(&self, name: &ImageName) -> Result<Option<Digest>> {
        let tagged = versioned::read::<Tag>(&self.tag_path(name))?.map(|tag| tag.digest);
        Ok(tagged.or(name.digest().filter(|digest| self.disk_record_path(*digest).exists())))
    }

    /// A digest that another name already keeps in the store needs no name of its own.
    fn write_tag(&self, name: &ImageName, digest: Digest, root: Option<Digest>) -> Result<()> {
        let path = self.tag_path(name);
        let current = versioned::read::<Tag>(&path)?
            .is_some_and(|tag| tag.digest == digest && root.is_none_or(|root| tag.root == Some(root)));
        if current
            || name.digest() == Some(digest) && self.tags()?.iter().any(|(_, tagged)| *tagged == digest)
        {
            return Ok(());
        }
        Ok(versioned::write(&path, &Tag { name: name.to_string(), digest, root })?)
    }

    fn tags(&self) -> Result<Vec<(ImageName, Digest)>> {
        let mut tags = Vec::new();
        for (_, path) in self.files("tags") {
            if let Some(Tag { name, digest, .. }) = versioned::read(&path)? {
                tags.push((name.parse::<ImageName>()?, digest));
            }
        }
        tags.sort_by_cached_key(|(name, _)| name.to_string());
        Ok(tags)
    }

    /// Opens the image that has this manifest, and builds its disk from `source` if there is none. A
    /// release that converts images differently finds none, and makes its own from the same blobs.
    fn add(
        &self,
        source: &dyn Source,
        manifest_json: Vec<u8>,
        reference: Option<&ImageRef>,
    ) -> Result<Image> {
        let digest = Digest::of(&manifest_json);
        let manifest = Manifest::parse(&manifest_json)?;
        let (disk_path, record_path) = (self.disk_path(digest), self.disk_record_path(digest));
        if !disk_path.exists() {
            ingest::ingest(self, source, &manifest, &manifest_json)?;
        }

        let config: Config = oci::parse("configuration", &self.document(manifest.config.digest)?)?;
        let disk =
            File::open(&disk_path).and_then(|disk| disk.lock_shared().map(|()| disk)).at(&disk_path)?;
        let last_used = record_path.metadata().and_then(|record| record.modified()).at(&record_path)?;
        let record: DiskRecord =
            versioned::read(&record_path)?.ok_or(io::Error::from(ErrorKind::NotFound)).at(&record_path)?;

        let listed = Listed {
            image_ref: reference.map_or(digest.to_string(), ImageRef::to_string),
            resolved_ref: reference
                .map_or(digest.to_string(), |reference| reference.pinned(digest).to_string()),
            disk_len: disk.metadata().at(&disk_path)?.len(),
            disk_sha256: record.sha256,
            digest,
            platform: config.platform(),
            disk_path,
            last_used,
        };
        Ok(Image { listed, config: config.config, disk, manifest_json, manifest })
    }

    fn document(&self, digest: Digest) -> Result<Vec<u8>> {
        let path = self.blob_path(digest);
        match fs::read(&path) {
            Ok(bytes) if Digest::of(&bytes) == digest => Ok(bytes),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error).at(path),
            _ => Err(Error::DamagedBlob(digest)),
        }
    }

    /// Whether the store has `blob`, as its digest says it should be.
    fn is_intact(&self, blob: &Descriptor) -> bool {
        let stored = File::open(self.blob_path(blob.digest)).and_then(|file| Digest::copy(file, io::sink()));
        stored.is_ok_and(|found| blob.check(found).is_ok())
    }

    fn lock(&self, how: fn(&File) -> io::Result<()>) -> Result<File> {
        let folder = fs::create_dir_all(&self.root).and_then(|()| File::open(&self.root)).at(&self.root)?;
        how(&folder).map(|()| folder).at(&self.root)
    }

    /// The files in one of our folders, in order, with the digests that their names start with.
    fn files(&self, folder: &str) -> Vec<(Digest, PathBuf)> {
        let named = |path: PathBuf| Some((path.file_name()?.to_str()?.get(..64)?.parse().ok()?, path));
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries.filter_map(|entry| named(entry.path())).collect();
        files.sort();
        files
    }

    fn blob_path(&self, digest: Digest) -> PathBuf {
        self.root.join("blobs").join(digest.hex())
    }

    fn disk_path(&self, digest: Digest) -> PathBuf {
        self.disk_named(&format!("{}.{}.ext4", digest.hex(), ext4::BUILDER))
    }

    fn disk_record_path(&self, digest: Digest) -> PathBuf {
        self.disk_path(digest).with_extension("json")
    }

    fn tag_path(&self, name: &ImageName) -> PathBuf {
        self.root.join("tags").join(format!("{}.json", Digest::of(name.to_string()).hex()))
    }
}

fn open_blob(path: &Path) -> Result<Box<dyn Read>> {
    Ok(Box::new(File::open(path).at(path)?))
}

impl Source for Store<'_> {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        open_blob(&self.blob_path(descriptor.digest))
    }
}
