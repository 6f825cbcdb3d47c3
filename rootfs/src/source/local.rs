//! Images on this host: an OCI layout, an archive of one, or the output of `docker save`.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;

use base::Digest;
use serde::Deserialize;

use super::files::Files;
use super::{Source, choose_manifest, read_bounded, read_document};
use crate::error::{At, Result};
use crate::layers::Compression;
use crate::oci::{
    self, CONFIG_TYPE, CONTAINERD_NAME, Config, Descriptor, Index, LAYER_TYPE, Manifest, Platform, REF_NAME,
};
use crate::reference::Version;
use crate::{Error, ImageName};

pub struct Local {
    files: Files,
    images: Vec<LocalImage>,
    /// Docker's archives keep blobs under names of their own.
    blob_names: HashMap<Digest, String>,
}

pub struct LocalImage {
    /// Tags, or whole references.
    pub names: Vec<String>,
    root: Root,
}

enum Root {
    Entry(Descriptor),
    /// A document that the source does not hold as a blob.
    Document(Vec<u8>),
}

/// An entry of `manifest.json` in Docker's archives.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl Local {
    pub fn open(path: &Path, scratch: &Path) -> Result<Self> {
        let mut local =
            Self { files: Files::open(path, scratch)?, images: Vec::new(), blob_names: HashMap::new() };
        let read = |name| local.files.get(name)?.map(|(file, _)| read_bounded(name, file)).transpose();
        if let Some(index) = read("index.json")? {
            local.add_layout(index)?;
        } else if let Some(manifest) = read("manifest.json")? {
            for image in oci::parse::<Vec<DockerImage>>("manifest.json", &manifest)? {
                local.add_docker_image(image)?;
            }
        } else {
            return Err(Error::Corrupt(format!(
                "{} has neither index.json nor manifest.json",
                path.display()
            )));
        }
        if local.images.is_empty() {
            return Err(Error::NotFound(format!("{} holds no image", path.display())));
        }
        Ok(local)
    }

    fn add_layout(&mut self, json: Vec<u8>) -> Result<()> {
        let mut entries = oci::parse::<Index>("index.json", &json)?.manifests;
        entries.retain(Descriptor::is_image);
        let names = |entry: &Descriptor| -> Vec<String> {
            [CONTAINERD_NAME, REF_NAME]
                .iter()
                .filter_map(|key| entry.annotations.get(*key).cloned())
                .collect()
        };
        // Entries that differ only in platform are one image.
        if entries.len() > 1 && entries.iter().all(|e| e.platform.is_some() && names(e) == names(&entries[0]))
        {
            self.images.push(LocalImage { names: names(&entries[0]), root: Root::Document(json) });
            return Ok(());
        }

        // Entries with the same digest are one image with several names.
        let mut positions = HashMap::new();
        for entry in entries {
            let position = *positions.entry(entry.digest).or_insert(self.images.len());
            match self.images.get_mut(position) {
                Some(image) => image.names.extend(names(&entry)),
                None => self.images.push(LocalImage { names: names(&entry), root: Root::Entry(entry) }),
            }
        }
        Ok(())
    }

    /// Docker's archives have no OCI manifest, so one is generated, deterministically.
    fn add_docker_image(&mut self, image: DockerImage) -> Result<()> {
        let json = read_bounded(&image.config, self.file(&image.config)?.0)?;
        let config = Descriptor::new(CONFIG_TYPE, Digest::of(&json), json.len() as u64);
        let diff_ids = oci::parse::<Config>("configuration", &json)?.rootfs.diff_ids;
        let names = image.layers.unwrap_or_default();
        if names.len() != diff_ids.len() {
            return Err(Error::Corrupt("its configuration and manifest.json list different layers".into()));
        }

        let mut layers = Vec::new();
        for (name, diff_id) in names.into_iter().zip(diff_ids) {
            let layer = self.describe_layer(&name, diff_id)?;
            self.blob_names.insert(layer.digest, name);
            layers.push(layer);
        }
        self.blob_names.insert(config.digest, image.config);
        let root = Root::Document(Manifest::new(config, layers).to_json());
        self.images.push(LocalImage { names: image.repo_tags.unwrap_or_default(), root });
        Ok(())
    }

    /// A plain layer's digest is its diff ID. Only a compressed one has to be read to learn it.
    fn describe_layer(&self, name: &str, diff_id: Digest) -> Result<Descriptor> {
        let (mut file, len) = self.file(name)?;
        let mut magic = Vec::new();
        file.by_ref().take(4).read_to_end(&mut magic).at(name)?;
        let Some(compression) = Compression::of(&magic) else {
            return Ok(Descriptor::new(LAYER_TYPE, diff_id, len));
        };
        let (digest, _) = Digest::copy(magic.chain(file), io::sink()).at(name)?;
        Ok(Descriptor::new(&format!("{LAYER_TYPE}+{}", compression.name()), digest, len))
    }

    fn file(&self, name: &str) -> Result<(Box<dyn Read + '_>, u64)> {
        self.files.get(name)?.ok_or_else(|| Error::Corrupt(format!("its file {name} is missing")))
    }

    pub fn images(&self) -> &[LocalImage] {
        &self.images
    }

    /// The image called `tag`. With no tag: the only image, or else `latest`.
    pub fn find(&self, tag: Option<&str>) -> Result<&LocalImage> {
        if let (None, [only]) = (tag, self.images()) {
            return Ok(only);
        }
        let wanted = tag.unwrap_or("latest");
        let in_full = |name: &str| name.parse::<ImageName>().ok();
        let matches =
            |name: &String| name == wanted || in_full(name).is_some_and(|name| Some(name) == in_full(wanted));
        self.images.iter().find(|image| image.names.iter().any(matches)).ok_or_else(|| {
            let known: Vec<_> = self.images.iter().filter_map(|image| image.names.last()).take(20).collect();
            match tag {
                Some(tag) => {
                    Error::NotFound(format!("no image there is tagged {tag:?}; its tags are {known:?}"))
                }
                None => Error::Ambiguous(format!("there are several images there, tagged {known:?}")),
            }
        })
    }

    /// The manifest or index that `version` selects.
    pub fn select(&self, version: Option<&Version>, platform: &Platform) -> Result<Vec<u8>> {
        let digest = match version {
            None => return self.root(self.find(None)?),
            Some(Version::Tag(tag)) => return self.root(self.find(Some(tag))?),
            Some(Version::Digest(digest)) => *digest,
        };
        let roots = self.images.iter().filter_map(|image| self.root(image).ok());
        let mut documents =
            roots.flat_map(|root| [choose_manifest(self, root.clone(), platform).ok(), Some(root)]).flatten();
        let found = documents.find(|document| Digest::of(document) == digest);
        found.ok_or_else(|| Error::NotFound(format!("no image there has the digest {digest}")))
    }

    /// The image's manifest or index.
    pub fn root(&self, image: &LocalImage) -> Result<Vec<u8>> {
        match &image.root {
            Root::Entry(descriptor) => read_document(descriptor, self.blob(descriptor)?),
            Root::Document(json) => Ok(json.clone()),
        }
    }
}

impl LocalImage {
    /// The whole references among its names. A bare tag such as `latest` names no repository.
    pub fn references(&self) -> Vec<ImageName> {
        self.names
            .iter()
            .filter(|name| name.contains([':', '/']))
            .filter_map(|name| name.parse().ok())
            .collect()
    }
}

impl Source for Local {
    fn blob(&self, descriptor: &Descriptor) -> Result<Box<dyn Read + '_>> {
        let in_layout = format!("blobs/sha256/{}", descriptor.digest.hex());
        Ok(self.file(self.blob_names.get(&descriptor.digest).unwrap_or(&in_layout))?.0)
    }
}
